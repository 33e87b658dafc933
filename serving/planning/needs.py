"""The bytes that a model needs on each device."""

import math
from typing import Any

import jax

from meshserve.kernels_pallas.fp8.product import FP8
from meshserve.model.text.decoder import Decoder
from meshserve.serving.planning.devices import GIB, Device
from meshserve.serving.scheduling.scheduler import Capacity

# cuBLAS's workspaces, the kernels' scratch, and the allocator's fragmentation.
_SLACK_BYTES = GIB // 2


def bytes_per_device(tree: Any) -> int:
    return sum(_elements(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def working_bytes(model: Decoder, capacity: Capacity) -> int:
    """The steps' own state, and the temporaries of the hungriest program."""
    config, layer, itemsize = model.config, model.layers[0], model.place.dtype.itemsize
    rows, tokens = capacity.max_sequences, capacity.max_step_tokens
    all_logits, page_table = rows * config.vocab_size * 4, rows * -(-capacity.max_model_len // capacity.page_size) * 4
    state = 2 * all_logits + page_table + tokens * config.hidden_size * itemsize

    # The multiples are fitted to XLA's memory analysis, which a test holds them to.
    gate_and_up = sum(dim.width for dim in layer.mlp.gate_up_proj.outputs)
    prefill = tokens * (3 * gate_and_up // 2 + 5 * config.hidden_size) * itemsize
    sampling = all_logits // model.place.mesh.size + 13 * all_logits // 4
    return state + max(prefill, sampling)


def reserved_bytes(model: Decoder, device: Device) -> int:
    """What no compiled program accounts for."""
    weights = jax.tree.leaves(model)
    # Where no kernel takes an FP8 weight, XLA widens it for the length of its product.
    widened = max((_elements(leaf) for leaf in weights if leaf.dtype == FP8), default=0) * model.place.dtype.itemsize
    if device.is_cpu:
        return widened
    # XLA times candidate kernels on scratch copies of their operands.
    return max(widened, *map(bytes_per_device, weights)) + _SLACK_BYTES


def _elements(leaf: Any) -> int:
    return math.prod(leaf.sharding.shard_shape(leaf.shape))
