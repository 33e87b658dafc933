"""The scheduler's state for one request."""

from collections import deque
from dataclasses import dataclass, field

from meshserve.serving.engine.scheduler.adapter_slots import NO_ADAPTER
from meshserve.serving.protocol.engine_messages import TokenLogprobs, TokenRequest


@dataclass(slots=True)
class PageRun:
    """The pages that a sequence holds for one group of layers, indexed by their number in the sequence."""

    first: int = 0
    pages: deque[int] = field(default_factory=deque)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def __getitem__(self, number: int) -> int:
        return self.pages[number - self.first]

    def drop_first(self) -> int:
        self.first += 1
        return self.pages.popleft()


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's progress. Steps are scheduled ahead of their results, so the counts include steps in flight."""

    request: TokenRequest
    # The prompt, and the generated tokens that have been read back.
    token_ids: list[int]
    # No token is scheduled that would make it longer than this.
    final_length: int
    # Shared by the sequences that one client sent together.
    group: int = 0
    ended: bool = False
    # Whether it waits for KV pages from the host or another replica, and whether it has had them.
    is_loading: bool = False
    has_loaded: bool = False
    # Tokens that are being sampled on the device.
    in_flight: int = 0
    # Tokens whose keys and values are in the cache.
    computed: int = 0
    # Up to this position its tokens are fast-path decodes.
    fast_path_until: int = 0
    # The row of the device's per-request tables, while running.
    slot: int | None = None
    # Where its adapter is, or was when it last ran.
    adapter_slot: int = NO_ADAPTER
    # How many later requests have gone first while it lacked pages or a slot for its adapter.
    overtaken: int = 0
    # One for each group of layers, while running.
    runs: list[PageRun] = field(default_factory=list)
    # One for each full page of `token_ids`, made as they are needed.
    page_keys: list[bytes] = field(default_factory=list)
    published_pages: int = 0
    # Whether it has outgrown longrope's short frequencies.
    is_long: bool = False
    # With recurrent layers: the slot with its state, and by position those with the states after its draft tokens.
    state: int | None = None
    draft_states: dict[int, int] = field(default_factory=dict)
    # How much of it had pages in the prefix cache when it was admitted, with a state to go on from or without.
    shared_length: int = 0
    # The key of the last snapshot that was taken in its output.
    output_snapshot: bytes | None = None
    # Prompt tokens that the prefix cache supplied at first admission.
    cached_tokens: int | None = None
    # Prompt positions whose logprobs have been scheduled, and those that have been read back.
    logprobs_scheduled: int = 0
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    # A count of its recent drafts that were mostly rejected, and its length after the last draft.
    misses: int = 0
    drafted_at: int = 0
    # A character for each token, so that n-grams are found by a string search.
    token_string: str = ""

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.in_flight

    @property
    def tokens_left(self) -> int:
        """What it must compute before it can sample. For a waiting one, the prefix cache may yet supply some."""
        return self.length if self.slot is None else self.length - self.computed

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def pending_logprob_positions(self) -> range:
        """The prompt positions that must still run through the model to give prompt logprobs."""
        wanted = self.request.params.prompt_logprobs is not None
        return range(self.logprobs_scheduled, len(self.request.prompt) - 1 if wanted else 0)
