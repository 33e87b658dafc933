"""From logits to tokens and logprobs."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from meshserve.serving.execution.settings import GENERATED_ONCE, LARGEST_LOGIT, SETTING_NAMES, SETTINGS, STOPS

Settings = Mapping[str, Array]


class History(NamedTuple):
    """What penalties, biases and `min_tokens` need to know. A slot's rows are set only if its request uses them."""

    marks: Int[Array, "slots vocab"]
    bias: Float[Array, "slots vocab"]


class Scores(NamedTuple):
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
    max_guesses: int = 0,
) -> Int[Array, " rows"]:
    """`masks` has a bit set for each token that a row may take."""
    column = {name: values[:, None] for name, values in settings.items()}
    uses_history = settings["uses_history"].any()
    logits = lax.cond(uses_history, lambda: _adjust(logits, history, column, max_guesses), lambda: logits)
    allowed = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)[:, : logits.shape[1]]
    logits = jnp.where(allowed > 0, logits, -jnp.inf)

    greedy = column["temperature"] == 0
    gaps = logits.max(axis=1, keepdims=True) - logits
    log_weights = -gaps / jnp.where(greedy, 1, column["temperature"])
    weights = jnp.exp(log_weights)

    kept = weights >= column["min_p"]
    kept &= _likeliest(gaps, jnp.ones_like(gaps), column["top_k"].astype(jnp.float32), column["top_k"] > 0)
    weights = jnp.where(kept, weights, 0)
    kept &= _likeliest(gaps, weights, column["top_p"] * weights.sum(axis=1, keepdims=True), column["top_p"] < 1)

    # Unlike a draw from the cumulative distribution, the Gumbel maximum hardly ever changes when logits differ in
    # their last bits, as they do between batch sizes.
    noise = jnp.where(greedy, 0, _gumbel(settings, logits.shape[1]))
    return jnp.argmax(jnp.where(kept, log_weights + noise, -jnp.inf), axis=1).astype(jnp.int32)


def remember(history: History, settings: Settings, token_ids: Int[Array, " rows"], max_guesses: int) -> History:
    """Counts the tokens, but for those that follow a wrong guess."""
    rows, is_guess = _rows_of_guesses(settings["guesses"][:, None], max_guesses)
    stands = ~(is_guess & (settings["guess"][rows] != token_ids[rows - 1])).any(axis=1)
    marks = history.marks.at[settings["slot"], token_ids].add(GENERATED_ONCE * stands, mode="drop")
    return history._replace(marks=marks)


def score(logits: Float[Array, "rows vocab"], token_ids: Int[Array, " rows"], top: int) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, token_ids[:, None], axis=1)
    top_logprobs, top_ids = lax.top_k(logprobs, top)
    return Scores(chosen[:, 0], (logprobs > chosen).sum(axis=1) + 1, top_ids, top_logprobs)


def _rows_of_guesses(guesses: Int[Array, "rows 1"], most: int) -> tuple[Int[Array, "rows most"], Array]:
    """For each row, itself and the rows before it, and which of those were fed a guess that it depends on."""
    return jnp.arange(len(guesses))[:, None] - jnp.arange(most), jnp.arange(most) < guesses


def _adjust(
    logits: Float[Array, "rows vocab"], history: History, column: Settings, max_guesses: int
) -> Float[Array, "rows vocab"]:
    marks, bias = (table.at[column["slot"][:, 0]].get(mode="clip") for table in history)
    rows, is_guess = _rows_of_guesses(column["guesses"], max_guesses)
    marks = marks.at[jnp.arange(len(marks))[:, None], column["guess"][rows, 0]].add(GENERATED_ONCE * is_guess)
    counts, repetition = marks // GENERATED_ONCE, column["repetition_penalty"]
    adjusted = logits + bias
    seen = (marks & ~STOPS) > 0
    adjusted = jnp.where(seen, jnp.where(adjusted > 0, adjusted / repetition, adjusted * repetition), adjusted)
    adjusted -= column["frequency_penalty"] * counts + column["presence_penalty"] * (counts > 0)
    too_early = ((marks & STOPS) > 0) & (column["position"] < column["first_stop_position"])
    adjusted = jnp.where(too_early, -2 * LARGEST_LOGIT, jnp.maximum(adjusted, -LARGEST_LOGIT))
    return jnp.where(column["uses_history"] > 0, adjusted, logits)


def _likeliest(
    gaps: Float[Array, "rows vocab"],
    weights: Float[Array, "rows vocab"],
    target: Float[Array, "rows 1"],
    wanted: Bool[Array, "rows 1"],
) -> Bool[Array, "rows vocab"]:
    """The fewest top tokens whose weights reach the target, with their ties. All tokens, in rows that are not wanted.

    Floats that are not negative order as their bit patterns do, so the threshold is found exactly, a bit at a time,
    with no sort of the vocabulary.
    """
    order = lax.bitcast_convert_type(gaps, jnp.int32)

    def settle_bit(turn: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (30 - turn))
        falls_short = jnp.where(order < higher, weights, 0).sum(axis=1, keepdims=True) < target
        return jnp.where(falls_short, higher, threshold)

    lowest = jnp.zeros(target.shape, jnp.int32)

    def search(unroll: bool) -> Array:
        return lax.fori_loop(0, 31, settle_bit, lowest, unroll=unroll)

    # A loop would end a GPU's CUDA graph, and have the host wait to learn which branch to take.
    search_here = functools.partial(lax.platform_dependent, cpu=lambda: search(False), default=lambda: search(True))
    threshold = lax.cond(wanted.any(), search_here, lambda: lowest)
    return (order <= threshold) | ~wanted


def _gumbel(settings: Settings, vocab_size: int) -> Float[Array, "rows vocab"]:
    """A row's noise depends on its seed and position alone."""

    def one_row(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(one_row)(jnp.stack([settings["seed_high"], settings["seed_low"]], axis=1), settings["position"])
