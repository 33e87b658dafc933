"""The results that every API returns, in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import Any

from meshserve.serving.protocol.events import Event, Reasoning, Text, ToolCall
from meshserve.serving.util.tables import ShownAsTable

# Of a long prompt, a table shows only the end.
_PROMPT_CHARACTERS = 500


@dataclass
class Logprob:
    """A token's log-probability at one position, before any sampling setting."""

    logprob: float
    # 1 for the most likely token.
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput(ShownAsTable):
    """One sample of a prompt. In a stream, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    # For each token: that token first, then the most likely ones.
    logprobs: list[dict[int, Logprob]] | None
    # "stop", "length" or "abort".
    finish_reason: str | None = None
    # The stop string or stop token id that ended it. None for the model's own end of text.
    stop_reason: int | str | None = None
    # For a chat, the same text as it was parsed.
    events: list[Event] | None = field(default=None, repr=False, compare=False)

    @property
    def content(self) -> str:
        """The text without its reasoning and its tool calls."""
        return self.text if self.events is None else "".join(e.text for e in self.events if isinstance(e, Text))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events or () if isinstance(event, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [event for event in self.events or () if isinstance(event, ToolCall)]

    def finished(self) -> bool:
        return self.finish_reason is not None

    def _rows(self) -> dict[str, str]:
        label = f"Output {self.index} ({len(self.token_ids):,} tokens, {self.finish_reason or 'unfinished'})"
        return {label: self.text or str(self.token_ids)}


@dataclass(slots=True)
class RequestStateStats:
    """When a sample passed each stage. `arrival_time` is by `time.time`, and each `_ts` by `time.monotonic`."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    # Seconds from its arrival.
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0


@dataclass
class RequestOutput(ShownAsTable):
    """The result for one prompt, with an output for each sample. In a stream it holds only what is new."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # One for each prompt token; the first is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    # The first sample's.
    metrics: RequestStateStats | None = field(default=None, repr=False, compare=False)
    lora_request: Any = field(default=None, repr=False, compare=False)
    # From a replica that only prefills, for the request to the one that decodes.
    kv_transfer_params: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    def _rows(self) -> dict[str, str]:
        prompt = self.prompt or str(self.prompt_token_ids)
        shown = "..." * (len(prompt) > _PROMPT_CHARACTERS) + prompt[-_PROMPT_CHARACTERS:]
        rows = {f"Prompt ({len(self.prompt_token_ids):,} tokens)": shown}
        return rows | {label: text for output in self.outputs for label, text in output._rows().items()}
