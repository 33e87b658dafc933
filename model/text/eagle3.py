"""EAGLE-3 heads, as EAGLE's own code, SpecForge and speculators save them."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.layers.batch import Batch
from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.linear import Embedding, Linear
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.model.text import llama
from meshserve.model.text.decoder import DecoderLayer, Hidden, hidden_norm
from meshserve.model.text.draft_head import DraftHead
from meshserve.sharding.dims import split, unsplit

# What its tensors' names begin with, once they stand beside the model's.
PREFIX = "eagle3."


@dataclass(frozen=True)
class Eagle3Config:
    """A `DraftHeadConfig` for an EAGLE-3 head."""

    # A decoder of one layer, with the draft's vocabulary.
    own: DecoderConfig
    tapped_layers: tuple[int, ...]
    # Whether the residual stream starts from the normalized state.
    norm_before_residual: bool
    # Whether the tapped inputs are normalized together, or each by itself.
    norm_before_fc: bool
    fc_norm: bool
    # Whether the next step takes the state from after the last norm.
    norm_output: bool
    # Only its checkpoint can say. Without these, it has the model's.
    has_embedding: bool = False
    has_lm_head: bool = True

    def build(self, decoder: DecoderConfig, placement: Placement) -> "Eagle3Head":
        return Eagle3Head(self, decoder, placement)

    def stored_names(self, name: str) -> list[str]:
        module, _, rest = name.replace("mlp_input_norm", "post_attention_layernorm").partition(".")
        if module == "layer":
            return [f"{PREFIX}{layer}.{rest}" for layer in ("midlayer", "layers.0")]
        return [PREFIX + name]


def is_eagle3(stored: StoredConfig) -> bool:
    names = stored.get("architectures"), stored.get("speculators_model_type")
    return "draft_vocab_size" in stored or "eagle3" in str(names).lower()


def read_config(stored: StoredConfig, model: DecoderConfig) -> Eagle3Config:
    """Reads a head's config, and checks it against the model that it is to draft for."""
    stored = StoredConfig(stored | stored.section("eagle_config"))
    stored.require("speculators_model_type", "eagle3")
    stored.require("use_aux_hidden_state", True)
    stored.require("quantization_config")
    layer = stored.section("transformer_layer_config") or stored
    layer.require("model_type", "llama", "qwen2", "qwen3", "qwen3_moe")
    layer.require("num_hidden_layers", 1)
    layer.require("layer_types", ["full_attention"])
    own = llama.read_config(StoredConfig(layer | {"num_hidden_layers": 1}))
    own = own.with_mixers(input_size=2 * own.hidden_size)
    trained_for = stored.size("target_hidden_size", default=own.hidden_size), own.vocab_size
    if trained_for != (model.hidden_size, model.vocab_size):
        sizes = "a hidden size of {:,} and {:,} tokens".format
        raise ValueError(
            f"it is for {sizes(*trained_for)}, but the model has {sizes(model.hidden_size, model.vocab_size)}"
        )
    depth = model.num_layers
    tapped = stored.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
    if tapped != sorted({number for number in tapped if number in range(depth)}):
        raise ValueError(f"it reads the inputs of layers {tapped}, which must rise and be among the model's {depth}")
    return Eagle3Config(
        replace(own, vocab_size=stored.size("draft_vocab_size", default=own.vocab_size)),
        tuple(tapped),
        norm_before_residual=stored.get("norm_before_residual", "transformer_layer_config" in stored),
        **{key: bool(stored.get(key)) for key in ("norm_before_fc", "fc_norm", "norm_output")},
        has_embedding=own.hidden_size != model.hidden_size,
    )


class Eagle3Head(DraftHead):
    """A projection of several layers' inputs, and a layer whose attention reads the embedding beside the state."""

    def __init__(self, config: Eagle3Config, decoder: DecoderConfig, placement: Placement) -> None:
        own = config.own
        super().__init__(own.layers[0], own.hidden_size, placement)
        self.config = config
        hidden = unsplit(own.hidden_size)
        features = unsplit(len(config.tapped_layers) * decoder.hidden_size)
        self.input_norm = RMSNorm(features, own.norm_eps, placement) if config.norm_before_fc else None
        normed_taps = config.tapped_layers if config.fc_norm else ()
        self.fc_norm = nnx.List(RMSNorm(unsplit(decoder.hidden_size), own.norm_eps, placement) for _ in normed_taps)
        self.fc = Linear(features, hidden, placement)
        self.layer = DecoderLayer(own.layers[0], own, placement)
        self.layer.hidden_norm = hidden_norm(own, placement)
        self.norm = hidden_norm(own, placement)
        vocab, draft_vocab = (split(placement.mesh, "vocab", each.vocab_size) for each in (decoder, own))
        self.embed_tokens = Embedding(hidden, vocab, placement) if config.has_embedding else None
        self.lm_head = Linear(hidden, draft_vocab, placement) if config.has_lm_head else None
        # Weights are floats, which hold these integers exactly.
        is_smaller = own.vocab_size != decoder.vocab_size
        self.d2t = placement.weight(WeightSlice((unsplit(own.vocab_size),)), dtype="float32") if is_smaller else None

    def merge(self, features: Float[Array, "tokens features"]) -> Hidden:
        if len(self.fc_norm):
            parts = jnp.split(features, len(self.fc_norm), axis=1)
            features = jnp.hstack([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)])
        return self.fc(self.input_norm(features) if self.input_norm else features)

    def advance(
        self, embedded: Hidden, state: Hidden, rotation: Rotation, cache: LayerCache, batch: Batch
    ) -> tuple[Hidden, LayerCache]:
        layer = self.layer
        normed = layer.hidden_norm(state)
        attended, cache = layer.mixer(jnp.hstack([layer.input_layernorm(embedded), normed]), rotation, cache, batch)
        x = attended + (normed if self.config.norm_before_residual else state)
        x += layer.mlp(layer.mlp_input_norm(x))
        return self.norm(x) if self.config.norm_output else x, cache

    def before_logits(self, state: Hidden) -> Hidden:
        return state if self.config.norm_output else self.norm(state)
