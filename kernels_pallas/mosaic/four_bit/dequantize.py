"""Turns packed codes in shared memory into the tensor cores' left operand, two 16-bit numbers to an instruction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Float

from meshserve.kernels_pallas.four_bit.interface import SYMMETRIC_ZERO
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic.four_bit.layout import CHUNK, Place, code_places
from meshserve.kernels_pallas.mosaic.matmul.panels import PANEL_OUTPUTS, THREADS, TILE_PANELS, Panels, address_in
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK
from meshserve.kernels_pallas.mosaic.spec import Layout

# The inputs that one word of codes spans, and so the smallest group.
WORD_INPUTS = 16

_WORDS = CHUNK // WORD_INPUTS
_QUAD = 4
_BOTH_HALVES = 0x10001
_SIGN_BIT = 15
_AND_OR = 0xEA  # lop3's truth table for (a & b) | c.
_BYTES_TO_HALVES = 0x4140  # prmt's selector for bytes 0 and 1, each with a zero above it.


@dataclass(frozen=True)
class Dequantizer:
    """How one kind of weight becomes numbers of `dtype`. Codes widen exactly, and scales are rounded to that type."""

    dtype: np.dtype
    scale_dtype: np.dtype
    group_size: int
    is_fp4: bool

    def __call__(self, step: Panels, start: int, layout: Layout) -> Float[Array, "tile_outputs chunk"]:
        """A chunk of the step's inputs, from `start` on. mma's and wgmma's layouts order their registers alike."""
        shape = BLOCK, CHUNK
        result_type = plgpu.ShapeDtypeStruct(shape, self.dtype, layout)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),) * len(step), return_type=result_type)
        def dequantize(_: Any, *step: ir.Value) -> mgpu.FragmentedArray:
            tiled = layout.to_mgpu()
            pairs = [pair for panel in range(TILE_PANELS) for pair in self._registers(panel, start, *step)]
            registers = np.array(pairs, object).reshape(tiled.registers_shape(shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)

        return dequantize(*step)

    def _registers(
        self, panel: int, start: int, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None = None
    ) -> Iterator[ir.Value]:
        own = arith.muli(mgpu.thread_idx(), _word(PANEL_OUTPUTS * CHUNK // 2 // THREADS))
        words_type = ir.VectorType.get((_WORDS,), own.type)
        words = llvm.load(words_type, address_in(codes, panel, PANEL_OUTPUTS * start // 2, own))
        for number in range(_WORDS):
            word = vector.extract(words, [], [number])
            # The compiler finds the words that share a group.
            group = (start + number * WORD_INPUTS) // self.group_size
            scales = self._scales(_load_entries(scale, panel, group))
            zeros = _word(SYMMETRIC_ZERO * _BOTH_HALVES)
            if zero_point is not None:
                zeros = _bytes_to_halves(_load_entries(zero_point, panel, group))
            for register, place in enumerate(code_places(self.is_fp4)):
                output = register % 2
                if self.is_fp4:
                    values = self._widen(word, place, jnp.float4_e2m1fn)
                else:
                    values = arith.subf(self._biased(word, place.low), _twice(self._biased(zeros, 0), output))
                yield arith.mulf(values, _twice(scales, output))

    def _scales(self, entries: ir.Value) -> ir.Value:
        if self.scale_dtype == self.dtype:
            return self._pair(entries)
        if self.scale_dtype == FP8:
            return self._widen(_bytes_to_halves(entries), Place(0, 7), FP8)
        floats = _vector_of(np.dtype(np.float32))
        if self.scale_dtype == np.uint8:
            exponents = arith.extui(_vector_of(np.dtype(np.uint32)), entries)
            wide = arith.bitcast(floats, arith.shli(exponents, mgpu.c(jnp.finfo(np.float32).nmant, exponents.type)))
        else:
            stored = arith.bitcast(_vector_of(self.scale_dtype), entries)
            wide = stored if stored.type == floats else arith.extf(floats, stored)
        return arith.truncf(_vector_of(self.dtype), wide)

    def _biased(self, word: ir.Value, lowest_bit: int) -> ir.Value:
        """A nibble of each half, plus the power of two whose mantissa counts in ones."""
        bias = np.array(2 ** jnp.finfo(self.dtype).nmant, self.dtype).view(np.uint16)
        return self._pair(_and_or(_shifted(word, -lowest_bit), 15, _word(int(bias) * _BOTH_HALVES)))

    def _widen(self, word: ir.Value, place: Place, source: Any) -> ir.Value:
        """The float of type `source` that each half has at this place."""
        narrow = jnp.finfo(source)
        wide = jnp.finfo(self.dtype)
        low = wide.nmant - narrow.nmant
        magnitude = (2 ** (narrow.bits - 1) - 1) << low
        sign = 1 << _SIGN_BIT
        moved = _shifted(word, low - place.low)
        if _SIGN_BIT - low == place.top - place.low:
            bits = _and(moved, sign | magnitude)
        else:
            bits = _and_or(moved, magnitude, _and(_shifted(word, _SIGN_BIT - place.top), sign))
        # With its exponent in the low bits of the wider one, a number is off only by the two biases, even if subnormal.
        return arith.mulf(self._pair(bits), mgpu.c(2.0 ** (narrow.minexp - wide.minexp), _vector_of(self.dtype)))

    def _pair(self, bits: ir.Value) -> ir.Value:
        return llvm.bitcast(_vector_of(self.dtype), bits)


def _load_entries(table: ir.Value, panel: int, group: int) -> ir.Value:
    """The bits of a group's entries for this thread's two outputs."""
    size = mgpu.utils.bytewidth(ir.MemRefType(table.type).element_type)
    own = arith.muli(arith.divui(mgpu.thread_idx(), _word(_QUAD)), _word(2 * size))
    return llvm.load(_vector_of(np.dtype(f"u{size}")), address_in(table, panel, group * PANEL_OUTPUTS * size, own))


def _bytes_to_halves(entries: ir.Value) -> ir.Value:
    word = arith.extui(ir.IntegerType.get_signless(32), llvm.bitcast(ir.IntegerType.get_signless(16), entries))
    return mgpu.utils.prmt(word, _word(0), _word(_BYTES_TO_HALVES))


def _and(word: ir.Value, half_mask: int) -> ir.Value:
    return arith.andi(word, _word(half_mask * _BOTH_HALVES))


def _and_or(word: ir.Value, half_mask: int, other: ir.Value) -> ir.Value:
    """Masks each half and sets `other`'s bits. Given two constants, ptxas would take two instructions."""
    operands = [word, _word(half_mask * _BOTH_HALVES), other]
    return llvm.inline_asm(word.type, operands, f"lop3.b32 $0, $1, $2, $3, {_AND_OR};", "=r,r,r,r")


def _shifted(word: ir.Value, left: int) -> ir.Value:
    return arith.shli(word, _word(left)) if left >= 0 else arith.shrui(word, _word(-left))


def _twice(pair: ir.Value, index: int) -> ir.Value:
    return vector.broadcast(pair.type, vector.extract(pair, [], [index]))


def _word(value: int) -> ir.Value:
    return mgpu.c(int(np.uint32(value).view(np.int32)), ir.IntegerType.get_signless(32))


def _vector_of(dtype: np.dtype) -> ir.Type:
    return ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
