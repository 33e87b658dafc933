"""Presents tensors that checkpoints pack together as the separate ones that the layers declare. Nothing is read.

`convert` writes the separate ones, so unpacking a converted checkpoint changes nothing.
"""

import functools
import itertools
import re
from dataclasses import replace

import numpy as np

from meshserve.model.checkpoints.checkpoint import Checkpoint
from meshserve.model.checkpoints.derived import DerivedTensor, view
from meshserve.model.checkpoints.tensors import StoredTensor, require_shape
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.latent_attention import LatentAttentionConfig
from meshserve.model.quantization.config import Quantization
from meshserve.model.quantization.packings import repack
from meshserve.model.quantization.stored import widened

_Tensors = dict[str, StoredTensor]
# What follows a stacked projection's name, and the name of one expert's part of it.
_EXPERT_PARTS = {"": "weight", "_bias": "bias", "_scale_inv": "weight_scale_inv", "_scale": "weight_scale"}
# How writers have named the scales of an FP8 KV cache. The first kind serves both keys and values.
_CACHE_SCALE = re.compile(r"(.*\.self_attn)\.(?:(kv)_scale|([kv])_proj\.(?:[kv]|output)_scale|([kv])_scale)")


def unpacked(checkpoint: Checkpoint, config: DecoderConfig, quantization: Quantization | None) -> Checkpoint:
    tensors = dict(checkpoint.tensors)
    if quantization:
        repack(tensors, quantization)
    # The one family that clamps its experts also stores their gates and ups in turn.
    interleaved = any(layer.experts and layer.experts.clamped for layer in config.layers)
    attention = config.layers[0].mixer
    for name, tensor in list(tensors.items()):
        if name.endswith(".experts.gate_up_proj"):
            _unstack_experts(tensors, name.removesuffix("gate_up_proj"), interleaved=interleaved)
        elif name.endswith(".kv_b_proj.weight") and isinstance(attention, LatentAttentionConfig):
            _split_kv_b_proj(tensors, name, attention, quantization)
        elif found := _CACHE_SCALE.fullmatch(name):
            # Of a scale for each head, the largest serves them all.
            scale = DerivedTensor((tensors.pop(name),), np.max, (1,), np.dtype(np.float32))
            tensors |= {f"{found[1]}.{kind}_scale": scale for kind in found[2] or found[3] or found[4]}
        elif not tensor.shape and re.search(r"put_(min|max)$", name):
            # Every weight has an axis.
            tensors[name] = view(tensor, lambda scalar: scalar[None])
    return replace(checkpoint, tensors=tensors)


def _unstack_experts(tensors: _Tensors, prefix: str, *, interleaved: bool) -> None:
    """Takes a layer's experts from tensors of [experts, out, in], or of [experts, in, out]."""
    gate_up = tensors[f"{prefix}gate_up_proj"]
    down = tensors.get(f"{prefix}down_proj")
    if down is None or len(gate_up.shape) != 3 or len(down.shape) != 3:
        return
    is_transposed = gate_up.shape[1] == down.shape[2]

    def take(stacked: np.ndarray, expert: int, projection: str) -> np.ndarray:
        rows = stacked[expert].T if is_transposed else stacked[expert]
        if projection == "down":
            return rows
        half = projection == "up"
        return rows[half::2] if interleaved else np.array_split(rows, 2)[half]

    for stored, projections in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        for suffix, leaf in _EXPERT_PARTS.items():
            stacked = tensors.pop(f"{prefix}{stored}{suffix}", None)
            for expert, projection in itertools.product(range(stacked.shape[0]), projections) if stacked else ():
                assert stacked
                own = functools.partial(take, expert=expert, projection=projection)
                tensors[f"{prefix}{expert}.{projection}_proj.{leaf}"] = view(stacked, own)


def _split_kv_b_proj(
    tensors: _Tensors, name: str, config: LatentAttentionConfig, quantization: Quantization | None
) -> None:
    """Takes each head's matrices for keys and for values. They are small, and are held in the model's own type."""
    module = name.removesuffix(".weight")
    weight = widened(tensors, module, quantization)
    for own in [own for own in tensors if own.startswith(f"{module}.")]:
        del tensors[own]
    head_rows = config.plain_dim + config.value_dim
    require_shape(name, weight, [(config.heads * head_rows, config.latent_size)])

    def take(rows: np.ndarray, part: int) -> np.ndarray:
        return np.split(rows.reshape(config.heads, head_rows, -1), [config.plain_dim], axis=1)[part]

    for part, leaf in enumerate(("key_up", "value_up")):
        tensors[name.replace("kv_b_proj.weight", leaf)] = view(weight, functools.partial(take, part=part))
