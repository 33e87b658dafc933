"""A mixture-of-experts block: the router, the experts that it chooses, and any expert that all tokens share."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.model.layers.config import DecoderConfig, ExpertsConfig, GroupedRouting
from meshserve.model.layers.experts import Experts
from meshserve.model.layers.linear import LoRASlotIds, UnquantizedLinear
from meshserve.model.layers.mlp import GatedMLP
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import unsplit


class Router(UnquantizedLinear):
    """The linear layer that scores the experts for each token, and the choice among them."""

    def __init__(self, config: ExpertsConfig, hidden_size: int, placement: Placement) -> None:
        experts = unsplit(config.count)
        super().__init__(unsplit(hidden_size), experts, placement, bias=config.bias)
        self.config = config
        if config.routing:
            self.e_score_correction_bias = placement.weight(WeightSlice((experts,)), dtype=jnp.float32)

    def choose(self, x: Float[Array, "tokens hidden"]) -> tuple[Int[Array, "tokens per_token"], Array]:
        """Returns each token's experts, and their weights in float32."""
        config = self.config
        logits = self(x, jnp.float32)
        if config.routing:
            scores = jax.nn.sigmoid(logits)
            eligible = _in_best_groups(scores + self.e_score_correction_bias[...], config.routing)
            topk_ids = lax.top_k(eligible, config.per_token)[1]
            weights = jnp.take_along_axis(scores, topk_ids, axis=1)
        else:
            weights, topk_ids = lax.top_k(jax.nn.softmax(logits), config.per_token)
        if config.renormalized:
            # Sigmoids can all be zero.
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return topk_ids, weights * config.routing.scale if config.routing else weights


class MixtureOfExperts(Experts):
    """What takes the place of a layer's dense MLP."""

    # Adapters for experts are not supported.
    adaptable = ()

    def __init__(self, config: ExpertsConfig, decoder: DecoderConfig, placement: Placement) -> None:
        super().__init__(config, decoder, placement)
        hidden_size = decoder.hidden_size
        shared = hidden_size, config.shared_size, decoder.activation, placement
        self.gate = Router(config, hidden_size, placement)
        self.shared_experts = GatedMLP(*shared) if config.shared_size else None
        self.shared_expert_gate = (
            UnquantizedLinear(unsplit(hidden_size), unsplit(1), placement) if config.shared_gate else None
        )

    def __call__(self, x: Float[Array, "tokens hidden"], adapters: LoRASlotIds) -> Float[Array, "tokens hidden"]:
        routed = self.mix(x, *self.gate.choose(x))
        if not self.shared_experts:
            return routed
        shared = self.shared_experts(x)
        if self.shared_expert_gate:
            shared *= jax.nn.sigmoid(self.shared_expert_gate(x, jnp.float32)).astype(x.dtype)
        return routed + shared


def _in_best_groups(scores: Float[Array, "tokens experts"], routing: GroupedRouting) -> Array:
    """Masks the experts outside each token's best groups. A group's score is the sum of its best two."""
    if routing.groups_per_token == routing.groups:
        return scores
    grouped = scores.reshape(len(scores), routing.groups, -1)
    best = lax.top_k(lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=2), routing.groups_per_token)[1]
    is_chosen = (best[:, :, None] == jnp.arange(routing.groups)).any(axis=1)
    return jnp.where(is_chosen[:, :, None], grouped, -jnp.inf).reshape(scores.shape)
