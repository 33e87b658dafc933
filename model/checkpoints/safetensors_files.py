"""Slices of the tensors in a folder of safetensors files."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from meshserve.model.checkpoints.folder import ModelFolder

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_FLOAT_TYPES = ("F32", "F16", "BF16")


class SafetensorsFiles:
    def __init__(self, folder: ModelFolder) -> None:
        index = folder.read_json(_INDEX).get("weight_map", {}) if folder.has(_INDEX) else None
        file_names = [_SINGLE] if index is None else sorted(set(index.values()))
        folder.fetch(file_names)
        self._folder = folder.path
        self._headers: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for file_name in file_names:
            file = folder.path / file_name
            if not folder.has(file_name):
                raise ValueError(f"{file} is missing; the weights must be in safetensors files")
            try:
                with safe_open(file, framework="numpy") as tensors:
                    for name in tensors.keys():  # noqa: SIM118  (not a dict)
                        if index is None or index.get(name) == file_name:
                            header = tensors.get_slice(name)
                            self._headers[name] = file, tuple(header.get_shape()), header.get_dtype()
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or cut short ({error}); fetch it again") from None

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._headers:
            raise ValueError(f"{self._folder} has no tensor {name}, which its config.json calls for")
        file, stored_shape, dtype = self._headers[name]
        if stored_shape != shape:
            raise ValueError(f"{file}: {name} has shape {stored_shape}, but config.json calls for {shape}")
        if dtype not in _FLOAT_TYPES:
            raise ValueError(f"{file}: {name} is stored as {dtype}; the supported types are {', '.join(_FLOAT_TYPES)}")

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # Opened for each read: the pages of a mapping that stayed open would count as resident memory.
        with safe_open(self._headers[name][0], framework="numpy") as tensors:
            return tensors.get_slice(name)[index]
