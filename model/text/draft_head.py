"""What speculation heads have in common. Each is one layer with a KV cache of its own.

At position t it takes the model's state there and the token at t + 1, and predicts the token at t + 2. Its own output
then stands in for the model's state at t + 1, and so on.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from meshserve.model.layers.batch import Batch
from meshserve.model.layers.cache_layout import CacheLayout
from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.layers.config import LayerConfig
from meshserve.model.layers.linear import Embedding, Linear
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement, Weight
from meshserve.model.text.decoder import Decoder, Hidden


class DraftHead(nnx.Module):
    """A speculation head's own weights. It may leave its token table and its output head to the model."""

    layer: Any
    embed_tokens: Embedding | None
    lm_head: Linear | None
    # For a smaller vocabulary than the model's, what to add to each of its ids.
    d2t: Weight | None

    def __init__(self, layer: LayerConfig, hidden_size: int, placement: Placement) -> None:
        assert layer.mixer.rope
        self.rope = layer.mixer.rope
        self.hidden_size = hidden_size
        self.cache_layout = CacheLayout.of([layer.mixer.cache_spec(placement)], range(1))

    def merge(self, features: Float[Array, "tokens features"]) -> Hidden:
        """Turns what it reads of the model into a state of its own."""
        return features

    def advance(
        self, embedded: Hidden, state: Hidden, rotation: Rotation, cache: LayerCache, batch: Batch
    ) -> tuple[Hidden, LayerCache]:
        """Returns the next states, and the updated cache."""
        raise NotImplementedError

    def before_logits(self, state: Hidden) -> Hidden:
        return state


class DraftNetwork(nnx.Module):
    """A speculation head, with whatever it borrows of the model. It shares their arrays."""

    def __init__(self, model: Decoder) -> None:
        assert model.draft_head
        assert model.head
        self.head: DraftHead = model.draft_head
        self.embed_tokens = self.head.embed_tokens or model.embed_tokens
        self.lm_head = self.head.lm_head or model.head.linear
        self.vocab_size = model.config.vocab_size

    @jax.named_scope("draft_head")
    def __call__(
        self, next_token_ids: Int[Array, " tokens"], state: Hidden, cache: LayerCache, batch: Batch, is_real: Array
    ) -> tuple[Hidden, LayerCache]:
        """Tokens that only pad the step are given zeros, which the native matmuls skip."""
        assert self.embed_tokens
        embedded = self.embed_tokens.lookup(next_token_ids).astype(state.dtype)
        embedded, state = (jnp.where(is_real[:, None], each, 0) for each in (embedded, state))
        return self.head.advance(embedded, state, self.head.rope.at(batch.positions), cache, batch)

    def logits(self, state: Hidden) -> Float[Array, "rows draft_vocab"]:
        return self.lm_head(self.head.before_logits(state), jnp.float32)[:, : len(self.token_ids)]

    @property
    def token_ids(self) -> Int[Array, " draft_vocab"]:
        """The model's id for each of the logits."""
        if self.head.d2t is None:
            return jnp.arange(self.vocab_size)
        offsets = self.head.d2t[...].astype(jnp.int32)
        return (jnp.arange(len(offsets)) + offsets).clip(0, self.vocab_size - 1)
