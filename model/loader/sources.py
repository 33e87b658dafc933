"""Matches a declared model's weights to a checkpoint's tensors, checking shapes and types before any is read."""

import functools
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.derived import DerivedTensor
from meshserve.model.checkpoints.manifest import checksum
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import FLOAT_TYPES, StoredTensor, require_shape, shape_of, whole
from meshserve.model.checkpoints.transfer import Target, start_copy
from meshserve.model.layers.weight import Weight, WeightSlice
from meshserve.model.loader.architecture import Architecture
from meshserve.model.quantization.method import QuantizedLinear, Scheme, Table, scale_values
from meshserve.model.quantization.stored import find_table, widened
from meshserve.model.text.decoder import Decoder
from meshserve.sharding.dims import Dim

logger = logging.getLogger(__name__)

# The scales and zero points of weights, of activations and of the KV cache.
TABLE_NAME = re.compile(r"[\w.]+_(scale|scale_inv|scale_2|zero_point)")
# What checkpoints hold as a matter of course, and no model here reads.
_IGNORED = r"(\.inv_freq|\blm_head\.weight)$"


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
    # Set if it is quantized as it loads. Its scales then have no source of their own.
    quantize_to: Scheme | None = None


def untie_if_different(
    architecture: Architecture, checkpoint: Checkpoint, readers: Readers, *, warn: bool = True
) -> Architecture:
    """Unties the head if the checkpoint has one that differs from the embedding, as transformers does."""
    names = architecture.stored_names("embed_tokens.weight", WeightSlice(()))
    tied = [checkpoint.tensors[name] for name in names if name in checkpoint.tensors]
    if architecture.config.pooler or len(tied) < 2 or tied[0].shape != tied[1].shape or len(tied[0].shape) != 2:
        return architecture
    if look_alike(*tied, readers=readers):
        return architecture
    if warn:
        logger.warning("config.json ties the head to the embedding, but %s differs from it. Using both.", names[1])
    return replace(architecture, config=replace(architecture.config, tied_head=False))


def look_alike(*tables: StoredTensor, readers: Readers) -> bool:
    """Whether two token tables of one shape are the same but for rounding, by a sample of their rows."""
    # Training moves every row of a head, or at least those of the added tokens, which come last.
    rows = range(tables[0].shape[0])
    samples = [[_read_rows(tensor, run, readers) for run in (rows[:8], rows[-8:])] for tensor in tables]
    return all(np.allclose(a, b, rtol=2**-7, atol=1e-6) for a, b in zip(*samples, strict=True))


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
        scheme = module.scheme if isinstance(module, QuantizedLinear) else None
        tables = {table.name: table for table in scheme.tables} if scheme else {}
        for attribute, weight in vars(module).items():
            if isinstance(weight, Weight) and attribute not in tables:
                path = ".".join(map(str, (*module_path, attribute)))
                own_scheme = scheme if attribute == "weight" else None
                sources.append(source := _source(path, weight, own_scheme, architecture, checkpoint))
                if isinstance(module, QuantizedLinear) and own_scheme and not source.quantize_to:
                    sources += [_table_source(checkpoint, source, module, table) for table in tables.values()]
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
    """Returns the stored tensors that the model does not read. A part of a model, such as a stage, cannot tell."""
    used = {weight_slice.name for source in sources for weight_slice in source.slices}
    names = checkpoint.tensors if model.is_first and model.is_last and not architecture.language_model_only else ()
    return [name for name in names if name not in used and not _is_ignored(name, architecture)]


def _is_ignored(name: str, architecture: Architecture) -> bool:
    # A multi-token prediction head is stored as a layer after the last.
    mtp = architecture.mtp and rf"\bmodel\.layers\.{architecture.config.num_layers}\."
    vision = architecture.vision and architecture.vision.ignored_tensors
    # AutoGPTQ saved a bias of zeros with every layer.
    biases = getattr(architecture.quantization, "method", None) == "gptq" and r"\.bias$"
    patterns = _IGNORED, mtp, vision, biases, architecture.family.ignored_tensors
    return bool(TABLE_NAME.fullmatch(name)) or any(re.search(pattern, name) for pattern in patterns if pattern)


def _position(tensor: StoredTensor) -> tuple[Path, int]:
    if isinstance(tensor, DerivedTensor):
        return _position(tensor.inputs[0])
    return tensor.file, getattr(tensor, "offset", 0)


def _source(
    path: str, weight: Weight, scheme: Scheme | None, architecture: Architecture, checkpoint: Checkpoint
) -> Source:
    """The source of a weight that is declared in floats, or as the codes of `scheme`."""
    quantize_to = scheme if architecture.quantizes else None
    types = (scheme.dtype,) if scheme and not quantize_to else FLOAT_TYPES
    slices = []
    for weight_slice in weight.slices:
        name = checkpoint.find(*architecture.stored_names(path, weight_slice))
        tensor = checkpoint.tensors[name]
        if tensor.dtype not in types and not scheme and name.endswith(".weight"):
            # A router, say, is held in floats even if the checkpoint has quantized it.
            tensor = widened(checkpoint.tensors, name.removesuffix(".weight"), architecture.quantization)
        if tensor.dtype not in types:
            raise ValueError(
                f"{tensor.file}: {name} is stored as {tensor.dtype}, but config.json calls for "
                f"{' or '.join(map(str, types))}; fetch the config and the weights from the same release"
            )
        *leading, last = (dim.stored_size for dim in weight_slice.dims)
        require_shape(name, tensor, [(*leading, last * (quantize_to.codes_per_byte if quantize_to else 1))])
        slices.append(StoredSlice(name, tensor, weight_slice.dims))
    return Source(path, weight.get_value(), slices, quantize_to)


def _table_source(checkpoint: Checkpoint, weight: Source, layer: QuantizedLinear, table: Table) -> Source:
    declared = getattr(layer, table.name)
    block = layer.block_on_device(table)
    slices = []
    for stored, weight_slice in zip(weight.slices, declared.slices, strict=True):
        name = find_table(checkpoint.tensors, stored.name.removesuffix(".weight"), layer.scheme, table)
        tensor = checkpoint.tensors[name]
        shape = tuple(dim.stored_size for dim in weight_slice.dims)
        if (tensor.shape, tensor.dtype) != (shape, table.dtype):
            tensor = DerivedTensor((tensor,), functools.partial(_on_grid, table, shape, block), shape, table.dtype)
        slices.append(StoredSlice(name, tensor, weight_slice.dims))
    return Source(weight.path.removesuffix("weight") + table.name, declared.get_value(), slices)


def _on_grid(table: Table, shape: tuple[int, ...], block: tuple[int, int], stored: np.ndarray) -> np.ndarray:
    return table.on_grid(scale_values(stored) if table.dtype == np.float32 else stored, shape, block)
