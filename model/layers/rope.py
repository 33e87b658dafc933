"""Rotary position embeddings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class Rotation(NamedTuple):
    cos: Float[Array, "tokens 1 half"]
    sin: Float[Array, "tokens 1 half"]

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    # The longest context that the frequencies were trained or stretched for.
    max_positions: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_dim: int, max_positions: int) -> "Rope":
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        settings = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = settings.get("rope_type") or settings.get("type") or "default"
        if kind not in _SCALINGS:
            raise ValueError(
                f"rope type {kind!r} is not supported; use a model whose type is one of {', '.join(_SCALINGS)}"
            )
        theta = settings.get("rope_theta") or config.get("rope_theta") or 10000.0
        # Rounded where the models' own code rounds: far positions magnify the last bit.
        periods = (theta ** (np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)
        frequencies = _SCALINGS[kind](1 / periods, settings)
        if kind == "linear":
            max_positions = int(max_positions * settings["factor"])
        return cls(tuple(frequencies.tolist()), max_positions)

    def at(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions[:, None, None].astype(jnp.float32) * np.asarray(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))


def _llama3(frequencies: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """Slows the frequencies that turn few times over the original context, and keeps those that turn often."""
    turns = frequencies * settings["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / settings["factor"])


_SCALINGS: dict[str, Callable[[np.ndarray, Mapping[str, Any]], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings["factor"],
    "llama3": _llama3,
}
