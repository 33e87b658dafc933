"""Tokenizes the inputs of a pooling model: single texts, and the pairs of a reranker."""

import contextlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from tokenizers import Encoding

from meshserve.model.pooling.config import PoolingConfig
from meshserve.serving.frontend.inputs.requests import Prompt, RequestBuilder
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.protocol.engine_messages import PoolingSpans
from meshserve.serving.protocol.errors import RequestError, context_overflow, error_param
from meshserve.serving.protocol.pooling import PoolingParams
from meshserve.serving.util import checks


class PoolingPrompts:
    """Makes the prompts of one request. Texts are prefixed and cut as sentence-transformers does it."""

    def __init__(
        self, builder: RequestBuilder, config: PoolingConfig, params: PoolingParams, cache_salt: str | None
    ) -> None:
        self._builder = builder
        self._cache_salt = cache_salt
        self._config = config
        longest = builder.info.max_model_len
        cut = params.truncate_prompt_tokens
        if cut is not None and not (cut == -1 or 0 < cut <= longest):
            message = f"truncate_prompt_tokens must be -1, or from 1 to max_model_len of {longest:,}, not {cut}"
            raise RequestError(message, "truncate_prompt_tokens")
        self._truncates = cut is not None
        self._limit = cut if cut and cut > 0 else longest
        self._prefix = _prefix(config, params.prompt_name)

    def singles(self, inputs: list[Any], *, add_special_tokens: bool = True) -> list[Prompt]:
        """Takes strings, {"prompt": ...} and {"prompt_token_ids": ...}. Token ids get no prefix."""
        raws = []
        for number, item in enumerate(inputs):
            with _naming_input(number, inputs):
                raws.append(self._builder.read(item))
        if any(raw.images for raw in raws):
            raise RequestError("this model takes no images")
        texts = [self._prepared(self._prefix + (raw.text or "")) for raw in raws if raw.token_ids is None]
        encodings = iter(self._tokenizer.encode_all(texts, add_special_tokens=add_special_tokens) if texts else ())
        unpooled = self._unpooled_tokens(add_special_tokens) if texts else 0
        prompts = [
            self._from_encoding(next(encodings), unpooled) if raw.token_ids is None else self._from_ids(raw.token_ids)
            for raw in raws
        ]
        return self._checked(
            [each._replace(text=raw.text, cache_salt=raw.cache_salt) for each, raw in zip(prompts, raws, strict=True)]
        )

    def pairs(self, pairs: list[tuple[str, str]], chat_template: str | None) -> list[Prompt]:
        """Joins each query and document by the reranker's chat template, or else as its tokenizer joins a pair."""
        options = self._config.template_options
        if chat_template or self._builder.config.chat_template or options is not None:
            options = {**(options or {}), "chat_template": chat_template}
            return self._checked([self._through_template(query, document, options) for query, document in pairs])
        cased = [(self._prepared(self._prefix + query), self._prepared(document)) for query, document in pairs]
        # A language model's tokenizer knows nothing of pairs, and may merge tokens where the two meet.
        joined = list(map("".join, cased)) if self._config.pooler.label_tokens else cased
        encodings = self._tokenizer.encode_all(joined, add_special_tokens=True)
        if self._truncates and self._config.pooler.label_tokens and max(map(len, encodings)) > self._limit:
            raise RequestError(
                "cutting this pair would lose its last tokens, which ask for the score; shorten the document, or give "
                "the model's instructions as chat_template",
                "truncate_prompt_tokens",
            )
        return self._checked([self._from_encoding(encoding) for encoding in encodings])

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._builder.require_tokenizer("a text input")

    def _prepared(self, text: str) -> str:
        """The text as the tokenizer is to have it, and no more of it than could be kept."""
        kept = self._tokenizer.shortened(text, self._limit)
        if len(kept) < len(text) and not self._truncates:
            message = f"an input has {len(text):,} characters, too many for max_model_len of {self._limit:,}"
            raise context_overflow(f"{message}; set truncate_prompt_tokens to -1 to keep what fits", self._limit, None)
        return kept.lower() if self._config.lower_case else kept

    def _unpooled_tokens(self, add_special_tokens: bool) -> int:
        """How many of a text's first tokens are the prefix's, if the model leaves those out of its pooling."""
        if self._config.include_prompt or not self._prefix:
            return 0
        token_ids = self._tokenizer.encode(self._prepared(self._prefix), None, add_special_tokens=add_special_tokens)
        return len(token_ids) - any(token in self._tokenizer.special_ids for token in token_ids[-1:])

    def _from_ids(self, token_ids: list[int]) -> Prompt:
        if not self._truncates or len(token_ids) <= self._limit:
            return _prompt(token_ids)
        # A closing special token stays, as it does for a text.
        tokenizer = self._builder.tokenizer
        closing = token_ids[-1:] if tokenizer and token_ids[-1] in tokenizer.special_ids else []
        return _prompt(token_ids[: self._limit - len(closing)] + closing)

    def _from_encoding(self, encoding: Encoding, unpooled: int = 0) -> Prompt:
        token_ids = encoding.ids
        types = encoding.type_ids
        if self._truncates and len(token_ids) > self._limit:
            kept = list(_kept_positions(encoding.sequence_ids, self._limit))
            token_ids = [token_ids[position] for position in kept]
            types = [types[position] for position in kept]
        has_second_type = 1 in types and self._tokenizer.gives_token_types
        return _prompt(token_ids, unpooled, types.index(1) if has_second_type else None)

    def _through_template(self, query: str, document: str, options: Mapping[str, Any]) -> Prompt:
        """Cuts the texts and not the prompt, whose last tokens ask for the score."""
        texts = [
            self._tokenizer.shortened(text, self._limit) if self._truncates else text for text in (query, document)
        ]
        while True:
            roles = {"system": self._prefix, "query": texts[0], "document": texts[1]}
            messages = [{"role": role, "content": text} for role, text in roles.items() if text or role != "system"]
            rendered = self._tokenizer.render_chat(messages, None, **options)
            token_ids = self._tokenizer.encode(rendered, None, add_special_tokens=False)
            if (excess := len(token_ids) - self._limit) <= 0 or not (self._truncates and any(texts)):
                return _prompt(token_ids)
            encodings = self._tokenizer.backend.encode_batch(texts, add_special_tokens=False)
            lengths = [len(encoding) for encoding in encodings]
            counts = _longest_first(lengths[0], lengths[1], max(sum(lengths) - excess, 0))
            texts = [
                text[: min(encoding.offsets[count][0], len(text) - 1)] if count < len(encoding) else text * bool(count)
                for text, encoding, count in zip(texts, encodings, counts, strict=True)
            ]

    def _checked(self, prompts: list[Prompt]) -> list[Prompt]:
        checked = []
        for number, prompt in enumerate(prompts):
            with _naming_input(number, prompts):
                if len(prompt.token_ids) > self._limit:
                    raise self._too_long(len(prompt.token_ids))
                checked.append(self._builder.checked(prompt._replace(cache_salt=prompt.cache_salt or self._cache_salt)))
        return checked

    def _too_long(self, length: int) -> RequestError:
        if self._truncates:
            return RequestError(f"{self._limit} tokens cannot hold the {length} that the model adds to any input")
        message = (
            f"the input has {length:,} tokens, but max_model_len is {self._limit:,}; "
            "set truncate_prompt_tokens to -1 to keep what fits"
        )
        return context_overflow(message, self._limit, None)


@contextlib.contextmanager
def _naming_input(number: int, inputs: Sized) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = RequestError.of(error)
        raise RequestError(f"input {number}: {cause}" if len(inputs) > 1 else str(cause), None, cause.code) from None


def _prefix(config: PoolingConfig, name: str | None) -> str:
    if name is None:
        return config.prompts.get(config.default_prompt_name or "", "")
    if not config.prompts:
        raise RequestError("prompt_name is set, but this model's files name no prompts", "prompt_name")
    with error_param("prompt_name", prefix=False):
        checks.one_of("prompt_name", name, list(config.prompts))
    return config.prompts[name]


def _prompt(token_ids: list[int], unpooled: int = 0, second_type: int | None = None) -> Prompt:
    length = len(token_ids)
    spans = PoolingSpans(min(unpooled, length - 1), length if second_type is None else second_type)
    return Prompt(None, token_ids, pooling=spans)


def _kept_positions(owners: list[int | None], limit: int) -> Iterator[int]:
    """The special tokens, whose owner is None, and as much of the start of each text as fits beside them."""
    left = list(_longest_first(owners.count(0), owners.count(1), max(limit - owners.count(None), 0)))
    for position, owner in enumerate(owners):
        if owner is None:
            yield position
        elif left[owner]:
            left[owner] -= 1
            yield position


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths of two texts that are too long together, once the longer has been cut until they fit."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
