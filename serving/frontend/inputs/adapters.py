"""Reads the adapter that a `LoRARequest` names, and checks that it fits the model."""

import functools
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshserve.model.adapters.adapter import Adapter
from meshserve.model.adapters.peft import FILES, read_peft
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.readers import Readers
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.protocol.engine_messages import AdaptableWeights, EngineInfo
from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.util import checks


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in PEFT's format, in a folder or on the hub. Its contents tell it from others, not its name or id."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    # These two are kept for vLLM's scripts. An adapter whose files have changed is always read again.
    base_model_name: str | None = None
    load_inplace: bool = False

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str | os.PathLike[str]:
        return self.lora_path

    def __post_init__(self) -> None:
        with error_param("lora_int_id", prefix=False):
            checks.integer("lora_int_id", self.lora_int_id, 1)
        if not (isinstance(self.lora_path, str | os.PathLike) and self.lora_path):
            raise RequestError(
                f"lora_path must be a folder or a hub name, not {reprlib.repr(self.lora_path)}", "lora_path"
            )


def read_adapter(name: str, path: str, config: EngineConfig) -> Adapter:
    with checks.error_context(f"adapter {name!r}"), Readers(config.load_timeout) as readers:
        adapter = read_peft(
            ModelFolder(path, None, config.download_dir, config.load_timeout), readers, config.open_folder
        )
        adapter.require_rank(config.max_lora_rank)
    return adapter


def require_fit(name: str, adapter: Adapter, model: EngineInfo | AdaptableWeights) -> None:
    with checks.error_context(f"adapter {name!r}"):
        adapter.require_fit(model.adaptable, model.dtype)


class AdapterCache:
    """The adapters that `LLM` has read lately. One is read again when its files have changed."""

    def __init__(self, config: EngineConfig, info: EngineInfo) -> None:
        self._enabled = config.enable_lora

        @functools.lru_cache(config.host_adapters)
        def read(name: str, path: str, version: object) -> Adapter:
            require_fit(name, adapter := read_adapter(name, path, config), info)
            return adapter

        self._read = read

    def get_all(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        for request in requests:
            if not isinstance(request, LoRARequest | None):
                raise RequestError(f"lora_request must be a LoRARequest, not {reprlib.repr(request)}", "lora_request")
        with error_param("lora_request", prefix=False):
            found = {request: self._get(request) if request else None for request in dict.fromkeys(requests)}
        return [found[request] for request in requests]

    def _get(self, request: LoRARequest) -> Adapter:
        if not self._enabled:
            raise RequestError("lora_request needs an LLM that was made with enable_lora=True")
        files = [file.stat() for name in FILES if (file := Path(request.lora_path, name).expanduser()).exists()]
        version = tuple((file.st_ino, file.st_size, file.st_ctime_ns) for file in files)
        return self._read(request.lora_name, os.fspath(request.lora_path), version)
