"""Turns one sample's tokens into deltas of output. Streamed or not, a result is these same deltas joined."""

from collections.abc import Sequence

from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.outputs.detokenizer import Detokenizer
from meshserve.serving.frontend.outputs.special_tokens import placeholders
from meshserve.serving.frontend.outputs.stop_strings import StopStrings
from meshserve.serving.frontend.parsers.reply_format import OutputParser, ReplyFormat
from meshserve.serving.protocol.engine_messages import TokenLogprobs, TokenRequest, TokenUpdate
from meshserve.serving.protocol.events import merged
from meshserve.serving.protocol.outputs import CompletionOutput, Logprob


class Completion:
    """One sample's output in progress: it detokenizes, applies stop strings, parses a reply and sums logprobs."""

    def __init__(
        self, index: int, request: TokenRequest, tokenizer: Tokenizer | None, reply: ReplyFormat | None = None
    ) -> None:
        params = request.params
        self._index = index
        self._request = request
        self._params = params
        self._tokenizer = tokenizer if params.detokenize else None
        skips_special = params.skip_special_tokens
        self._detokenizer = self._tokenizer and Detokenizer(self._tokenizer, skip_special_tokens=skips_special)
        markers = reply.markers if reply else ()
        self._placeholders = placeholders(tokenizer if skips_special else None, tuple(params.stop or ()), markers)
        self._stops = StopStrings(list(self._placeholders.stops), keep_stop=params.include_stop_str_in_output)
        has_grammar = bool(params.structured_outputs)
        self._parser = OutputParser(reply, has_grammar=has_grammar) if reply else None
        # SentencePiece begins a text with a space that is no part of it. A grammar counts that space.
        self._drops_space = bool(reply and reply.starts_message and tokenizer and tokenizer.drops_first_space)
        self._drops_space &= not has_grammar
        self._generated = 0
        self._cumulative_logprob = None if params.logprobs is None else 0.0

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
                placeholder = self._placeholders.by_token_id.get(update.token_id)
                text = self._detokenizer.add(update.token_id) + (placeholder or "")
            if finish_reason:
                text += self._detokenizer.flush()
        if self._drops_space and text:
            self._drops_space = False
            text = text.removeprefix(" ")

        stop_reason: int | str | None
        text, stop_reason = self._stops.add(text, may_stop=self._generated > self._params.min_tokens)
        if stop_reason is not None:
            finish_reason = "stop"
            stop_reason = self._placeholders.stops[stop_reason]
        elif finish_reason:
            text += self._stops.flush()
            if stopped_by_token and update.token_id in (self._params.stop_token_ids or ()):
                stop_reason = update.token_id

        logprobs = None
        if update.logprobs and self._cumulative_logprob is not None:
            self._cumulative_logprob += update.logprobs.logprob
            logprobs = [logprob_entry(update.logprobs, self._tokenizer)]
        return self._delta(text, [update.token_id], logprobs, finish_reason, stop_reason)

    def end(self, finish_reason: str) -> CompletionOutput:
        """The last delta of a sample that ends without a token, with the text that was held back."""
        text = self._stops.flush() + (self._detokenizer.flush() if self._detokenizer else "")
        return self._delta(text, [], None if self._cumulative_logprob is None else [], finish_reason, None)

    def _delta(
        self,
        text: str,
        token_ids: list[int],
        logprobs: list[dict[int, Logprob]] | None,
        finish_reason: str | None,
        stop_reason: int | str | None,
    ) -> CompletionOutput:
        parsed = text
        if self._placeholders.showing:
            parsed = text.translate(self._placeholders.showing)
            text = text.translate(self._placeholders.hiding)
        events = None
        if self._parser:
            is_cut_off = finish_reason in ("length", "abort")
            events = self._parser.feed(parsed, token_ids, finish_reason is not None, is_cut_off=is_cut_off)
        total = self._cumulative_logprob
        return CompletionOutput(self._index, text, token_ids, total, logprobs, finish_reason, stop_reason, events)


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
    if len(deltas) == 1 and len(last.events or ()) < 2:
        return last
    return CompletionOutput(
        index=last.index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        cumulative_logprob=last.cumulative_logprob,
        logprobs=None if last.logprobs is None else [entry for delta in deltas for entry in delta.logprobs or ()],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        events=None if last.events is None else merged(event for delta in deltas for event in delta.events or ()),
    )
