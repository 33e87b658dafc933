"""How a product is cut into the work of thread blocks."""

from dataclasses import dataclass

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.mosaic.tiling import BARRIER_BYTES

# A thread block owns this many outputs, and each step of its loop takes this many inputs: one block of scales.
BLOCK = 128

_FEWEST_TOKENS = 16  # cp.async cannot share a smaller tile out among four warps.
_RESIDENTS = 2  # Thread blocks on a multiprocessor. One multiplies while the other waits or rescales.
_MOST_STAGES = 4


@dataclass(frozen=True)
class Plan:
    card: Card
    interpret: plgpu.InterpretGPUParams | None
    tokens: int
    outputs: int
    inputs: int
    most_tokens: int  # As many as a thread block has registers for.
    activation_bytes: int

    @property
    def uses_tma(self) -> bool:
        """The interpreter has no cp.async."""
        return self.card.has_tma or self.interpret is not None

    @property
    def steps(self) -> int:
        return self.inputs // BLOCK

    @property
    def tile_tokens(self) -> int:
        """The tokens of one thread block."""
        size = min(max(pl.next_power_of_2(self.tokens), _FEWEST_TOKENS), self.most_tokens)
        # One step must be fetched while another is multiplied.
        while size > _FEWEST_TOKENS and self._stages_that_fit(size) < 2:
            size //= 2
        return size

    @property
    def token_tiles(self) -> int:
        return pl.cdiv(self.tokens, self.tile_tokens)

    @property
    def padded_tokens(self) -> int:
        return self.token_tiles * self.tile_tokens

    @property
    def stages(self) -> int:
        """The steps whose operands shared memory holds."""
        return min(self._stages_that_fit(self.tile_tokens), _MOST_STAGES)

    @property
    def splits(self) -> int:
        """The thread blocks that share a tile's inputs. With few tokens the tiles alone would not fill the card."""
        tiles = self.token_tiles * self.outputs // BLOCK
        # Each split leaves float32 sums. Together they may take a quarter of the weight's bytes.
        most = max(self.inputs // (16 * self.padded_tokens), 1)

        def duration(splits: int) -> int:
            """In steps. Filling the ring and storing the sums are each counted as a few."""
            waves = pl.cdiv(tiles * splits, _RESIDENTS * self.card.multiprocessors)
            return waves * (pl.cdiv(self.steps, splits) + self.stages + self.tile_tokens // 16)

        return min(range(1, most + 1), key=duration)

    def _stages_that_fit(self, tile_tokens: int) -> int:
        token_bytes = BLOCK * self.activation_bytes + 4  # With room for a scale.
        return (self.card.shared_bytes_each(_RESIDENTS) - BARRIER_BYTES) // (BLOCK * BLOCK + tile_tokens * token_bytes)
