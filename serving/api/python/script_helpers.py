"""The small helpers that scripts import from vLLM beside its classes."""

import uuid
from typing import Any

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer


def get_tokenizer(
    tokenizer_name: str, *, revision: str | None = None, download_dir: str | None = None, **settings: Any
) -> Any:
    """A model's transformers tokenizer, as the engine loads it. Of the `settings`, only `add_bos_token` applies."""
    tokenizer = Tokenizer(ModelFolder(str(tokenizer_name), revision, download_dir)).pretrained
    if settings.get("add_bos_token") is not None:
        tokenizer.add_bos_token = settings["add_bos_token"]
    return tokenizer


def resolve_chat_template(tokenizer: Any, chat_template: str | None, tools: Any = None, **_: Any) -> str | None:
    """The template that a chat would be rendered with, or None if there is none."""
    return tokenizer.get_chat_template(chat_template, tools) if chat_template or tokenizer.chat_template else None


def random_uuid() -> str:
    return uuid.uuid4().hex
