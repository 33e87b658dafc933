"""The bytes that a model needs on each device."""

import math
from typing import Any, NamedTuple

import jax
from flax import nnx

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.segments import GPU_TILE
from meshserve.kernels_pallas.runs import ITERATION_BYTES
from meshserve.model.layers.delta_net import GatedDeltaNet
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.latent_attention import LatentAttention
from meshserve.model.layers.mlp import GatedMLP, PlainMLP
from meshserve.model.loader.lora import declare_loras
from meshserve.model.quantization.method import QuantizedLinear
from meshserve.model.text.decoder import Decoder
from meshserve.serving.engine.memory.devices import GIB, Device
from meshserve.serving.engine.scheduler.capacity import COPIES_IN_FLIGHT, Capacity
from meshserve.sharding.dims import split, split_heads
from meshserve.sharding.mesh import sharding

# cuBLAS's workspaces, the kernels' scratch or one iteration of an XLA fallback, and the allocator's fragmentation.
_SLACK_BYTES = GIB // 2


class Needs(NamedTuple):
    """A model's bytes on one device: its weights, its working memory, a reserve, one KV page and one state."""

    weights: int
    working: int
    reserved: int
    page: int
    state: int

    @classmethod
    def of(cls, model: Decoder, capacity: Capacity, device: Device) -> "Needs":
        page = bytes_per_device(model.cache_shapes(1, capacity.page_size))
        weights = bytes_per_device([model, declare_loras(model, capacity.adapter_slots, capacity.adapter_rank)])
        state = bytes_per_device(model.cache_shapes(0, capacity.page_size, 1))
        # A pipeline stage may have only recurrent layers.
        return cls(weights, _working_bytes(model, capacity), _reserved_bytes(model, device), max(page, 1), state)

    def beside(self, other: "Needs") -> "Needs":
        """The needs of two models that share the devices and have as many pages each."""
        reserved = max(self.reserved, other.reserved)
        page = self.page + other.page
        return Needs(self.weights + other.weights, self.working + other.working, reserved, page, self.state)

    def pages_within(self, usable_bytes: int) -> float:
        """How many pages fit beside the rest. Negative if even the rest does not fit."""
        return (usable_bytes - self.weights - self.working - self.reserved) / self.page


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def whole_page_bytes(model: Decoder, page_size: int) -> int:
    """The size of one KV page, over all devices."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model.cache_shapes(1, page_size)))


def weights_read(model: Decoder, streams: float) -> float:
    """Bytes of weights that one device reads in a decode step.

    That leaves out the embedding tables, the image encoder and the experts that no token chose.
    """
    mixtures = [module for _, module in nnx.iter_modules(model.layers) if isinstance(module, Experts)]
    unread = sum(each.config.idle_fraction(streams) * bytes_per_device(each.projections) for each in mixtures)
    return bytes_per_device([model.layers, model.norm, model.head]) - unread


def _working_bytes(model: Decoder, capacity: Capacity) -> int:
    """The steps' own state, and the temporaries of the program that has the most."""
    config = model.config
    rows = capacity.max_rows
    tokens = capacity.max_step_tokens
    all_logits = rows * config.vocab_size * 4 * bool(model.head)
    page_tables = len(capacity.windows) * rows * cdiv(capacity.max_model_len, capacity.page_size) * 4
    hidden = tokens * config.hidden_size * model.placement.dtype.itemsize
    if model.draft_head:
        # The tapped inputs, in their buffer and on their way there, and the head's states.
        hidden *= 2 + 2 * len(model.tapped_layers)
    state = 2 * all_logits + page_tables + hidden + bytes_per_device(feature_table(model, capacity))
    state += 2 * COPIES_IN_FLIGHT * capacity.copied_pages * whole_page_bytes(model, capacity.page_size)

    # The multiples here and below are fitted to XLA's memory analysis, which a test holds them to.
    sampling = all_logits // model.placement.mesh.size + 13 * all_logits // 4
    if model.pooler:
        pooled = rows * len(model.pooler.config.modes) * config.hidden_size * 4
        state += pooled
        sampling = 2 * pooled + 2 * tokens * config.hidden_size * 4
    return state + max(_prefill_bytes(model, tokens), _encoder_bytes(model, capacity), sampling)


def encoder_batch(model: Decoder, capacity: Capacity) -> int:
    """The most tiles that are encoded at once: a whole image's, or about as much work as two steps."""
    if model.vision is None:
        return 0
    if capacity.whole_image_tiles:
        return capacity.whole_image_tiles
    return min(max(2 * capacity.max_step_tokens // model.vision.config.tower.tokens, 1), capacity.max_step_tiles)


def feature_table(model: Decoder, capacity: Capacity) -> Any:
    """The shape of the table of image features. None for a text model."""
    if model.vision is None:
        return None
    rows = capacity.tile_slots * capacity.tile_features + len(model.vision.config.separator_axes)
    return jax.ShapeDtypeStruct(
        (rows, model.vision.width), model.placement.dtype, sharding=sharding(model.placement.mesh)
    )


def _prefill_bytes(model: Decoder, tokens: int) -> int:
    hidden = model.config.hidden_size
    widths = []
    for _, module in nnx.iter_modules(model.layers):
        if isinstance(module, Experts | GatedMLP):
            copies = module.config.per_token if isinstance(module, Experts) else 1
            widths += [3 * copies * module.down_proj.inputs.width + 4 * hidden, 2 * copies * hidden]
        elif isinstance(module, PlainMLP):
            widths.append(2 * module.fc2.inputs.width + 6 * hidden)
        elif isinstance(module, LatentAttention):
            widths.append(4 * module.heads.width * module.head_dim + 4 * hidden)
        elif isinstance(module, GatedDeltaNet):
            # The convolution's windows, and the rule's float32 inputs and outputs.
            widths.append(10 * sum(dim.width for dim in module.in_proj_qkv.outputs) + 4 * hidden)
    return tokens * max(widths) * model.placement.dtype.itemsize


def _encoder_bytes(model: Decoder, capacity: Capacity) -> int:
    if model.vision is None:
        return 0
    tower = model.vision.config.tower
    mesh = model.placement.mesh
    itemsize = model.placement.dtype.itemsize
    tiles = encoder_batch(model, capacity)
    pairs = min(tiles * tower.tokens, GPU_TILE) ** 2 if capacity.whole_image_tiles else tiles * tower.tokens**2
    scores = split_heads(mesh, tower.heads, tower.heads)[0].width * pairs * (4 + itemsize)
    activations = tower.tokens * (split(mesh, "mlp", tower.mlp_size).width + 5 * tower.hidden_size) * itemsize
    features = 3 * capacity.tile_features * model.vision.width * itemsize
    return max(scores + tiles * activations, tiles * features)


def _reserved_bytes(model: Decoder, device: Device) -> int:
    """The memory that no compiled program accounts for."""
    # The tables that are only looked up in are left out.
    weights = jax.tree.leaves([model.layers, model.vision, model.head])
    # Where no kernel takes a quantized weight, XLA widens it for the length of its matmul.
    modules = (module for _, module in nnx.iter_modules(nnx.List([model.layers, model.vision, model.head])))
    widened = max((_widened_bytes(layer, model) for layer in modules if isinstance(layer, QuantizedLinear)), default=0)
    if device.is_cpu:
        return widened
    # A program that is compiled beside the cache is autotuned there, on copies of one kernel's operands. The two
    # results that XLA compares take the place of the temporaries, which are free between steps.
    return max(widened, *map(bytes_per_device, weights)) + _SLACK_BYTES


def _widened_bytes(layer: QuantizedLinear, model: Decoder) -> int:
    matrix = bytes_per_device(layer.weight) * layer.scheme.codes_per_byte * model.placement.dtype.itemsize
    # Experts are widened a few at a time.
    return min(matrix, max(matrix // layer.groups, ITERATION_BYTES))
