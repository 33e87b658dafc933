"""The checks of the native CPU kernels.

These kernels are compiled once for all sizes, so a verdict depends only on the types, and holds for every model. The
sizes here are odd, and reach each kernel's whole tiles and its remainders.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.cases import attention_error, random_store_case, store_error
from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.kernels_pallas.cpu.native.attention import NativeAttention
from meshserve.kernels_pallas.fp8.cases import matmul_error
from meshserve.kernels_pallas.grouped.cases import grouped_error, random_grouped_case
from meshserve.kernels_pallas.packed_matmul import LORA_ALIGNMENT, PackedLoRA, PackedMatmul
from meshserve.kernels_pallas.self_check.attention import AttentionShape
from meshserve.kernels_pallas.self_check.check import Check


def checked_attention_shape(shape: AttentionShape) -> AttentionShape:
    params = AttentionParams(scale=0.125, window=200, soft_cap=20)
    return AttentionShape(6, 2, 64, np.dtype(jnp.float32), np.dtype(shape.cache_dtype), 16, params, rotated=48)


def native_attention_checks(attention: NativeAttention, shape: AttentionShape) -> Iterator[Check]:
    case = shape.case([290, 277, 21, 1, 0], [13, 1, 21, 1, 0], tokens=40)
    kernel = functools.partial(attention.prefill, params=shape.params)
    yield Check("a mixed step", kernel, tuple(case), functools.partial(attention_error, "prefill", case, shape.params))


def native_store_checks(attention: NativeAttention, shape: AttentionShape) -> Iterator[Check]:
    case = random_store_case(21, shape.rotated, **shape.layout)
    yield Check("21 tokens", attention.store, tuple(case), functools.partial(store_error, case))


def packed_matmul_checks(matmul: PackedMatmul, weight_dtype: DTypeLike) -> Iterator[Check]:
    has_scales = np.dtype(weight_dtype).itemsize == 1
    case = random_grouped_case(
        [1, 0, 2, 7, 101], (70, 150), (5, 3) if has_scales else None, jnp.float32 if has_scales else weight_dtype
    )
    case = case._replace(x=case.x.astype(np.float32))
    if weight_dtype == np.int8:
        case = case._replace(weight=case.weight.view(np.int8))
    kernel = functools.partial(pack_and_multiply, matmul)
    yield Check("uneven groups", kernel, tuple(case), functools.partial(grouped_error, case))
    if weight_dtype == jnp.bfloat16:
        # Some CPUs have an instruction for these.
        case = random_grouped_case([1, 13], (64, 150), None, weight_dtype)
        yield Check("bfloat16 inputs", kernel, tuple(case), functools.partial(grouped_error, case))
    if not has_scales:
        yield _lookup_check(matmul, case.weight[0])
        yield _lora_check(matmul, case.weight[0])


def _lookup_check(matmul: PackedMatmul, weight: np.ndarray) -> Check:
    ids = np.arange(0, len(weight), 3, dtype=np.int32)

    def look_up(weight: jax.Array, ids: jax.Array) -> jax.Array:
        return matmul.lookup(matmul.pack(weight, 1), None, ids)

    return Check("a lookup", look_up, (weight, ids), lambda rows: float(np.abs(np.asarray(rows) - weight[ids]).max()))


def _lora_check(matmul: PackedMatmul, weight: np.ndarray) -> Check:
    outputs, inputs = weight.shape
    rank = LORA_ALIGNMENT
    rng = np.random.default_rng(0)
    shapes = (13, inputs), (rank, inputs), (cdiv(outputs, LORA_ALIGNMENT) * LORA_ALIGNMENT, rank)
    x, a, b = (rng.standard_normal(shape, np.float32) for shape in shapes)
    merged = weight + b[:outputs] @ a

    def multiply(x: jax.Array, weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        lora = PackedLoRA(matmul.pack(a, 1)[None], matmul.pack(b, 1)[None])
        slot_ids = jnp.zeros(len(x), jnp.int32)
        return matmul.dense_with_lora(x, matmul.pack(weight, 1), None, lora, slot_ids, widths=[outputs], dtype=x.dtype)

    return Check("an adapter", multiply, (x, weight, a, b), lambda y: matmul_error(np.asarray(y), x, merged))


def pack_and_multiply(matmul: PackedMatmul, x: jax.Array, weight: jax.Array, *rest: Any) -> jax.Array:
    packed = matmul.pack(weight.reshape(-1, weight.shape[2]), len(weight))
    return matmul(x, packed.reshape(weight.shape), *rest)
