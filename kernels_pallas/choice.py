"""Chooses between the Pallas attention kernels and XLA."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from meshserve.kernels_pallas.cases import Case, StoreCase, random_case, random_store_case
from meshserve.kernels_pallas.paged import PagedAttention, ScoreRule
from meshserve.kernels_pallas.reference import XlaAttention
from meshserve.kernels_pallas.trial import Trial, Unusable

if TYPE_CHECKING:
    from meshserve.kernels_pallas.mosaic import MosaicAttention


def choose_attention(requested: str, device: jax.Device, rules: Iterable[ScoreRule], **shape: Any) -> PagedAttention:
    """`requested` is auto, pallas or xla. `shape` describes one device's heads, as `random_case` takes them."""
    fallback: PagedAttention = XlaAttention()
    chosen = Trial("Attention", "attention_backend", requested, device).choose(
        lambda: _kernels(device, shape), lambda kernels: _errors(kernels, device, set(rules), shape), fallback
    )
    return chosen if chosen is fallback else _with_store(cast("MosaicAttention", chosen), requested, device, shape)


def mosaic_kernels(device: jax.Device) -> "MosaicAttention":
    """On a CPU, Hopper's kernels in the interpreter. Imported here because older versions of JAX cannot."""
    from meshserve.kernels_pallas.mosaic import MosaicAttention, card_and_interpreter

    return MosaicAttention(*card_and_interpreter(device))


def largest_error(attention: PagedAttention, step: str, case: Case, rule: ScoreRule) -> float:
    """How far `decode` or `prefill` is from the reference computed in float32. NaN counts as infinitely far."""
    widened = jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, case)
    expected = _run(XlaAttention(), step, widened, rule)
    got = _run(attention, step, case, rule)
    return _distance(got, expected)


def largest_store_error(attention: "MosaicAttention", case: StoreCase) -> float:
    """Over the queries and both pools, including the entries that must not change."""
    queries, cache = jax.jit(attention.store)(*case)
    return max(map(_distance, (queries, *cache), case.expected()))


def _distance(got: ArrayLike, expected: ArrayLike) -> float:
    return float(np.nan_to_num(np.abs(np.asarray(got, np.float32) - np.asarray(expected)), nan=np.inf).max())


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def _run(attention: PagedAttention, step: str, case: Case, rule: ScoreRule) -> jax.Array:
    return getattr(attention, step)(*case, rule)


def _kernels(device: jax.Device, shape: dict[str, Any]) -> PagedAttention:
    kernels = mosaic_kernels(device)
    if reason := kernels.unsupported(shape["head_dim"], shape["dtype"], shape["page_size"], shape.get("cache_dtype")):
        raise Unusable(reason)
    return kernels


def _with_store(
    kernels: "MosaicAttention", requested: str, device: jax.Device, shape: dict[str, Any]
) -> "MosaicAttention":
    """Tried apart, so that its failure does not cost the attention kernels."""
    return Trial("Rope and cache writes", "attention_backend", requested, device).choose(
        lambda: kernels,
        lambda kernels: {"store": largest_store_error(kernels, random_store_case(4, **shape))},
        replace(kernels, stores=False),
    )


def _errors(
    kernels: PagedAttention, device: jax.Device, rules: set[ScoreRule], shape: dict[str, Any]
) -> dict[str, float]:
    # Long enough to reuse every buffer of a pipeline, except in the interpreter, which would take minutes.
    long = 130 if device.platform == "cpu" else 2100
    cases = {
        "decode": random_case([long, 1, 77, 0], **shape),
        "prefill": random_case([long, 77, 21, 0], [long // 15, 1, 21, 0], tokens=32 + long // 15, **shape),
    }
    return {step: max(largest_error(kernels, step, case, rule) for rule in rules) for step, case in cases.items()}
