"""The pre-norm decoder that text families share."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from meshserve.model.layers.batch import Batch, PagedBatch
from meshserve.model.layers.cache_layout import CacheLayout, CachePlace
from meshserve.model.layers.cache_spec import CacheSpec, LayerCache
from meshserve.model.layers.config import DecoderConfig, LayerConfig
from meshserve.model.layers.linear import Embedding, Linear, LoRASlotIds
from meshserve.model.layers.mixture import MixtureOfExperts
from meshserve.model.layers.mlp import GatedMLP
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.pooler import Pooler
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement
from meshserve.model.vision.encoder import ImageEncoder
from meshserve.sharding.dims import split

Hidden = Float[Array, "tokens hidden"]


class ImageFeatures(NamedTuple):
    """What stands at the image tokens of a step."""

    is_image: Bool[Array, "tokens 1"]
    # Each token's embedding, and after it what the first few layers add to their outputs (DeepStack).
    features: Float[Array, "tokens width"]


class LayerInputs(NamedTuple):
    """What a step gives a run of layers."""

    x: Hidden
    # One for each of the config's ropes.
    rotations: list[Rotation]
    # One for each KV cache group.
    batches: list[PagedBatch]
    # For each layer of the run, its own further input or None.
    extras: list[Array | None]


class Route(NamedTuple):
    """Which of a step's inputs and pools a layer is given."""

    place: CachePlace
    rope: int | None
    # Whether the speculation head reads its input.
    is_tapped: bool = False


class DecoderLayer(nnx.Module):
    """One transformer block: attention or a recurrence, then a dense MLP or a mixture of experts."""

    def __init__(self, own: LayerConfig, config: DecoderConfig, placement: Placement) -> None:
        self.input_layernorm = hidden_norm(config, placement)
        # As checkpoints and adapters name it.
        self.mixer_name = "self_attn" if own.mixer.rope else "linear_attn"
        setattr(self, self.mixer_name, own.mixer.build(config, placement))
        self.attention_output_norm = hidden_norm(config, placement) if config.sandwich_norms else None
        self.mlp_input_norm = hidden_norm(config, placement)
        sizes = config.hidden_size, own.mlp_size, config.activation
        self.mlp = (
            MixtureOfExperts(own.experts, config, placement)
            if own.experts
            else GatedMLP(*sizes, placement, bias=config.mlp_bias, stored_fused=config.stored_fused)
        )
        self.mlp_output_norm = hidden_norm(config, placement) if config.sandwich_norms else None

    @property
    def mixer(self) -> Any:
        return getattr(self, self.mixer_name)

    # Jitted so that layers of one kind are traced once. XLA inlines the calls.
    @jax.jit
    def __call__(
        self, x: Hidden, rotation: Rotation | None, cache: LayerCache, batch: Batch, extra: Array | None = None
    ) -> tuple[Hidden, LayerCache]:
        with jax.named_scope("attention"):
            attended, cache = self.mixer(self.input_layernorm(x), rotation, cache, batch)
            x += self.attention_output_norm(attended) if self.attention_output_norm else attended
        with jax.named_scope("mlp"):
            mixed = self._feed_forward(x, batch.adapters)
            x += self.mlp_output_norm(mixed) if self.mlp_output_norm else mixed
            return self._finish(x, extra), cache

    def _feed_forward(self, x: Hidden, adapters: LoRASlotIds) -> Hidden:
        return self.mlp(self.mlp_input_norm(x), adapters)

    def _finish(self, x: Hidden, extra: Array | None) -> Hidden:
        return x if extra is None else x + extra


class Decoder(nnx.Module):
    """A decoder-only language model, or the pipeline stage that has the layers in `span`.

    The modules that belong to other stages are None.
    """

    layer_class: ClassVar[Any] = DecoderLayer

    def __init__(
        self, config: DecoderConfig, placement: Placement, vision: ImageEncoder | None = None, span: range | None = None
    ) -> None:
        every_layer = range(config.num_layers)
        self.config = config
        self.placement = placement
        self.vision = vision
        self.span = span or every_layer
        self.is_first = every_layer[0] in self.span
        self.is_last = every_layer[-1] in self.span
        if vision and (fed := vision.width // config.hidden_size - 1) > len(self.span):
            raise ValueError(f"images are added to the first {fed} layers, which must be on the first pipeline stage")
        self.cache_layout = CacheLayout.of(self._cache_specs(), self.span)
        hidden = split(placement.mesh, "hidden", config.hidden_size)
        vocab = split(placement.mesh, "vocab", config.vocab_size)
        has_head = self.is_last and not config.pooler
        has_table = self.is_first or (has_head and config.tied_head)
        self.embed_tokens = Embedding(hidden, vocab, placement) if has_table else None
        self.layers = nnx.List(
            self.layer_class(config.layers[n], config, placement) if n in self.span else None for n in every_layer
        )
        self.norm = hidden_norm(config, placement) if self.is_last and not config.is_encoder else None
        self.lm_head = Linear(hidden, vocab, placement) if has_head and not config.tied_head else None
        self.pooler = Pooler(config.pooler, placement) if self.is_last and config.pooler else None
        self.draft_head = config.draft_head.build(config, placement) if config.draft_head else None

    @property
    def own_layers(self) -> list[DecoderLayer]:
        return [layer for layer in self.layers if layer]

    @property
    def embedders(self) -> list[nnx.Module]:
        """The modules that `embed` uses."""
        return [self.embed_tokens] if self.embed_tokens else []

    @property
    def routes(self) -> list[Route]:
        """One for each of this stage's layers."""
        ropes = self.config.ropes
        routes = []
        for number, place in zip(self.span, self.cache_layout.places, strict=True):
            rope = self.config.layers[number].mixer.rope
            routes.append(Route(place, ropes.index(rope) if rope else None, number in self.tapped_layers))
        return routes

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.config.draft_head.tapped_layers if self.config.draft_head else ()

    @property
    def mixers(self) -> list[Any]:
        """Those of this stage's layers, and of the speculation head."""
        return [layer.mixer for layer in self.own_layers] + ([self.draft_head.layer.mixer] if self.draft_head else [])

    @jax.named_scope("embedding")
    def embed(
        self, token_ids: Int[Array, " tokens"], images: ImageFeatures | None = None
    ) -> tuple[Hidden, list[Array | None]]:
        """Returns the first layer's input, and the `extras` of this stage's layers."""
        assert self.embed_tokens
        x = self.embed_tokens.lookup(token_ids).astype(self.placement.dtype) * self.config.embedding_scale
        extras: list[Array | None] = [None] * len(self.span)
        if images:
            features, *added = jnp.split(images.features, images.features.shape[1] // x.shape[1], axis=1)
            x = jnp.where(images.is_image, features, x)
            extras[: len(added)] = [jnp.where(images.is_image, each, 0) for each in added]
        return x, extras

    @property
    def head(self) -> "Head | None":
        linear = self.lm_head or self.embed_tokens
        return Head(linear, self.config.logit_cap) if linear and self.is_last and not self.pooler else None

    def cache_shapes(self, num_pages: int, page_size: int, state_slots: int = 0) -> list[LayerCache]:
        """The layers' pools, and last the speculation head's."""
        pools = self.cache_layout.shapes(num_pages, page_size, state_slots, self.placement)
        if self.draft_head:
            pools += self.draft_head.cache_layout.shapes(num_pages, page_size, 0, self.placement)
        return pools

    def _cache_specs(self) -> list[CacheSpec]:
        return [layer.mixer.cache_spec(self.placement) for layer in self.config.layers]


def run_layers(
    layers: Sequence[DecoderLayer],
    routes: Sequence[Route],
    pools: Sequence[LayerCache],
    inputs: LayerInputs,
    first_number: int = 0,
) -> tuple[Hidden, list[LayerCache], list[Hidden]]:
    """Runs some consecutive layers. Returns their output, the updated pools, and the tapped layers' inputs."""
    x = inputs.x
    pools = list(pools)
    tapped = []
    for number, (layer, route, extra) in enumerate(zip(layers, routes, inputs.extras, strict=True)):
        place, rope, is_tapped = route
        tapped += [x] * is_tapped
        with jax.named_scope(f"layer_{first_number + number}"):
            rotation = None if rope is None else inputs.rotations[rope]
            batch = inputs.batches[place.group].for_part(place.part, place.parts)
            x, pools[place.pool] = layer(x, rotation, pools[place.pool], batch, extra)
    return x, pools, tapped


class Head(nnx.Module):
    """The output head, which turns hidden states into logits over the padded vocabulary."""

    def __init__(self, linear: Linear, cap: float | None) -> None:
        self.linear = linear
        self.cap = cap

    @jax.named_scope("head")
    def __call__(self, x: Float[Array, "rows hidden"], adapters: LoRASlotIds = None) -> Float[Array, "rows padded"]:
        logits = self.linear(x, jnp.float32, adapters=adapters)
        return self.cap * jnp.tanh(logits / self.cap) if self.cap else logits


def hidden_norm(config: DecoderConfig, placement: Placement) -> RMSNorm:
    return RMSNorm(split(placement.mesh, "hidden", config.hidden_size), config.norm_eps, placement, config.norm_offset)
