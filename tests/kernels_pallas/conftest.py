import pytest


@pytest.fixture
def no_races(monkeypatch):
    """JAX 0.11 only notes a race, and forgets it when the next kernel starts."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks  # Not importable before JAX 0.11.

    detectors, make_detector = [], gpu_callbacks.GPURaceDetectionState

    def make_and_keep(**options):
        detectors.append(make_detector(**options))
        return detectors[-1]

    monkeypatch.setattr(gpu_callbacks, "GPURaceDetectionState", make_and_keep)
    gpu_callbacks.reset_gpu_interpret_mode_state()
    yield
    assert detectors
    assert not any(detector.races_found for detector in detectors)
