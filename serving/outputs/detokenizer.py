"""Token ids to text, a token at a time."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 16


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special_tokens
        self._stream = self._stream_after(prompt)
        # Tokens that have given no text yet, such as the first bytes of a character.
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        self._held.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:
            # With byte fallback, one invalid byte changes how those before it decode, and the stream gives up.
            self._stream = self._stream_after(self._held)
            return self.flush()
        if text is not None:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        held, self._held = self._held, []
        return self._decode(held)

    def _stream_after(self, token_ids: Sequence[int]) -> DecodeStream:
        """Whether a token starts with a space depends on there being text before it, so the stream is given some."""
        for count in range(1, min(len(token_ids), _CONTEXT_TOKENS) + 1):
            context = list(token_ids[-count:])
            if (text := self._decode(context)) and not text.endswith(_REPLACEMENT):
                return DecodeStream(context, skip_special_tokens=self._skip_special)
        return DecodeStream(skip_special_tokens=self._skip_special)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special)
