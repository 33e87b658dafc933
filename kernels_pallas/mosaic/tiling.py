"""The attention kernels' block sizes, and how they are chosen for a card."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshserve.kernels_pallas.mosaic.card import Card
from meshserve.kernels_pallas.tuning_table import tuning_for

# The height of a tensor-core matmul: prefill puts its queries there, and decode its keys.
WARPGROUP_ROWS = 64
ELEMENT_BYTES = 2
# A warpgroup has registers for this many columns of a prefill tile's outputs. A head with more is called wide.
WARPGROUP_COLUMNS = 256

BARRIER_BYTES = 256
# Decode's warps compare their largest scores through this much shared memory.
REDUCTION_BYTES = 1024

Step = Literal["decode", "prefill"]


class Workload(NamedTuple):
    """The step, head size and cache type that block sizes are chosen for."""

    step: Step
    head_dim: int
    fp8_cache: bool = False
    latent: bool = False

    @property
    def name(self) -> str:
        """Its key in the tuning table."""
        return f"{self.step}/{self.head_dim}" + "/fp8" * self.fp8_cache

    @property
    def is_wide(self) -> bool:
        return self.head_dim > WARPGROUP_COLUMNS

    @property
    def pools(self) -> int:
        """The pools that a block is read from. Latent attention's values are in its keys."""
        return 1 if self.latent else 2

    @property
    def most_decode_queries(self) -> int:
        """The query heads that a decode block has room for."""
        return 32 if self.head_dim <= 128 else 16


@dataclass(frozen=True)
class Tiling:
    """An attention kernel's block sizes."""

    keys: int = 64  # Keys in a block: 64, 128 or 256, and for prefill with mma also 32.
    stages: int = 2  # Blocks of keys and values that shared memory holds.
    warpgroups: int = 1  # Two share each block, and a third fetches for them. Only for prefill with wgmma.
    residents: int = 2  # Thread blocks that a multiprocessor is expected to run at once.

    def __post_init__(self) -> None:
        if self.keys not in (32, 64, 128, 256) or self.warpgroups not in (1, 2) or min(self.stages, self.residents) < 1:
            raise ValueError(f"The kernels cannot use {self}.")

    def queries(self, workload: Workload) -> int:
        """The queries of a prefill tile. With a wide head, its warpgroups divide the columns and share the queries."""
        return WARPGROUP_ROWS if workload.is_wide else self.warpgroups * WARPGROUP_ROWS

    def shared_bytes(self, workload: Workload) -> int:
        head = workload.head_dim * ELEMENT_BYTES
        buffer = self.keys * head
        stage = workload.pools * buffer
        if not workload.fp8_cache:
            pipeline = self.stages * stage
        elif self.warpgroups == 1:
            pipeline = self.stages * stage // 2 + buffer  # A pipeline of FP8, and one buffer to widen into.
        else:
            pipeline = stage // 2 + self.stages * stage  # One stage of FP8, and a pipeline to widen into.
        if workload.step == "prefill":
            return pipeline + self.queries(workload) * head + BARRIER_BYTES
        # Each query has a block's weights there and, if it is wide, itself.
        query = self.keys * ELEMENT_BYTES + (head if workload.is_wide else 0)
        return pipeline + workload.most_decode_queries * query + REDUCTION_BYTES + BARRIER_BYTES

    def fits(self, card: Card, workload: Workload) -> bool:
        return self.shared_bytes(workload) <= card.shared_bytes_each(self.residents)


def choose_tiling(card: Card, workload: Workload) -> Tiling:
    """The tuning table's choice if it has one, or else the first candidate that fits in shared memory."""
    if measured := tuning_for(card.name).tilings.get(workload.name):
        return Tiling(**measured)
    candidates = _decode_candidates(workload) if workload.step == "decode" else _prefill_candidates(card, workload)
    return next((tiling for tiling in candidates if tiling.fits(card, workload)), candidates[-1])


def _decode_candidates(workload: Workload) -> list[Tiling]:
    # Resident blocks hide each other's waits. Registers limit how many.
    most_residents = 4 if workload.head_dim <= 128 else 2
    pipelined = [Tiling(stages=2, residents=n) for n in range(most_residents, 1, -1)]
    return [*pipelined, Tiling(stages=1, residents=2), Tiling(stages=2, residents=1), Tiling(stages=1, residents=1)]


def _prefill_candidates(card: Card, workload: Workload) -> list[Tiling]:
    # Wider heads leave registers for the scores of only half as many keys.
    if card.has_wgmma:
        keys = 128 if workload.head_dim <= 128 else 64
        return [Tiling(keys, stages, warpgroups, residents=1) for warpgroups in (2, 1) for stages in (2, 1)]
    keys = 64 if workload.head_dim <= 128 else 32
    return [Tiling(keys, stages, residents=n) for n in (2, 1) for stages in (2, 1)]
