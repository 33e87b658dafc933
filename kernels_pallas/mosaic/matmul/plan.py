"""Chooses a matmul's tile size, pipeline depth and split-K factor."""

import math
from dataclasses import dataclass

from jax.experimental import pallas as pl

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.tiling import BARRIER_BYTES

# A thread block owns this many outputs.
BLOCK = 128
# A weight may end with half a tile, and each half may have its own scales.
HALF_BLOCK = BLOCK // 2
# Each step of its loop takes this much of a row of the weight: the widest swizzle, and in FP8 one block of scales.
STEP_BYTES = 128
# A copy into swizzled memory can start only at a multiple of this row.
TOKEN_ALIGNMENT = 8
# cp.async cannot divide a smaller tile among four warps.
FEWEST_TOKENS = 16

_RESIDENTS = 2  # One thread block multiplies while the other waits or rescales.
_MOST_STAGES = 4


def unsupported_sizes(outputs: int, inputs: int, depth: int) -> str | None:
    """Why a weight cannot be cut into tiles, with steps of `depth` inputs, if it cannot."""
    if outputs < BLOCK or outputs % HALF_BLOCK or inputs % depth:
        sizes = f"multiples of {HALF_BLOCK} x {depth}, from {BLOCK} outputs on"
        return f"the kernels take sizes that are {sizes}, not {outputs} x {inputs}"
    return None


@dataclass(frozen=True)
class Plan:
    """A matmul's sizes on a card, and the tiling that follows from them."""

    card: Card
    tokens: int
    outputs: int
    inputs: int
    most_tokens: int  # As many as a thread block has registers for.
    activation_bytes: int
    weight_bytes: float = 1
    groups: int = 1  # Runs of tokens, each with a weight of its own.

    @property
    def depth(self) -> int:
        """The inputs of one step."""
        return int(STEP_BYTES / self.weight_bytes)

    @property
    def residents(self) -> int:
        """The thread blocks that a multiprocessor is to run at once."""
        return _RESIDENTS

    @property
    def steps(self) -> int:
        return self.inputs // self.depth

    @property
    def output_tiles(self) -> int:
        return pl.cdiv(self.outputs, BLOCK)

    @property
    def busy_groups(self) -> int:
        """The most groups that can have tokens."""
        return min(self.groups, self.tokens)

    @property
    def tile_tokens(self) -> int:
        """The tokens of one thread block."""
        wanted = self.tokens
        if self.groups > 1:
            # Above the mean group size, so that most groups take one tile wherever they start.
            wanted = min(5 * self.tokens // (4 * self.busy_groups) + TOKEN_ALIGNMENT - 1, self.tokens)
        size = min(max(pl.next_power_of_2(wanted), FEWEST_TOKENS), self.most_tokens)
        # One step must be fetched while another is multiplied.
        while size > FEWEST_TOKENS and self.stages_that_fit(size, _RESIDENTS) < 2:
            size //= 2
        return size

    @property
    def token_swizzle(self) -> int:
        # cp.async divides the smallest tile among four warps only if it is two swizzles wide.
        is_shared_across = not self.card.has_tma and self.tile_tokens == FEWEST_TOKENS
        return math.gcd(self.depth * self.activation_bytes // (2 if is_shared_across else 1), STEP_BYTES)

    @property
    def token_tiles(self) -> int:
        """The number of tiles of tokens. With groups, it is the most that any group sizes can need."""
        if self.groups == 1:
            return pl.cdiv(self.tokens, self.tile_tokens)
        # A group's tiles may cover other groups' tokens, both before its own and after them.
        covered = self.tokens + self.busy_groups * (TOKEN_ALIGNMENT - 1 + self.tile_tokens - 1)
        return min(covered // self.tile_tokens, self.tokens)

    @property
    def padded_tokens(self) -> int:
        if self.groups == 1:
            return self.token_tiles * self.tile_tokens
        return max(pl.cdiv(self.tokens, TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT, self.tile_tokens)

    @property
    def stages(self) -> int:
        """The steps whose operands shared memory holds."""
        return min(self.stages_that_fit(self.tile_tokens, self.residents), _MOST_STAGES)

    @property
    def splits(self) -> int:
        """The split-K factor: the thread blocks that share a tile's inputs, where the tiles would not fill the card."""
        tiles = max(pl.cdiv(self.tokens, self.tile_tokens), self.busy_groups) * self.output_tiles
        # Each split leaves float32 sums. Together they may take a quarter of the bytes of the weights that are read.
        most = max(int(self.busy_groups * self.inputs * self.weight_bytes) // (16 * self.padded_tokens), 1)

        def duration(splits: int) -> int:
            """The estimated time, in steps. Filling the pipeline and storing the sums are each counted as a few."""
            waves = pl.cdiv(tiles * splits, self.residents * self.card.multiprocessors)
            return waves * (pl.cdiv(self.steps, splits) + self.stages + self.tile_tokens // 16)

        return min(range(1, min(most, self.steps) + 1), key=duration)

    def stages_that_fit(self, tile_tokens: int, residents: int) -> int:
        token_bytes = self.depth * self.activation_bytes + 4  # With room for a scale.
        step_bytes = int(BLOCK * self.depth * self.weight_bytes) + tile_tokens * token_bytes
        return (self.card.shared_bytes_each(residents) - BARRIER_BYTES) // step_bytes
