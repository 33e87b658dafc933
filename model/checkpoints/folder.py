"""A model's files, in a local folder or fetched from the hub as they are needed."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
]


class StoredConfig(dict[str, Any]):
    """The contents of config.json."""

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise KeyError(key)
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        return value


class ModelFolder:
    """Opening one fetches the small files that describe the model. A local folder never touches the network."""

    def __init__(self, model: str, revision: str | None = None, download_dir: str | None = None) -> None:
        self._model, self._revision, self._download_dir = model, revision, download_dir
        self.path = Path(model).expanduser()
        if self.path.is_file():
            raise ValueError(f"{model} is a file; give the folder that holds the model")
        self._is_local = self.path.is_dir()
        self.fetch(_DESCRIPTION_FILES)

    def fetch(self, patterns: Sequence[str]) -> None:
        if self._is_local:
            return
        try:
            snapshot = huggingface_hub.snapshot_download(
                self._model, revision=self._revision, cache_dir=self._download_dir, allow_patterns=list(patterns)
            )
        except HFValidationError:
            raise ValueError(f"{self._model} is not a folder, nor a valid name of a hub model") from None
        except OSError as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{self._model} is not a folder, and fetching it from the hub failed: {cause}") from None
        self.path = Path(snapshot)

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        if not self.has(name):
            raise ValueError(f"{file} is missing")
        try:
            contents = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"{file} must hold a JSON object")
        return contents

    @cached_property
    def config(self) -> StoredConfig:
        return StoredConfig(self.read_json("config.json"))

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json") if self.has("generation_config.json") else {}
