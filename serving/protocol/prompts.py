"""The dicts that a prompt may be given as."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    """Text to continue. The tokenizer adds the model's special tokens."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """Tokens to continue, which are used as they are."""

    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


PromptType = str | Mapping[str, Any]
