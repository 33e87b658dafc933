"""Chooses between the Pallas kernels and XLA, and proves the kernels on the user's own card before trusting them."""

import functools
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from meshserve.kernels_pallas.cases import Case, random_case
from meshserve.kernels_pallas.paged import PagedAttention, ScoreRule
from meshserve.kernels_pallas.reference import XlaAttention

if TYPE_CHECKING:
    from meshserve.kernels_pallas.mosaic import MosaicAttention

logger = logging.getLogger(__name__)

# Several times the rounding of a bfloat16 output, and a fraction of what one misplaced page causes.
TOLERANCE = 0.03


class _Unusable(Exception):
    """The kernels cannot serve this case, and that is expected."""


def choose_attention(requested: str, device: jax.Device, rules: Iterable[ScoreRule], **shape: Any) -> PagedAttention:
    """`requested` is auto, pallas or xla. `shape` describes one device's heads, as `random_case` takes them."""
    try:
        kernels = _kernels(requested, device, shape)
        logger.info("Checking %s. If this hangs or crashes, set attention_backend to xla.", kernels.name)
        error = max(_check(kernels, device, rule, shape) for rule in set(rules))
    except Exception as cause:
        if requested == "pallas":
            raise ValueError(f"attention_backend is pallas, but {cause}") from cause
        logger.log(
            logging.INFO if isinstance(cause, _Unusable) else logging.WARNING, "Attention: XLA, because %s.", cause
        )
        return XlaAttention()
    logger.info(
        "Attention: %s, which matched the reference on %s within %.1e.", kernels.name, device.device_kind, error
    )
    return kernels


def mosaic_kernels(device: jax.Device) -> "MosaicAttention":
    """On a CPU, Hopper's kernels in the interpreter. Imported here because older versions of JAX cannot."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from meshserve.kernels_pallas.mosaic import Card, MosaicAttention

    if device.platform == "cpu":
        return MosaicAttention(Card((9, 0), multiprocessors=2, shared_bytes=227 << 10), plgpu.InterpretGPUParams())
    return MosaicAttention(Card.of(device))


def largest_error(attention: PagedAttention, step: str, case: Case, rule: ScoreRule) -> float:
    """How far `decode` or `prefill` is from the reference computed in float32. NaN counts as infinitely far."""
    widened = jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, case)
    expected = _run(XlaAttention(), step, widened, rule)
    got = _run(attention, step, case, rule)
    return float(np.nan_to_num(np.abs(np.asarray(got, np.float32) - np.asarray(expected)), nan=np.inf).max())


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _run(attention: PagedAttention, step: str, case: Case, rule: ScoreRule) -> jax.Array:
    return getattr(attention, step)(*case, rule)


def _kernels(requested: str, device: jax.Device, shape: dict[str, Any]) -> PagedAttention:
    if requested == "xla":
        raise _Unusable("attention_backend asks for it")
    if device.platform == "cpu" and requested == "auto":
        raise _Unusable("the device is a CPU")
    if jax.__version_info__ < (0, 11):
        raise _Unusable(f"the kernels need JAX 0.11 or later (and so Python 3.12), and this is JAX {jax.__version__}")
    kernels = mosaic_kernels(device)
    if reason := kernels.unsupported(shape["head_dim"], shape["dtype"], shape["page_size"]):
        raise _Unusable(reason)
    return kernels


def _check(kernels: PagedAttention, device: jax.Device, rule: ScoreRule, shape: dict[str, Any]) -> float:
    # Long enough to reuse every buffer of a pipeline, except in the interpreter, which would take minutes.
    long = 130 if device.platform == "cpu" else 2100
    with jax.default_device(device):
        cases = {
            "decode": random_case([long, 1, 77, 0], **shape),
            "prefill": random_case([long, 77, 21, 0], [long // 15, 1, 21, 0], tokens=32 + long // 15, **shape),
        }
        try:
            errors = {step: largest_error(kernels, step, case, rule) for step, case in cases.items()}
        except Exception as cause:
            raise RuntimeError(f"the kernels failed to run: {cause}") from cause
    for step, error in errors.items():
        if error > TOLERANCE:
            raise RuntimeError(f"the {step} kernel differs from the reference by {error:.3g}")
    return max(errors.values())
