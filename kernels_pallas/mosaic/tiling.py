"""Block sizes, and how they are chosen for a card."""

from dataclasses import dataclass

from meshserve.kernels_pallas.mosaic.card import Card

# The height of a tensor-core product: a warpgroup attends with this many queries at once.
WARPGROUP_QUERIES = 64
ELEMENT_BYTES = 2

BARRIER_BYTES = 256


@dataclass(frozen=True)
class Tiling:
    keys: int = 64  # Keys in a block: 64, 128 or 256, and with mma also 32.
    stages: int = 2  # Blocks of keys and values that shared memory holds.
    warpgroups: int = 1  # Two share each block, and a third fetches for them. Only for prefill with wgmma.
    residents: int = 2  # Thread blocks that a multiprocessor is expected to run at once.

    def __post_init__(self) -> None:
        if self.keys not in (32, 64, 128, 256) or self.warpgroups not in (1, 2) or min(self.stages, self.residents) < 1:
            raise ValueError(f"The kernels cannot use {self}.")

    @property
    def queries(self) -> int:
        return self.warpgroups * WARPGROUP_QUERIES

    def shared_bytes(self, head_dim: int) -> int:
        return (self.queries + 2 * self.stages * self.keys) * head_dim * ELEMENT_BYTES + BARRIER_BYTES

    def fits(self, card: Card, head_dim: int) -> bool:
        return self.shared_bytes(head_dim) <= card.shared_bytes_each(self.residents)


def decode_tiling(card: Card, head_dim: int) -> Tiling:
    # With mma, the widest heads leave no registers for the scores of 64 keys.
    keys = 64 if card.has_wgmma or head_dim <= 128 else 32
    # Resident blocks hide each other's waits, which is worth more than a second stage. Registers limit how many.
    most_residents = 3 if card.has_wgmma and head_dim == 64 else 2
    choices = [Tiling(keys, stages, residents=n) for n in range(most_residents, 0, -1) for stages in (2, 1)]
    return next((tiling for tiling in choices if tiling.fits(card, head_dim)), choices[-1])


def prefill_tiling(card: Card, head_dim: int) -> Tiling:
    if not card.has_wgmma:
        return decode_tiling(card, head_dim)
    # The widest heads leave no registers for the scores of 128 keys.
    return Tiling(keys=128 if head_dim <= 128 else 64, stages=2, warpgroups=2, residents=1)
