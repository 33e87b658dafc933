"""Index arithmetic for runs of different lengths, laid end to end."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def locate(items: Int[Array, " items"], sizes: Int[Array, " runs"]) -> tuple[Array, Array]:
    """The run of each item and its place there. Extra items overrun the last."""
    ends = jnp.cumsum(sizes)
    run = (items[:, None] >= ends[:-1]).sum(axis=1)
    return run, items - (ends - sizes)[run]
