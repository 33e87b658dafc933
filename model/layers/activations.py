"""Activation functions, by the names that config.json gives them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

Activation = Callable[[Array], Array]


def _in_float32(function: Activation) -> Activation:
    """Rounds only the result. In 16 bits, XLA would round after each operation, which is slow on a CPU."""
    return lambda x: function(x.astype(jnp.float32)).astype(x.dtype)


_ACTIVATIONS = {
    "silu": _in_float32(jax.nn.silu),
    "gelu": _in_float32(functools.partial(jax.nn.gelu, approximate=False)),
    "gelu_pytorch_tanh": _in_float32(functools.partial(jax.nn.gelu, approximate=True)),
    "gelu_new": _in_float32(functools.partial(jax.nn.gelu, approximate=True)),
    "relu": jax.nn.relu,
    "tanh": _in_float32(jnp.tanh),
    "quick_gelu": _in_float32(lambda x: x * jax.nn.sigmoid(1.702 * x)),
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
