"""Kernels are proved on the user's own card before they are trusted. XLA takes over from any that fail."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

import jax

logger = logging.getLogger(__name__)

# Several times the rounding of a bfloat16 output, and a fraction of what one misplaced page or block causes.
TOLERANCE = 0.03


class Unusable(Exception):
    """The kernels cannot serve this case, and that is expected."""


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Kernels = TypeVar("Kernels", bound=_Named)
Layer = TypeVar("Layer")


def served_layers(kind: str, reasons: Mapping[Layer, str | None]) -> list[Layer]:
    """The layers with no reason to be left to XLA. Raises `Unusable` if there are none."""
    refusals = ", and ".join(sorted(set(filter(None, reasons.values()))))
    if all(reasons.values()):
        raise Unusable(refusals or f"the model has no {kind} layers")
    if refusals:
        logger.info("Some %s layers are left to XLA, because %s.", kind, refusals)
    return [layer for layer, reason in reasons.items() if not reason]


@dataclass(frozen=True)
class Trial:
    subject: str  # What the log calls the kernels' job.
    setting: str  # The engine argument that chooses them.
    requested: str  # Its value: auto, pallas or xla.
    device: jax.Device

    def choose(
        self, make: Callable[[], Kernels], measure: Callable[[Kernels], dict[str, float]], fallback: Kernels
    ) -> Kernels:
        """`make` may raise `Unusable`. `measure` runs the kernels, and gives each one's distance from the reference."""
        try:
            self._require_mosaic()
            kernels = make()
            logger.info("Checking %s. If this hangs or crashes, set %s to xla.", kernels.name, self.setting)
            error = self._largest_error(measure, kernels)
        except Exception as cause:
            if self.requested == "pallas":
                raise ValueError(f"{self.setting} is pallas, but {cause}") from cause
            level = logging.INFO if isinstance(cause, Unusable) else logging.WARNING
            logger.log(level, "%s: XLA, because %s.", self.subject, cause)
            return fallback
        kind = self.device.device_kind
        logger.info("%s: %s, which matched the reference on %s within %.1e.", self.subject, kernels.name, kind, error)
        return kernels

    def _require_mosaic(self) -> None:
        if self.requested == "xla":
            raise Unusable(f"{self.setting} asks for it")
        if self.device.platform == "cpu" and self.requested == "auto":
            raise Unusable("the device is a CPU")
        if jax.__version_info__ < (0, 11):
            raise Unusable(
                f"the kernels need JAX 0.11 or later (and so Python 3.12), and this is JAX {jax.__version__}"
            )

    def _largest_error(self, measure: Callable[[Kernels], dict[str, float]], kernels: Kernels) -> float:
        try:
            with jax.default_device(self.device):
                errors = measure(kernels)
        except Exception as cause:
            raise RuntimeError(f"the kernels failed to run: {cause}") from cause
        for name, error in errors.items():
            if error > TOLERANCE:
                raise RuntimeError(f"the {name} kernel differs from the reference by {error:.3g}")
        return max(errors.values())
