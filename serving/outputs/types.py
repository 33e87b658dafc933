"""Results, in vLLM's shapes."""

from dataclasses import dataclass


@dataclass
class Logprob:
    logprob: float
    # 1 for the most likely token.
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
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

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # One for each prompt token; the first is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
