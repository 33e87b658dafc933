"""Matches a declared model's weights to a checkpoint's tensors, checking shapes and types before any is read."""

import functools
import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
from flax import nnx

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.derived import DerivedTensor
from meshserve.model.checkpoints.manifest import checksum
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import StoredTensor, shape_of, whole
from meshserve.model.checkpoints.transfer import Target, start_copy
from meshserve.model.layers.weight import Weight, WeightSlice
from meshserve.model.loader.architecture import Architecture
from meshserve.model.quantization.fp8 import Fp8Linear, scale_values
from meshserve.model.text.decoder import Decoder
from meshserve.sharding.dims import Dim

logger = logging.getLogger(__name__)

# What checkpoints hold as a matter of course, and no model here reads.
_IGNORED = r"(_scale|\.inv_freq|\blm_head\.weight)$"
FLOAT_TYPES = tuple(map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)))
_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


class StoredSlice(NamedTuple):
    """The tensor that one slice of a weight is read from, and how its axes are split over the mesh."""

    name: str
    tensor: StoredTensor
    dims: tuple[Dim, ...]


@dataclass(frozen=True)
class Source:
    """A declared weight, and the stored tensors that it is loaded from."""

    # The weight's path in the model, joined with dots.
    path: str
    declared: jax.ShapeDtypeStruct
    slices: list[StoredSlice]

    @property
    def needs_quantizing(self) -> bool:
        """Whether it is quantized as it loads. Its scale then has no source of its own."""
        return self.declared.dtype == FP8 and self.slices[0].tensor.dtype != FP8


def untie_if_different(
    architecture: Architecture, checkpoint: Checkpoint, readers: Readers, *, warn: bool = True
) -> Architecture:
    """Unties the head if the checkpoint has one that differs from the embedding, as transformers does."""
    names = architecture.stored_names("embed_tokens.weight", WeightSlice(()))
    tied = [checkpoint.tensors[name] for name in names if name in checkpoint.tensors]
    if architecture.config.pooler or len(tied) < 2 or tied[0].shape != tied[1].shape or len(tied[0].shape) != 2:
        return architecture
    # Training moves every row of a head, or at least those of the added tokens, which come last.
    rows = range(tied[0].shape[0])
    samples = [[_read_rows(tensor, run, readers) for run in (rows[:8], rows[-8:])] for tensor in tied]
    if all(np.allclose(a, b, rtol=2**-7, atol=1e-6) for a, b in zip(*samples, strict=True)):
        return architecture
    if warn:
        logger.warning("config.json ties the head to the embedding, but %s differs from it. Using both.", names[1])
    return replace(architecture, config=replace(architecture.config, tied_head=False))


def sample_digest(checkpoint: Checkpoint, readers: Readers) -> str:
    """Hashes one row from each of a few layers, to tell apart two models with one config, in any format."""
    names = sorted(
        name
        for name in checkpoint.tensors
        if re.search(r"layers\.\d+\.self_attn\.((v|qkv)_proj|kv_a_proj_with_mqa)\.weight$|self\.value\.weight$", name)
    )
    sampled = names[:: max(len(names) // 4, 1)]
    return checksum(b"".join(_read_rows(checkpoint.tensors[name], range(1), readers).tobytes() for name in sampled))


def _read_rows(tensor: StoredTensor, rows: range, readers: Readers) -> np.ndarray:
    box = (rows, *whole(tensor.shape[1:]))
    target = Target(box, np.empty(shape_of(box), np.float32))
    for copy in start_copy(tensor, [target], readers):
        readers.wait(copy)
    return target.array


def find_sources(
    model: Decoder, architecture: Architecture, checkpoint: Checkpoint, *, warn: bool = True
) -> list[Source]:
    """Returns a source for every weight of the model, in the order of the files."""
    sources = []
    for module_path, module in nnx.iter_modules(model):
        for attribute, weight in vars(module).items():
            if isinstance(weight, Weight) and attribute != "weight_scale":
                path = ".".join(map(str, (*module_path, attribute)))
                types = (FP8,) if weight.dtype == FP8 and not architecture.quantizes else FLOAT_TYPES
                slices = [
                    _stored_slice(checkpoint, architecture.stored_names(path, weight_slice), weight_slice, types)
                    for weight_slice in weight.slices
                ]
                sources.append(source := Source(path, weight.get_value(), slices))
                if weight.dtype == FP8 and not source.needs_quantizing:
                    assert isinstance(module, Fp8Linear)
                    sources.append(_scale_source(checkpoint, source, module))
    if warn and (unused := unused_tensors(model, sources, architecture, checkpoint)):
        logger.warning(
            "%s has %d tensors that config.json does not call for, such as %r. They are left out.",
            checkpoint.listing, len(unused), unused[0],
        )  # fmt: skip
    # In the order of the files, which is the order that storage reads ahead in.
    return sorted(sources, key=lambda source: _position(source.slices[0].tensor))


def unused_tensors(
    model: Decoder, sources: list[Source], architecture: Architecture, checkpoint: Checkpoint
) -> list[str]:
    """Returns the stored tensors that the model does not read. One stage of a pipeline cannot tell."""
    used = {weight_slice.name for source in sources for weight_slice in source.slices}
    names = checkpoint.tensors if model.is_first and model.is_last else ()
    return [name for name in names if name not in used and not _is_ignored(name, architecture)]


def _is_ignored(name: str, architecture: Architecture) -> bool:
    # A multi-token prediction head is stored as a layer after the last.
    mtp = architecture.has_mtp_layer and rf"\bmodel\.layers\.{architecture.config.num_layers}\."
    vision = architecture.vision and architecture.vision.ignored_tensors
    patterns = _IGNORED, mtp, vision, architecture.family.ignored_tensors
    return any(re.search(pattern, name) for pattern in patterns if pattern)


def _position(tensor: StoredTensor) -> tuple[Path, int]:
    return tensor.file, getattr(tensor, "offset", 0)


def _stored_slice(
    checkpoint: Checkpoint, names: list[str], weight_slice: WeightSlice, types: tuple[np.dtype, ...]
) -> StoredSlice:
    name = checkpoint.find(*names)
    tensor = checkpoint.tensors[name]
    if tensor.dtype not in types:
        raise ValueError(
            f"{tensor.file}: {name} is stored as {tensor.dtype}, but config.json calls for "
            f"{' or '.join(map(str, types))}; use an FP8 or 16-bit release of this model, with its own config.json"
        )
    _require_shape(name, tensor, [tuple(dim.stored_size for dim in weight_slice.dims)])
    return StoredSlice(name, tensor, weight_slice.dims)


def _require_shape(name: str, tensor: StoredTensor, shapes: list[tuple[int, ...]]) -> None:
    if tensor.shape not in shapes:
        raise ValueError(
            f"{tensor.file}: {name} has shape {tensor.shape}, but config.json calls for {shapes[0]}; "
            "fetch the config and the weights from the same release"
        )


def _scale_source(checkpoint: Checkpoint, weight: Source, layer: Fp8Linear) -> Source:
    slices = []
    for stored, weight_slice in zip(weight.slices, layer.weight_scale.slices, strict=True):
        name = checkpoint.find(f"{stored.name}_scale", f"{stored.name}_scale_inv")
        tensor = checkpoint.tensors[name]
        rows, columns = stored.tensor.shape
        if tensor.dtype not in (*FLOAT_TYPES, _POWER_OF_TWO, np.uint8):
            raise ValueError(f"{tensor.file}: {name} is stored as {tensor.dtype}, which no scale is; fetch it again")
        if block := layer.scheme.block:
            _require_shape(name, tensor, [(cdiv(rows, block[0]), cdiv(columns, block[1]))])
            repeats = tuple(size // on_device for size, on_device in zip(block, layer.scale_block, strict=True))
        else:
            _require_shape(name, tensor, [(rows, 1), (rows,), (), (1,), (1, 1)])
            repeats = rows // math.prod(tensor.shape), 1
        shape = tuple(dim.stored_size for dim in weight_slice.dims)
        scales = DerivedTensor(
            (tensor,), functools.partial(_on_finer_grid, shape, repeats), shape, np.dtype(np.float32)
        )
        slices.append(StoredSlice(name, scales, weight_slice.dims))
    return Source(f"{weight.path}_scale", layer.weight_scale.get_value(), slices)


def _on_finer_grid(shape: tuple[int, ...], repeats: tuple[int, ...], scales: np.ndarray) -> np.ndarray:
    """Stored scales as a float32 matrix, each repeated to the finer grid that the devices hold."""
    rows, columns = (np.arange(size) // repeat for size, repeat in zip(shape, repeats, strict=True))
    return scale_values(scales).reshape(rows[-1] + 1, -1)[np.ix_(rows, columns)]
