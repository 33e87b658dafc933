"""The limits that the scheduler keeps to, and that programs are compiled for."""

import bisect
import itertools
from dataclasses import dataclass, replace

from meshserve.helpers import cdiv
from meshserve.serving.engine.scheduler import step_sizes

# Of KV pages, in each direction between the devices and the host.
COPIES_IN_FLIGHT = 8


@dataclass(frozen=True)
class Capacity:
    """The sizes of an engine's KV cache and batches.

    The pages hold one sequence of `max_model_len`, and a step holds at least one token of every sequence.
    """

    num_pages: int
    page_size: int
    max_model_len: int
    max_sequences: int
    max_step_tokens: int
    # For each group of layers, how many tokens a query sees. None for all.
    windows: tuple[int | None, ...] = (None,)
    # The features that a tile of an image gives, and the most tiles that a step draws on. Zero for a text model.
    tile_features: int = 0
    max_step_tiles: int = 0
    # The most tiles of an image, where the encoder takes them all together.
    whole_image_tiles: int = 0
    # The most tokens of an image, where they see each other and so must be in one step.
    whole_image_tokens: int = 0
    has_mrope: bool = False
    # With longrope, the length past which a sequence takes the other frequencies. Zero if none can.
    short_context: int = 0
    # The states that each recurrent layer holds, for running sequences and snapshots. Zero without such layers.
    state_slots: int = 0
    # Of the pipeline, which has a step in flight for each.
    stages: int = 1
    # Up to about this many tokens, a step's cost is that of reading the weights.
    cheap_tokens: int = 128
    # For one sequence in one step. Zero without speculation.
    max_draft_tokens: int = 0
    # Whether the model has a speculation head, which runs after each step.
    has_draft_head: bool = False
    # Zero without LoRA.
    adapter_slots: int = 0
    adapter_rank: int = 0
    # Whether prompts are pooled, and nothing is generated.
    pools: bool = False
    # Whether the model or its pooler needs all of a prompt's tokens, so that none can come from the prefix cache.
    computes_every_token: bool = False
    # Whether a prompt's tokens all see each other, and so must be in one step.
    whole_prompts: bool = False
    # The pages that one copy to or from the host moves. Zero without offloading or transfers.
    copied_pages: int = 0
    # These three decide the sizes that steps are padded to.
    on_gpu: bool = False
    native_kernels: bool = False
    has_experts: bool = False

    def pages_for(self, length: int, *, decoding: bool = False) -> int:
        """The most pages that a sequence holds on its way to this length, or only while it decodes there."""
        step_tokens = 1 if decoding else self.max_step_tokens
        whole = cdiv(length, self.page_size)
        # The tokens that a step sees need not start at a page's edge.
        return sum(
            min(whole, cdiv(window + step_tokens - 2, self.page_size) + 1) if window else whole
            for window in self.windows
        )

    def longest_sequence(self, limit: int) -> int:
        """The longest sequence, up to `limit`, that the pages can hold."""
        return bisect.bisect_right(range(limit + 1), self.num_pages, key=self.pages_for) - 1

    def first_page_seen(self, group: int, position: int) -> int:
        """The number of the first page within this position's attention window."""
        window = self.windows[group]
        return max(position - window + 1, 0) // self.page_size if window else 0

    @property
    def verified_tokens(self) -> int:
        """The most tokens in a step that verifies drafts."""
        return min(max(self.cheap_tokens, 1 + self.max_draft_tokens), self.max_rows)

    @property
    def max_rows(self) -> int:
        """The most rows of a decode step, and of the logits that are computed at once."""
        with_drafts = min(self.max_sequences * (1 + self.max_draft_tokens), self.cheap_tokens)
        return min(max(self.max_sequences, with_drafts, 1 + self.max_draft_tokens), self.max_step_tokens)

    @property
    def max_decoded_chunk(self) -> int:
        """The longest chunk that `decode` takes. It gives each token a row, which reads the whole context.

        On a CPU, prefill's tiles cost less only for longer chunks. On a GPU each row must be a different sequence,
        as it must for recurrent layers.
        """
        return 1 if self.on_gpu or self.state_slots else 8

    @property
    def prefill_sizes(self) -> list[int]:
        on_cpu = step_sizes.NATIVE_PREFILL if self.native_kernels else step_sizes.CPU_PREFILL
        return step_sizes.sizes_up_to(self.max_step_tokens, step_sizes.GPU_PREFILL if self.on_gpu else on_cpu)

    @property
    def decode_sizes(self) -> list[int]:
        if self.pools:
            return []
        if not self.on_gpu:
            return self.logits_sizes
        first = step_sizes.GPU_DECODE_WITH_EXPERTS if self.has_experts else step_sizes.GPU_DECODE
        return step_sizes.sizes_up_to(self.max_rows, first)

    @property
    def logits_sizes(self) -> list[int]:
        on_cpu = step_sizes.NATIVE_ROWS if self.native_kernels else step_sizes.CPU_ROWS
        return step_sizes.sizes_up_to(self.max_rows, step_sizes.GPU_LOGITS if self.on_gpu else on_cpu)

    @property
    def full_group(self) -> int:
        """The first group of layers that keeps every page."""
        return self.windows.index(None)

    @property
    def draft_sizes(self) -> dict[int, int]:
        """For each number of rows that a speculation head drafts for, how many tokens each of them gets."""
        fewest_rows = {size: smaller + 1 for smaller, size in itertools.pairwise([0, *self.decode_sizes])}
        tokens = {size: self.draft_tokens_for(rows) for size, rows in fewest_rows.items()}
        return {size: count for size, count in tokens.items() if count > 0 and self.has_draft_head}

    def draft_tokens_for(self, sequences: int) -> int:
        """The most draft tokens that each of so many sequences can have verified in one step."""
        return min(self.max_draft_tokens, self.verified_tokens // sequences - 1)

    def for_drafting(self, groups: int, context: int) -> "Capacity":
        """The capacity of a draft model with this many groups of layers.

        Rejected tokens roll it back, so it keeps even the pages that its sliding windows have passed.
        """
        sequences = max(min(self.max_sequences, self.verified_tokens // 2), 1)
        own = Capacity(self.num_pages, self.page_size, context, sequences, self.max_step_tokens, (None,) * groups)
        longest = own.longest_sequence(min(context, self.max_model_len)) if self.num_pages else self.max_model_len
        own = replace(own, max_model_len=longest, cheap_tokens=self.cheap_tokens)
        return replace(own, on_gpu=self.on_gpu, native_kernels=self.native_kernels)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds when every layer keeps every token."""
        return self.num_pages // len(self.windows) * self.page_size

    @property
    def tile_slots(self) -> int:
        """The tiles that the feature table holds: enough that one which a step half uses is there for the next."""
        return 2 * self.max_step_tiles
