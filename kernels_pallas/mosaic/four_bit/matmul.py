"""The matmul kernel for 16-bit activations and 4-bit weights, which it dequantizes in registers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.four_bit.interface import LARGEST_GROUP, FourBitWeight
from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.four_bit.dequantize import Dequantizer
from meshserve.kernels_pallas.mosaic.four_bit.layout import CHUNK, as_panels
from meshserve.kernels_pallas.mosaic.matmul.epilogue import Sums
from meshserve.kernels_pallas.mosaic.matmul.mainloop import BlockScales, Operands, multiply_tiles
from meshserve.kernels_pallas.mosaic.matmul.plan import FEWEST_TOKENS, Plan
from meshserve.kernels_pallas.mosaic.spec import Ref
from meshserve.kernels_pallas.mosaic.tensor_cores import multiply_add

_MOST_RESIDENTS = 4
_FEWEST_DECODE_STAGES = 3


@dataclass(frozen=True)
class FourBitPlan(Plan):
    """A `Plan` whose `weight_bytes` counts a code and its share of the scales and zero points."""

    chunks: int = 1  # Of a step.

    @property
    def depth(self) -> int:
        return self.chunks * CHUNK

    def with_deepest_steps(self) -> Self:
        """Each step has a wait and several copies to pay for, and holds whole groups."""
        if self.inputs % LARGEST_GROUP == 0:
            return replace(self, chunks=LARGEST_GROUP // CHUNK)
        # gpt-oss has 45 chunks.
        if self.inputs % (3 * CHUNK) == 0 and self.tile_tokens == FEWEST_TOKENS:
            return replace(self, chunks=3)
        return self

    @property
    def residents(self) -> int:
        """Dequantizing keeps up with memory only if a multiprocessor has many warps to choose from."""
        if self.tile_tokens == FEWEST_TOKENS:
            for count in range(_MOST_RESIDENTS, super().residents, -1):
                if self.stages_that_fit(FEWEST_TOKENS, count) >= _FEWEST_DECODE_STAGES:
                    return count
        return super().residents


# Under jit, layers of one shape share a trace of the kernel.
@partial(jax.jit, static_argnames=("card", "dtype"))
def four_bit_matmul(
    card: Card,
    x: Float[Array, "tokens in"],
    packed: FourBitWeight,
    dtype: DTypeLike,
    group_sizes: Int[Array, " groups"] | None = None,
) -> Float[Array, "tokens out"]:
    """`x @ weight.T`. With `group_sizes` it is a grouped matmul, whose weights are stacked."""
    groups = 1 if group_sizes is None else len(group_sizes)
    rows, inputs = packed.shape
    panels = as_panels(packed)
    weight_bytes = sum(array.size * array.dtype.itemsize for array in panels) / (rows * inputs)
    # mma holds x in registers too. A lone step is compiled without a loop, and also needs more of them.
    most_tokens = 128 if card.has_wgmma and inputs > LARGEST_GROUP else 64
    plan = FourBitPlan(card, len(x), rows // groups, inputs, most_tokens, x.dtype.itemsize, weight_bytes, groups)
    plan = plan.with_deepest_steps()
    dequantize = Dequantizer(x.dtype, packed.scale.dtype, packed.group_size, packed.is_fp4)
    # With the fewest tokens, waiting for wgmma would cost more than loading them for mma.
    uses_wgmma = card.has_wgmma and plan.tile_tokens > FEWEST_TOKENS
    add_step = partial(_add_with_wgmma if uses_wgmma else _add_with_mma, dequantize)
    operands = Operands(panels, jnp.pad(x, ((0, plan.padded_tokens - len(x)), (0, 0))))
    row_scale = None if packed.row_scale is None else packed.row_scale[:, 0].astype(jnp.float32)
    return multiply_tiles(plan, "four_bit", add_step, operands, row_scale, dtype, group_sizes)


def _add_with_mma(dequantize: Dequantizer, sums: Sums, step: Operands, _scales: BlockScales) -> Sums:
    for start in range(0, step.x.shape[1], CHUNK):
        weights = dequantize(step.weight, start, plgpu.Layout.MMA_LHS(step.x.dtype))
        sums = multiply_add(sums, weights, _chunk_of(step.x, start))
    return sums


def _add_with_wgmma(dequantize: Dequantizer, sums: Sums, step: Operands, _scales: BlockScales) -> Sums:
    def add(start: int, total: Ref) -> None:
        plgpu.wgmma(total, dequantize(step.weight, start, plgpu.Layout.WGMMA), _chunk_of(step.x, start))

    # Each chunk is waited for, since the next needs its registers.
    for start in range(0, step.x.shape[1], CHUNK):
        sums = pl.run_state(partial(add, start))(plgpu.ACC.init(sums))
    return sums


def _chunk_of(x: Ref, start: int) -> Ref:
    return x.at[:, start : start + CHUNK].transpose((1, 0))
