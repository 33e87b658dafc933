"""Widening a block of an FP8 cache from one shared-memory buffer into another."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float

from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic.spec import KernelSpec, Layout, Ref, Scalar

# For prmt, the GPU's byte shuffle: these sign-extend a word's first two bytes to 16 bits each, and its last two.
BYTE_PAIRS = 0x9180, 0xB3A2
_COLUMNS_AT_ONCE = 64


class BitConversion(NamedTuple):
    """The constants that widen a word of two sign-extended FP8 codes: `((word << shift) & mask) * factor`.

    With its exponent in the low bits of the wider one, a number is off only by the two biases, even if subnormal.
    Ampere has no instruction for this, and Hopper has none for bfloat16.
    """

    shift: int
    mask: int
    factor: float

    @classmethod
    def to(cls, dtype: DTypeLike) -> "BitConversion":
        narrow = jnp.finfo(FP8)
        wide = jnp.finfo(dtype)
        shift = wide.nmant - narrow.nmant
        return cls(shift, (0x8000 | 0x7F << shift) * 0x10001, 2.0 ** (narrow.minexp - wide.minexp))


def widen_block(spec: KernelSpec, source: Ref, target: Ref, keys_at_once: int) -> None:
    """`target[...] = source[...]`, exactly. Afterwards the copy engine may refill one, and wgmma may read the other.

    Even a few wide keys would not fit in registers, so those go a few columns at a time.
    """
    shape = (spec.tiling.keys, _COLUMNS_AT_ONCE) if spec.is_wide else (keys_at_once, spec.head_dim)
    size = _COLUMNS_AT_ONCE if spec.is_wide else keys_at_once
    layout = plgpu.Layout.SMEM_GMEM_COPY(shape, spec.dtype, spec.swizzle)

    @pl.loop(0, math.prod(source.shape) // math.prod(shape))
    def _(step: Scalar) -> None:
        run = pl.ds(step * size, size)
        piece = (slice(None), run) if spec.is_wide else run
        target[piece] = _widen(spec, plgpu.load(source.at[piece], layout=layout, optimized=False), layout)

    spec.fence()


def _widen(spec: KernelSpec, codes: Float[Array, "keys head_dim"], layout: Layout) -> Float[Array, "keys head_dim"]:
    if spec.interpret:
        return codes.astype(spec.dtype)
    dtype = jnp.dtype(spec.dtype)
    conversion = BitConversion.to(spec.dtype)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(codes.shape, dtype, layout))
    def move_bits(_: Any, codes: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        assert isinstance(codes.layout, mgpu.TiledLayout)
        i32 = ir.IntegerType.get_signless(32)
        pair_type = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        words_type = ir.VectorType.get((codes.layout.vector_length // 4,), i32)

        def pair(word: ir.Value, selector: int) -> ir.Value:
            bits = arith.shli(mgpu.utils.prmt(word, word, mgpu.c(selector, i32)), mgpu.c(conversion.shift, i32))
            return mgpu.utils.bitcast(arith.andi(bits, mgpu.c(conversion.mask, i32)), pair_type)

        registers = np.empty_like(codes.registers)
        for position, register in np.ndenumerate(codes.registers):
            words = (
                vector.extract(mgpu.utils.bitcast(register, words_type), [], [i]) for i in range(*words_type.shape)
            )
            registers[position] = mgpu.utils.vector_concat(
                [pair(word, bytes_) for word in words for bytes_ in BYTE_PAIRS]
            )
        return mgpu.FragmentedArray(_registers=registers, _layout=codes.layout, _is_signed=None)

    return move_bits(codes) * conversion.factor
