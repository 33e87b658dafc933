"""The native matmuls. csrc/matmul.inc has the kernels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.kernels_pallas.packed_matmul import PackedLoRA


@dataclass(frozen=True)
class NativeMatmul:
    """A `PackedMatmul` that widens each weight in registers, and sums in float32. Zero rows at the end cost nothing."""

    name: str

    def pack(self, weight: Array, groups: int) -> Array:
        packed = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        return jax.ffi.ffi_call("meshserve_pack", packed)(weight, groups=np.int64(groups))

    def dense(self, x: Array, weight: Array, scale: Array | None = None, *, dtype: DTypeLike) -> Array:
        return _matmul(1, x, weight, _scale_of(weight, scale), jnp.zeros(0, jnp.int32)).astype(dtype)

    def dense_with_lora(
        self,
        x: Array,
        weight: Array,
        scale: Array | None,
        lora: PackedLoRA,
        slot_ids: Array,
        *,
        widths: Sequence[int],
        dtype: DTypeLike,
    ) -> Array:
        call = jax.ffi.ffi_call("meshserve_matmul_with_lora", (_floats(len(x), len(weight)), _floats(*x.shape)))
        arguments = x.astype(jnp.float32), weight, _scale_of(weight, scale), *lora, slot_ids
        y, _ = call(*arguments, ends=np.cumsum(widths, dtype=np.int64), x_is_bfloat16=x.dtype == jnp.bfloat16)
        return y.astype(dtype)

    def __call__(self, x: Array, weight: Array, scale: Array | None, group_sizes: Array) -> Array:
        stacked, scale = jax.tree.map(lambda array: array.reshape(-1, array.shape[2]), (weight, scale))
        return _matmul(len(weight), x, stacked, _scale_of(weight, scale), group_sizes).astype(x.dtype)

    def lookup(self, weight: Array, scale: Array | None, ids: Array) -> Array:
        return _unpack_rows(1, weight, _scale_of(weight, scale), ids)


def _scale_of(weight: Array, scale: Array | None) -> Array:
    """The scale, or an empty array, which is how the FFI is given None."""
    if (weight.dtype.itemsize == 1) != (scale is not None):
        raise TypeError("a weight has scales if and only if it has 8 bits")
    # A NumPy constant would become an input of the shard_map, and JAX 0.11 crashes on an empty one.
    return jnp.zeros((0, 0), jnp.float32) if scale is None else scale


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _unpack_rows(groups: int, weight: Array, scale: Array, ids: Array) -> Array:
    call = jax.ffi.ffi_call("meshserve_unpack_rows", _floats(len(ids), weight.shape[1]))
    return call(weight, scale, ids, groups=np.int64(groups))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(groups: int, x: Array, weight: Array, scale: Array, group_sizes: Array) -> Array:
    # The second result is scratch memory, which XLA then plans with the rest.
    call = jax.ffi.ffi_call("meshserve_matmul", (_floats(len(x), len(weight) // groups), _floats(*x.shape)))
    is_bfloat16 = x.dtype == jnp.bfloat16
    y, _ = call(x.astype(jnp.float32), weight, scale, group_sizes, groups=np.int64(groups), x_is_bfloat16=is_bfloat16)
    return y


def _backward(groups: int, arguments: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    """Unpacks the weight, for XLA to multiply."""
    x, weight, scale, group_sizes = arguments
    plain = _unpack_rows(groups, weight, scale, jnp.arange(len(weight)))
    if groups == 1:
        return (cotangent @ plain).astype(x.dtype), None, None, None
    transposed = plain.reshape(groups, -1, weight.shape[1]).mT
    return XlaGroupedMatmul()(cotangent, transposed, None, group_sizes).astype(x.dtype), None, None, None


_matmul.defvjp(lambda groups, *arguments: (_matmul(groups, *arguments), arguments), _backward)
