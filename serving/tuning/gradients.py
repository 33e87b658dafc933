"""An adapter's loss and gradients, through the engine's own layers, a layer at a time.

The forward pass keeps only each layer's input, and the backward pass computes the layer again. So memory is one
layer's, and layers of one kind share two small programs.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.four_bit.reference import DifferentiableFourBitMatmul
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul
from meshserve.kernels_pallas.grouped.reference import DifferentiableGroupedMatmul
from meshserve.model.adapters.adapter import LoRAWeights
from meshserve.model.layers.batch import PackedBatch
from meshserve.model.layers.cache_spec import RecurrentState, SharedKV
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.lora import StackedLoRA
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.lora import adaptable, slice_names, with_loras
from meshserve.model.quantization.eight_bit import EightBitLinear
from meshserve.model.quantization.four_bit import FourBitLinear
from meshserve.model.text.decoder import Decoder, DecoderLayer, Head
from meshserve.serving.tuning.batches import MicroBatch
from meshserve.sharding.mesh import sharding

# By the names of the layers that they adapt.
LoRAParams = dict[str, LoRAWeights]
Hidden = Float[Array, "tokens hidden"]
# Tokens whose logits are held at once.
_HEAD_ROWS = 128


class _Context(NamedTuple):
    """What a layer is given besides its input."""

    rotation: Rotation
    batch: PackedBatch
    extra: Array | None


class Gradients:
    """Computes the loss of a batch, and its gradients with respect to an adapter's weights."""

    def __init__(self, model: Decoder, scale: float, *, always_long: bool = False) -> None:
        """With `always_long`, longrope takes its long frequencies for every sequence."""
        specs = [layer.mixer.cache_spec(model.placement) for layer in model.config.layers]
        if any(isinstance(spec, RecurrentState | SharedKV) for spec in specs):
            raise ValueError("tuning does not support a model with recurrent layers or a shared KV cache")
        self._model = _differentiable(model)
        mesh = model.placement.mesh
        self._embed = _jit(mesh, _embed, always_long)
        self._forward = _jit(mesh, _forward, model.placement, scale)
        self._backward = _jit(mesh, _backward, model.placement, scale, donate_argnums=0)
        self._head = _jit(mesh, _head, model.config.vocab_size, donate_argnums=0)
        self._zeros = _jit(mesh, _zeros_like)

    def __call__(self, params: LoRAParams, batches: list[MicroBatch]) -> tuple[Array, LoRAParams]:
        """Returns both as sums over the tokens. Means would be too small for float16 in the backward pass."""
        layers = self._model.own_layers
        by_layer = [_with_prefix(params, f"layers.{number}.") for number in range(len(layers))]
        grads = list(map(self._zeros, by_layer))
        loss = self._zeros(np.float32(0))
        for batch in batches:
            x, contexts = self._embed(self._model, batch.token_ids, batch.positions)
            inputs = []
            for layer, context, layer_params in zip(layers, contexts, by_layer, strict=True):
                inputs.append(x)
                x = self._forward(layer, context, layer_params, x)
            loss, x_grad = self._through_head(loss, x, batch)
            for number in reversed(range(len(layers))):
                grads[number], x_grad = self._backward(
                    grads[number], x_grad, layers[number], contexts[number], by_layer[number], inputs.pop()
                )
            # Or the host would run ahead, and every micro-batch's activations would be held at once.
            x_grad.block_until_ready()
        return loss, {f"layers.{n}.{name}": grad for n, by_name in enumerate(grads) for name, grad in by_name.items()}

    def _through_head(self, loss: Array, x: Hidden, batch: MicroBatch) -> tuple[Array, Hidden]:
        totals = (loss, self._zeros(x))
        head = self._model.head
        size = min(_HEAD_ROWS, len(x))
        for first in range(0, len(batch.targets), size):
            rows = np.stack([batch.predicting, batch.targets, np.ones_like(batch.targets)])[:, first : first + size]
            totals = self._head(totals, self._model.norm, head, x, np.pad(rows, ((0, 0), (0, size - rows.shape[1]))))
        return totals


# Room for the programs of the last few runs, so that tuning again traces nothing.
@functools.lru_cache(16)
def _jit(mesh: Mesh, function: Callable[..., Any], *bound: Hashable, **options: Any) -> Callable[..., Any]:
    """Jits the function with its first arguments bound, and its results replicated over the mesh."""
    return jax.jit(functools.partial(function, *bound), out_shardings=sharding(mesh), **options)


def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _differentiable(model: Decoder) -> Decoder:
    """Returns a copy that shares the arrays, with XLA's matmuls for the GPU kernels, which have no derivatives."""
    model = jax.tree.map(lambda leaf: leaf, model)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, EightBitLinear):
            module.matmul = XlaFp8Matmul()
        elif isinstance(module, FourBitLinear):
            module.matmul = DifferentiableFourBitMatmul(module.matmul)
        elif isinstance(module, Experts) and not module.down_proj.packed_matmul:
            module.matmul = DifferentiableGroupedMatmul()
        elif isinstance(module, Linear):
            module.skinny_matmul = None
    return model


def _with_prefix(params: LoRAParams, prefix: str) -> LoRAParams:
    return {name.removeprefix(prefix): weights for name, weights in params.items() if name.startswith(prefix)}


def _embed(always_long: bool, model: Decoder, token_ids: Array, positions: Array) -> tuple[Hidden, list[_Context]]:
    x, extras = model.embed(token_ids)
    indices = jnp.arange(len(positions))
    # For each token, its sequence's last.
    last = lax.cummin(jnp.where(jnp.roll(positions, -1) == positions + 1, len(positions), indices), reverse=True)
    rotations = [
        rope.at(positions, is_long=always_long | (positions[last] >= (rope.short or rope).max_positions))
        for rope in model.config.ropes
    ]
    batch = PackedBatch(positions, jnp.zeros_like(positions))
    return x, [
        _Context(rotations[rope or 0], batch, extra) for (_, rope, _), extra in zip(model.routes, extras, strict=True)
    ]


def _forward(
    placement: Placement,
    scale: float,
    layer: DecoderLayer,
    context: _Context,
    layer_params: LoRAParams,
    x: Hidden,
) -> Hidden:
    scaled = {name: LoRAWeights(lora_a, scale * lora_b) for name, (lora_a, lora_b) in layer_params.items()}
    return with_loras(layer, _loras(layer, scaled, placement))(x, context.rotation, None, context.batch, context.extra)[
        0
    ]


def _loras(
    layer: DecoderLayer, layer_params: Mapping[str, LoRAWeights], placement: Placement
) -> dict[str, StackedLoRA]:
    loras = {}
    for path, linear in adaptable(layer):
        projections = [layer_params.get(name) for name in slice_names(path, linear)]
        if ranks := [len(weights.lora_a) for weights in projections if weights]:
            declared = StackedLoRA(linear, 1, max(ranks), placement)
            loras[path] = jax.tree.unflatten(jax.tree.structure(declared), declared.slot_arrays(projections))
    return loras


def _backward(
    placement: Placement,
    scale: float,
    grads: LoRAParams,
    x_grad: Hidden,
    layer: DecoderLayer,
    context: _Context,
    layer_params: LoRAParams,
    x: Hidden,
) -> tuple[LoRAParams, Hidden]:
    _, pull_back = jax.vjp(functools.partial(_forward, placement, scale, layer, context), layer_params, x)
    gradients, x_grad = pull_back(x_grad)
    return jax.tree.map(jnp.add, grads, gradients), x_grad


def _head(
    vocab_size: int, totals: tuple[Array, Hidden], norm: RMSNorm, head: Head, x: Hidden, rows: Int[Array, "3 rows"]
) -> tuple[Array, Hidden]:
    predicting, targets, is_real = rows

    def loss_of(x: Hidden) -> Array:
        logits = head(norm(x[predicting]))
        token_ids = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        logits = jnp.where(token_ids < vocab_size, logits, -jnp.inf)
        # Sums, where indexing would gather the vocabulary's shards.
        chosen = jnp.where(token_ids == targets[:, None], logits, 0).sum(axis=1)
        return jnp.where(is_real, jax.nn.logsumexp(logits, axis=1) - chosen, 0).sum()

    return jax.tree.map(jnp.add, totals, jax.value_and_grad(loss_of)(x))
