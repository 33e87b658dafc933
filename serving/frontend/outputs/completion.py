"""Turns one sample's tokens into deltas of output. Streamed or not, a result is these same deltas joined."""

from collections.abc import Sequence

from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.outputs.detokenizer import Detokenizer
from meshserve.serving.frontend.outputs.stop_strings import StopStrings
from meshserve.serving.protocol.engine_messages import TokenLogprobs, TokenRequest, TokenUpdate
from meshserve.serving.protocol.outputs import CompletionOutput, Logprob


class Completion:
    """One sample's output in progress: it detokenizes, applies stop strings and sums logprobs."""

    def __init__(self, index: int, request: TokenRequest, tokenizer: Tokenizer | None) -> None:
        self._index = index
        self._request = request
        self._params = request.params
        self._tokenizer = tokenizer
        skip_special = request.params.skip_special_tokens
        self._detokenizer = tokenizer and Detokenizer(tokenizer, skip_special_tokens=skip_special)
        self._stops = StopStrings(request.params.stop or (), keep_stop=request.params.include_stop_str_in_output)
        self._generated = 0
        self._cumulative_logprob = None if request.params.logprobs is None else 0.0

    def add(self, update: TokenUpdate) -> CompletionOutput:
        """The delta that a new token makes."""
        if not self._request.max_tokens:
            return self.end("length" if update.pooled is None else "stop")
        self._generated += 1
        finish_reason = update.finish_reason
        stopped_by_token = finish_reason == "stop" and update.token_id in self._request.stop_token_ids
        text = ""
        if self._detokenizer:
            if self._params.include_stop_str_in_output or not stopped_by_token:
                text = self._detokenizer.add(update.token_id)
            if finish_reason:
                text += self._detokenizer.flush()

        stop_reason: int | str | None
        text, stop_reason = self._stops.add(text, may_stop=self._generated > self._params.min_tokens)
        if stop_reason is not None:
            finish_reason = "stop"
        elif finish_reason:
            text += self._stops.flush()
            if stopped_by_token and update.token_id in (self._params.stop_token_ids or ()):
                stop_reason = update.token_id

        logprobs = None
        if update.logprobs and self._cumulative_logprob is not None:
            self._cumulative_logprob += update.logprobs.logprob
            logprobs = [logprob_entry(update.logprobs, self._tokenizer)]
        return CompletionOutput(
            self._index, text, [update.token_id], self._cumulative_logprob, logprobs, finish_reason, stop_reason
        )

    def end(self, finish_reason: str) -> CompletionOutput:
        """The last delta of a sample that ends without a token, with the text that was held back."""
        text = self._stops.flush() + (self._detokenizer.flush() if self._detokenizer else "")
        logprobs: list[dict[int, Logprob]] | None = None if self._cumulative_logprob is None else []
        return CompletionOutput(self._index, text, [], self._cumulative_logprob, logprobs, finish_reason)


def logprob_entry(logprobs: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    entry = {logprobs.token_id: Logprob(logprobs.logprob, logprobs.rank)}
    for rank, (token_id, logprob) in enumerate(zip(logprobs.top_ids, logprobs.top_logprobs, strict=True), start=1):
        entry[token_id] = Logprob(logprob, rank)
    if tokenizer:
        for token_id, item in entry.items():
            item.decoded_token = tokenizer.token_text(token_id)
    return entry


def join(deltas: Sequence[CompletionOutput]) -> CompletionOutput:
    last = deltas[-1]
    return CompletionOutput(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        cumulative_logprob=last.cumulative_logprob,
        logprobs=None if last.logprobs is None else [entry for delta in deltas for entry in delta.logprobs or ()],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
