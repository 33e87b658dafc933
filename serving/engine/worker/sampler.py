"""The sampler: from logits to tokens and logprobs, as traced functions."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from meshserve.serving.engine.worker.settings import GENERATED_ONCE, LARGEST_LOGIT, SETTING_NAMES, SETTINGS, STOPS
from meshserve.serving.engine.worker.truncation import Distribution, best_within_top_p, keep_top_k

Settings = Mapping[str, Array]


class History(NamedTuple):
    """Each slot's token counts and logit bias, for penalties and `min_tokens`. Only requests that use them set them."""

    marks: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]


class Logprobs(NamedTuple):
    """For each row, its token's logprob and rank, and the likeliest tokens."""

    logprobs: Float[Array, " rows"]
    ranks: Int[Array, " rows"]
    top_ids: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


def unpack_settings(packed: Int[Array, "rows fields"]) -> Settings:
    return {name: lax.bitcast_convert_type(packed[:, i], SETTINGS[name]) for i, name in enumerate(SETTING_NAMES)}


@jax.named_scope("sampler")
def sample(
    logits: Float[Array, "rows vocab"],
    history: History,
    settings: Settings,
    masks: UInt32[Array, "rows words"],
    max_draft_tokens: int = 0,
    *,
    on_gpu: bool = False,
) -> Int[Array, " rows"]:
    """Draws a token for each row, among those whose bits are set in `masks`. Work that no row asks for is skipped."""
    column = {name: values[:, None] for name, values in settings.items()}
    logits, peak = lax.cond(
        settings["uses_history"].any(),
        jax.named_scope("penalties")(lambda: _masked(_adjust(logits, history, column, max_draft_tokens), masks)),
        jax.named_scope("no_penalties")(lambda: _masked(logits, masks)),
    )
    greedy = column["temperature"] == 0
    whole = Distribution.of(logits, peak, jnp.where(greedy, 1, column["temperature"]), column["min_p"])
    distribution = keep_top_k(whole, column["top_k"], on_gpu=on_gpu)

    @jax.named_scope("noise")
    def with_noise() -> Array:
        # Unlike a draw from the cumulative distribution, the Gumbel maximum hardly ever changes when logits differ in
        # their last bits, as they do between batch sizes.
        return distribution.log_weights() + jnp.where(greedy, 0, gumbel_noise(settings, logits.shape[1]))

    scores = lax.cond(greedy.all(), jax.named_scope("no_noise")(distribution.log_weights), with_noise)
    return best_within_top_p(distribution, scores, column["top_p"], on_gpu=on_gpu)


def update_history(
    history: History, settings: Settings, token_ids: Int[Array, " rows"], max_draft_tokens: int
) -> History:
    """Counts the sampled tokens, but for those that follow a rejected draft token."""
    rows, is_draft = _draft_rows(settings["draft_count"][:, None], max_draft_tokens)
    stands = ~(is_draft & (settings["draft_token"][rows] != token_ids[rows - 1])).any(axis=1)
    marks = history.marks.at[settings["slot"], token_ids].add(GENERATED_ONCE * stands, mode="drop")
    return history._replace(marks=marks)


def compute_logprobs(logits: Float[Array, "rows vocab"], token_ids: Int[Array, " rows"], top: int) -> Logprobs:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top_logprobs, top_ids = lax.top_k(logprobs, top)
    return Logprobs(chosen[:, 0], (logprobs > chosen).sum(axis=1) + 1, top_ids, top_logprobs)


def _draft_rows(draft_count: Int[Array, "rows 1"], most: int) -> tuple[Int[Array, "rows most"], Array]:
    """For each row, itself and the rows before it, and which of those took a draft token that it depends on."""
    return jnp.arange(len(draft_count))[:, None] - jnp.arange(most), jnp.arange(most) < draft_count


def _adjust(
    logits: Float[Array, "rows vocab"], history: History, column: Settings, max_draft_tokens: int
) -> Float[Array, "rows vocab"]:
    marks, bias = (table.at[column["slot"][:, 0]].get(mode="clip") for table in history)
    rows, is_draft = _draft_rows(column["draft_count"], max_draft_tokens)
    marks = marks.at[jnp.arange(len(marks))[:, None], column["draft_token"][rows, 0]].add(GENERATED_ONCE * is_draft)
    counts = marks // GENERATED_ONCE
    repetition = column["repetition_penalty"]
    adjusted = logits + bias
    seen = (marks & ~STOPS) > 0
    adjusted = jnp.where(seen, jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition), adjusted)
    adjusted -= column["frequency_penalty"] * counts + column["presence_penalty"] * (counts > 0)
    too_early = ((marks & STOPS) > 0) & (column["position"] < column["first_stop_position"])
    adjusted = jnp.where(too_early, -2 * LARGEST_LOGIT, jnp.maximum(adjusted, -LARGEST_LOGIT))
    return jnp.where(column["uses_history"] > 0, adjusted, logits)


def _masked(logits: Float[Array, "rows vocab"], masks: UInt32[Array, "rows words"]) -> tuple[Array, Array]:
    """Returns the masked logits and each row's largest. A branch must write its result anyway, so this is free."""
    allowed = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)[:, : logits.shape[1]]
    logits = jnp.where(allowed > 0, logits, -jnp.inf)
    return logits, logits.max(axis=1, keepdims=True)


def gumbel_noise(settings: Settings, vocab_size: int) -> Float[Array, "rows vocab"]:
    """Gumbel noise. A row's depends on its seed and position alone."""

    def one_row(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(one_row)(jnp.stack([settings["seed_high"], settings["seed_low"]], axis=1), settings["position"])
