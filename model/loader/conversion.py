"""Converts any checkpoint that loads to meshserve's own format, a few tensors at a time."""

import json
import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.checkpoints.manifest import Manifest, checksum
from meshserve.model.checkpoints.orbax_writer import OrbaxWriter
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import FLOAT_TYPES, StoredTensor, whole
from meshserve.model.checkpoints.transfer import Target, start_copy
from meshserve.model.layers.cache_scales import CACHE_SCALE_NAMES
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import Architecture
from meshserve.model.loader.sources import TABLE_NAME, find_sources
from meshserve.model.quantization.config import OWN_QUANTIZATIONS
from meshserve.model.quantization.stored import widened
from meshserve.sharding.mesh import abstract_mesh

logger = logging.getLogger(__name__)

# Tensors are saved together up to this size, since each save has a fixed cost.
_BATCH_BYTES = 64 << 20


class Conversion:
    """One checkpoint's conversion. Making it checks the whole checkpoint; only `write` reads weights."""

    def __init__(
        self,
        folder: ModelFolder,
        architecture: Architecture,
        checkpoint: Checkpoint,
        dtype: np.dtype | None,
        quantization: str | None = None,
    ) -> None:
        """`quantization` is fp8, which leaves a quantized model as it is, or int4, which quantizes it anew."""
        self._folder = folder
        self._dtype = dtype
        self._quantization = quantization
        if quantization == "fp8" and architecture.quantization:
            logger.warning("The model is already quantized, and stays in %s.", architecture.quantization.formats)
            self._quantization = None
        if (mtp := architecture.mtp) and checkpoint.tensors.keys() & mtp.stored_names("fc.weight"):
            architecture = architecture.with_draft_head(mtp)
        if self._quantization:
            checkpoint = _dequantized(checkpoint, architecture)
            architecture = architecture.quantized(self._quantization)
        model = architecture.declare(Placement(abstract_mesh(1), np.dtype("float16")), checkpoint)
        sources = find_sources(model, architecture, checkpoint)
        # Those that stay in float32 whatever the model computes in.
        self._precise = {s.name for source in sources if source.declared.dtype == np.float32 for s in source.slices}
        self._schemes = {s.name: source.quantize_to for source in sources if source.quantize_to for s in source.slices}
        names = [stored.name for source in sources for stored in source.slices]
        # An FP8 cache reads scales that this model was not declared with, and a widened router reads its own.
        tables = filter(TABLE_NAME.fullmatch, checkpoint.tensors)
        names += [name for name in tables if not self._quantization or name.endswith(CACHE_SCALE_NAMES)]
        self._tensors = {name: checkpoint.tensors[name] for name in names}

    @property
    def bytes_to_write(self) -> int:
        return sum(map(self._new_bytes, self._tensors))

    def write(self, destination: Path, readers: Readers) -> None:
        writer = OrbaxWriter(destination)
        with readers.show_progress("Converting", sum(map(_stored_bytes, self._tensors.values()))):
            for names in self._batches():
                writer.add(self._read(names, readers))
        tensors = writer.finish(readers)

        for name in self._folder.metadata_files:
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self._folder.path / name, destination / name)
        if self._dtype is not None or self._quantization:
            (destination / "config.json").write_text(json.dumps(self._new_config(), indent=2))
        files = {name: checksum((destination / name).read_bytes()) for name in self._folder.metadata_files}
        Manifest(files, tensors).write(destination)

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        held = 0
        for name, tensor in self._tensors.items():
            if batch and held + _stored_bytes(tensor) > _BATCH_BYTES:
                yield batch
                batch = []
                held = 0
            batch.append(name)
            held += _stored_bytes(tensor)
        yield batch

    def _read(self, names: list[str], readers: Readers) -> dict[str, np.ndarray]:
        arrays = {}
        copies = []
        for name in names:
            tensor = self._tensors[name]
            arrays[name] = np.empty(tensor.shape, tensor.dtype)
            copies += start_copy(tensor, [Target(whole(tensor.shape), arrays[name])], readers)
        for copy in copies:
            readers.wait(copy)
        for name in names:
            if name in self._schemes:
                parts = self._schemes[name].quantize(arrays[name])
                arrays |= {name.removesuffix("weight") + leaf: array for leaf, array in parts.items()}
            elif arrays[name].dtype != self._new_type(name):
                arrays[name] = _cast(name, arrays[name], self._new_type(name))
        return arrays

    def _new_bytes(self, name: str) -> int:
        shape = self._tensors[name].shape
        if not (scheme := self._schemes.get(name)):
            return math.prod(shape) * self._new_type(name).itemsize
        tables = (math.prod(table.stored_shapes(*shape)[0]) * table.dtype.itemsize for table in scheme.tables)
        return math.prod(shape) // scheme.codes_per_byte + sum(tables)

    def _new_type(self, name: str) -> np.dtype:
        stored = self._tensors[name].dtype
        is_kept = stored not in FLOAT_TYPES or name in self._precise or TABLE_NAME.fullmatch(name)
        return stored if self._dtype is None or is_kept else self._dtype

    def _new_config(self) -> dict[str, object]:
        config = dict(self._folder.config)
        if self._dtype is not None:
            config.pop("torch_dtype", None)
            config["dtype"] = self._dtype.name
        return config | ({"quantization_config": OWN_QUANTIZATIONS[self._quantization]} if self._quantization else {})


def _dequantized(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    for name in tensors:
        if name.endswith(".weight"):
            tensors[name] = widened(checkpoint.tensors, name.removesuffix(".weight"), architecture.quantization)
    return replace(checkpoint, tensors=tensors)


def _stored_bytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    if dtype == np.float16 and np.isinf(cast).any():
        raise ValueError(f"{name} has values too large for float16; use bfloat16")
    return cast
