import functools

import jax
import numpy as np

from meshserve.kernels_pallas.attention.segments import segment_attention


def test_each_token_attends_to_its_own_segment_across_tiles():
    segments = np.repeat([0, 5, 2, 7, -1], [3, 40, 1, 9, 22])
    queries, keys, values = np.random.default_rng(0).standard_normal((3, len(segments), 2, 6), np.float32)
    got = jax.jit(functools.partial(segment_attention, scale=0.5, tile=16))(queries, keys, values, segments)

    weights = np.exp(0.5 * np.einsum("qhd,khd->hqk", queries, keys)) * (segments[:, None] == segments)
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values)
    np.testing.assert_allclose(got[:53], expected[:53], atol=1e-5)
    assert np.isfinite(got).all()
