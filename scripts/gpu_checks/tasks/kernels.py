"""Whether the kernels give right answers, on the self-check's cases."""

import itertools
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp

from gpu_checks.task import Skipped, TaskRun
from meshserve.kernels_pallas import registry
from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.kernels_pallas.four_bit.cases import declared_weight
from meshserve.kernels_pallas.four_bit.interface import FourBitMatmul
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.fp8.interface import FP8, Activations, Fp8Matmul
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.kernels_pallas.mosaic import Card, MosaicSkinnyMatmul
from meshserve.kernels_pallas.self_check.attention import (
    AttentionShape,
    decode_checks,
    prefill_checks,
    store_and_decode_checks,
    store_checks,
)
from meshserve.kernels_pallas.self_check.check import TOLERANCE, Check
from meshserve.kernels_pallas.self_check.delta import DeltaShape, delta_checks
from meshserve.kernels_pallas.self_check.four_bit import FourBitShape, four_bit_checks
from meshserve.kernels_pallas.self_check.matmul import (
    Fp8Shape,
    GroupedShape,
    fp8_checks,
    grouped_checks,
)
from meshserve.kernels_pallas.self_check.skinny_matmul import SkinnyShape, skinny_checks
from meshserve.kernels_pallas.tuning_table import MOST_SKINNY_MATMUL_ROWS

# As `declared_weight` takes them.
FOUR_BIT_KINDS: dict[str, dict[str, Any]] = {
    "AWQ": {"group_size": 128, "has_zero_point": True},
    "GPTQ": {"group_size": 32},
    "MXFP4": {"group_size": 32, "scale_dtype": jnp.uint8, "is_fp4": True},
    "NVFP4": {"group_size": 16, "scale_dtype": FP8, "is_fp4": True},
}
_SCALE_BLOCK = 128


def attention_shape(tiny: bool, *, fp8_cache: bool = False, **layer: Any) -> AttentionShape:
    """A layer of Llama-3.1-8B, but for the given sizes and fields of `AttentionParams`."""
    given = {field.name: layer.pop(field.name) for field in fields(AttentionParams) if field.name in layer}
    sizes = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16", "page_size": 16} | layer
    sizes |= {"heads": 2, "kv_heads": 1, "head_dim": 64} if tiny else {}
    dtype = jnp.dtype(sizes.pop("dtype"))
    params = AttentionParams(sizes["head_dim"] ** -0.5, **given)
    return AttentionShape(**sizes, dtype=dtype, cache_dtype=FP8 if fp8_cache else dtype, params=params)


def attention_checks(attention: Any, kernel: str, shape: AttentionShape) -> Iterable[Check]:
    match kernel:
        case "fused decode":
            return store_and_decode_checks(replace(attention, fused=True), shape)
        case "separate decode":
            separate = replace(attention, fused=False)
            return itertools.chain(store_checks(separate, shape), decode_checks(separate, shape))
        case "prefill with mma":
            return prefill_checks(replace(attention, card=replace(attention.card, capability=(10, 0), name="")), shape)
    return prefill_checks(attention, shape)


def attention(run: TaskRun, kernel: str, judged: bool = True, **layer: Any) -> None:
    kernels = registry.mosaic_attention(jax.devices()[0])
    shape = attention_shape(run.tiny, **layer)
    if reason := kernels.unsupported(shape.head_dim, shape.dtype, shape.page_size, shape.cache_dtype, shape.params):
        raise Skipped(reason)
    require_right(run, attention_checks(kernels, kernel, shape), judged)


def delta_rule(run: TaskRun, judged: bool = True) -> None:
    """Checks a layer of Qwen3.5-27B."""
    kernel = registry.mosaic_delta_rule(jax.devices()[0])
    shape = DeltaShape(1, 1, 64, 64) if run.tiny else DeltaShape(heads=48, key_heads=16, key_dim=128, value_dim=128)
    if reason := kernel.unsupported(shape.key_dim, shape.value_dim):
        raise Skipped(reason)
    require_right(run, delta_checks(kernel, shape), judged)


def fp8(run: TaskRun, scales: str, judged: bool = True) -> None:
    """Checks the FP8 matmuls with rounded activations, and with 16-bit ones."""
    weight, most_tokens = _layer(run.tiny)
    for activations in Activations(), Activations(rounded=False):
        shape = Fp8Shape(weight, scale_shape(weight, scales), activations, jnp.bfloat16, most_tokens)
        require_right(run, fp8_checks(fp8_matmul(run.tiny), shape), judged)


def four_bit(run: TaskRun, kind: str, grouped: bool, judged: bool = True) -> None:
    """Checks the 4-bit matmul with both types of activations. MXFP4 has gpt-oss's sizes, which end in half a tile."""
    experts = 8 if grouped else None
    (outputs, inputs), most_rows = _layer(run.tiny)
    if kind == "MXFP4" and not run.tiny:
        outputs = inputs = 2880
    weight = declared_weight((experts or 1) * outputs, inputs, **FOUR_BIT_KINDS[kind])
    for dtype in jnp.bfloat16, jnp.float16:
        shape = FourBitShape.of(weight, dtype, most_rows, experts, expert_parallel=grouped)
        require_right(run, four_bit_checks(four_bit_matmul(run.tiny), shape), judged)


def experts(run: TaskRun, scales: str | None, judged: bool = True) -> None:
    groups = 8
    weight, most_rows = _layer(run.tiny)
    scale = (groups, *scale_shape(weight, scales)) if scales else None
    shape = GroupedShape((groups, *weight), scale, jnp.bfloat16, most_rows, expert_parallel=True)
    require_right(run, grouped_checks(grouped_matmul(run.tiny), shape), judged)


def skinny_matmul(run: TaskRun) -> None:
    def stand_in(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
        return (x @ weight.T).astype(dtype)

    weight, tokens = _layer(run.tiny)
    matmul: Any = stand_in if run.tiny else MosaicSkinnyMatmul(Card.of(jax.devices()[0]), MOST_SKINNY_MATMUL_ROWS)
    require_right(run, skinny_checks(matmul, SkinnyShape(weight, jnp.bfloat16, jnp.bfloat16, tokens)))


def no_sanitizer(run: TaskRun) -> None:
    raise Skipped("compute-sanitizer is not on the PATH")


def require_right(run: TaskRun, checks: Iterable[Check], judged: bool = True) -> None:
    """Runs the checks. Unless `judged`, it compares nothing: under a sanitizer, the references would take minutes."""
    for check in checks:
        print(f"Running {check.case}")
        if not judged:
            check._replace(error=lambda _: 0).measure()
            continue
        run.record_error(error := check.measure(run.enter))
        if not error < TOLERANCE:
            raise AssertionError(f"an error of {error:.3g} on {check.case}")


def fp8_matmul(tiny: bool) -> Fp8Matmul:
    """The FP8 kernels, or XLA in their place on a CPU, which cannot run them."""
    return XlaFp8Matmul() if tiny else registry.mosaic_fp8_matmul(jax.devices()[0])


def four_bit_matmul(tiny: bool) -> FourBitMatmul:
    return XlaFourBitMatmul() if tiny else registry.mosaic_four_bit_matmul(jax.devices()[0])


def grouped_matmul(tiny: bool) -> GroupedMatmul:
    return XlaGroupedMatmul() if tiny else registry.mosaic_grouped_matmul(jax.devices()[0])


def scale_shape(weight: tuple[int, int], scales: str) -> tuple[int, int]:
    outputs, inputs = weight
    return (outputs, 1) if scales == "row" else (outputs // _SCALE_BLOCK, inputs // _SCALE_BLOCK)


def _layer(tiny: bool) -> tuple[tuple[int, int], int]:
    """A weight whose inputs do not split evenly among thread blocks, and the most tokens that it meets."""
    return ((128, 256), 2) if tiny else ((1536, 2688), 2048)
