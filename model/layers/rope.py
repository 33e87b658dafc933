"""Rotary position embeddings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped


class Rotation(NamedTuple):
    """The cosines and sines for one step's positions. Calling it rotates queries or keys."""

    cos: Float[Array, "tokens 1 half"]
    sin: Float[Array, "tokens 1 half"]

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        half = self.cos.shape[-1]
        a, b, unrotated = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        parts = [a * self.cos - b * self.sin, b * self.cos + a * self.sin, unrotated]
        return jnp.concatenate(parts, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    """A model's rotary frequencies, after any scaling for long contexts."""

    frequencies: tuple[float, ...]
    # The longest context that the frequencies were trained or stretched for.
    max_positions: int
    # Multiplies the rotated features.
    attention_factor: float = 1
    # longrope's other set of frequencies, for sequences that are no longer than its `max_positions`.
    short: "Rope | None" = None
    # For M-RoPE, which of a token's three positions (time, row and column) turns each frequency.
    axes: tuple[int, ...] | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any], rotated_size: int, max_positions: int) -> "Rope":
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        own = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = own.get("rope_type") or own.get("type") or "default"
        if kind not in _SCALINGS:
            raise ValueError(
                f"rope type {kind!r} is not supported; use a model whose type is one of {', '.join(_SCALINGS)}"
            )
        settings = {"rope_theta": 10000.0, "original_max_position_embeddings": max_positions}
        for source in (config, config.get("rope_parameters") or {}, own):
            settings |= {key: value for key, value in source.items() if value is not None}
        if not 0 < settings["rope_theta"] < math.inf:
            raise ValueError(f"rope_theta must be a positive number, not {settings['rope_theta']}")
        # Rounded where the models' own code rounds: far positions magnify the last bit.
        periods = (settings["rope_theta"] ** (np.arange(0, rotated_size, 2) / rotated_size)).astype(np.float32)
        return _SCALINGS[kind](1 / periods, max_positions, settings)

    def with_sections(self, sections: Sequence[int], *, interleaved: bool) -> "Rope":
        """M-RoPE. `sections` counts the frequencies of each axis, which lie in runs or take turns."""
        count = len(self.frequencies)
        if len(sections) != 3 or (not interleaved and sum(sections) != count):
            raise ValueError(f"mrope_section must be three numbers that add up to {count}")
        if not interleaved:
            return replace(self, axes=tuple(np.repeat(range(3), sections).tolist()))
        return replace(self, axes=tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(count)))

    def at(
        self,
        positions: Int[Array, " tokens"],
        offsets: Int[Array, "3 tokens"] | None = None,
        is_long: Shaped[Array, " tokens"] | None = None,
    ) -> Rotation:
        """`offsets` lead from a token's position to M-RoPE's three. `is_long` marks sequences too long for `short`."""
        by_frequency = positions[:, None]
        if self.axes and offsets is not None:
            by_frequency += offsets.T[:, np.array(self.axes)]
        frequencies: Any = np.asarray((self.short or self).frequencies, np.float32)
        if self.short and is_long is not None:
            frequencies = jnp.where(is_long[:, None], np.asarray(self.frequencies, np.float32), frequencies)
        angles = (by_frequency.astype(jnp.float32) * frequencies)[:, None]
        return Rotation(jnp.cos(angles) * self.attention_factor, jnp.sin(angles) * self.attention_factor)


_Settings = Mapping[str, Any]


def _rope(frequencies: np.ndarray, max_positions: float, attention_factor: float = 1) -> Rope:
    return Rope(tuple(frequencies.tolist()), int(max_positions), attention_factor)


def _linear(frequencies: np.ndarray, max_positions: int, settings: _Settings) -> Rope:
    return _rope(frequencies / settings["factor"], max_positions * settings["factor"])


def _llama3(frequencies: np.ndarray, max_positions: int, settings: _Settings) -> Rope:
    """Slows the frequencies that turn few times over the original context, and keeps those that turn often."""
    rotations = frequencies * settings["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(rotations, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return _rope(frequencies * (kept + (1 - kept) / settings["factor"]), max_positions)


def _yarn(frequencies: np.ndarray, max_positions: int, settings: _Settings) -> Rope:
    """Like `_llama3`, with the ramp laid over the frequencies' indices, and with sharper attention."""
    original = settings["original_max_position_embeddings"]
    count = len(frequencies)
    factor = settings.get("factor", max_positions / original)
    first, last = (
        count * math.log(original / (2 * math.pi * rotations), settings["rope_theta"])
        for rotations in (settings.get("beta_fast", 32), settings.get("beta_slow", 1))
    )
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    kept = np.interp(np.arange(count), [max(first, 0), min(last, 2 * count - 1) + 1e-9], [1, 0])

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    over = settings.get("mscale")
    under = settings.get("mscale_all_dim")
    default_factor = mscale(over) / mscale(under) if over and under else mscale(1)
    stretched = frequencies * (kept + (1 - kept) / factor)
    return _rope(stretched, original * factor, settings.get("attention_factor", default_factor))


def _longrope(frequencies: np.ndarray, max_positions: int, settings: _Settings) -> Rope:
    """Each frequency has two factors of its own: one for the original context, and one for the whole."""
    original = settings["original_max_position_embeddings"]
    factor = max(settings.get("factor", max_positions / original), 1)
    attention_factor = settings.get("attention_factor", math.sqrt(1 + math.log(factor, original)))
    short, long = (np.asarray(settings[name], np.float32) for name in ("short_factor", "long_factor"))
    if not short.shape == long.shape == frequencies.shape:
        raise ValueError(f"short_factor and long_factor must each have {len(frequencies)} numbers")
    short_rope = _rope(frequencies / short, original, attention_factor)
    return replace(_rope(frequencies / long, max_positions, attention_factor), short=short_rope)


def _proportional(frequencies: np.ndarray, max_positions: int, settings: _Settings) -> Rope:
    """Stops the slower frequencies. Unlike partial rope, the pairs and the exponents are those of the whole head."""
    turning = np.arange(len(frequencies)) < int(settings.get("partial_rotary_factor", 1) * len(frequencies))
    return _rope(frequencies * turning / settings.get("factor", 1), max_positions)


_SCALINGS: dict[str, Callable[[np.ndarray, int, _Settings], Rope]] = {
    "default": lambda frequencies, max_positions, _: _rope(frequencies, max_positions),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
    "proportional": _proportional,
}
