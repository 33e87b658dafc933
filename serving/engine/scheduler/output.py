"""What the scheduler decides for one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.engine.scheduler.tile_cache import StepImages


class StateAccess(NamedTuple):
    """The slots of recurrent state that a chunk reads and writes."""

    # None at a sequence's start.
    read: int | None
    # By the sequence's length at that point.
    writes: dict[int, int]


class Chunk(NamedTuple):
    """The positions [start, end) of a sequence, run in one step."""

    sequence: Sequence
    slot: int
    start: int
    end: int
    samples: bool
    # The positions whose logits give prompt logprobs.
    logprob_positions: range = range(0)
    # The draft tokens that fill its last positions. Each is accepted if the position before it samples the same token.
    draft: tuple[int, ...] = ()
    # None without recurrent layers.
    states: StateAccess | None = None

    def draft_tokens_up_to(self, position: int) -> int:
        """How many of the draft tokens lie at or before this position."""
        return position + 1 - (self.end - len(self.draft))


@dataclass
class SchedulerOutput:
    """One step's batch: a token or a chunk of each scheduled sequence, and what must reach the devices first."""

    # The fast-path decodes, which are nearly all of a full batch and come first in it. Each runs the token that it
    # sampled last, and wants only a token back. So the runner has all that it needs by slot.
    decodes: list[Sequence] = field(default_factory=list)
    decode_slots: list[int] = field(default_factory=list)
    # By slot, for those of them that start a page: that page for each group of layers, and then any state slots to
    # read and to write.
    new_pages: dict[int, list[int]] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    # The chunks whose sequences have just taken a slot.
    admitted: list[Chunk] = field(default_factory=list)
    # Those that stop short of their prompt's end.
    partway: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    # These are counted in `tokens` too.
    draft_tokens: int = 0
    images: StepImages = field(default_factory=StepImages)
    # By slot, the LoRA adapters to write to the devices before the step.
    adapters: dict[int, Adapter] = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.decodes) + len(self.chunks)
