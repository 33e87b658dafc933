"""What a layer keeps between steps. The planner, the allocator and the prefix cache know layers only by these."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshserve.kernels_pallas.attention.interface import KVPages
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import Dim
from meshserve.sharding.mesh import sharding


@dataclass(frozen=True)
class FullKV:
    """A key and a value for every token and KV head, in pages."""

    kv_heads: Dim
    head_dim: int
    # How many tokens it must keep. None for all.
    window: int | None = None

    @property
    def token_size(self) -> int:
        """The numbers that one token has in each of a device's pools."""
        return self.kv_heads.width * self.head_dim

    def shapes(self, pages: int, page_size: int, token_size: int, placement: Placement) -> Any:
        """A pool whose pages hold `token_size` numbers a token, which may be those of several layers."""
        shape = pages, len(self.kv_heads.runs) * token_size // self.head_dim, page_size, self.head_dim
        pool: Any = jax.ShapeDtypeStruct(shape, placement.cache_dtype, sharding=sharding(placement.mesh, None, "heads"))
        return KVPages(pool, pool)


@dataclass(frozen=True)
class SlidingKV(FullKV):
    """The same for only the last `window` tokens. Older pages are given back."""


@dataclass(frozen=True)
class LatentKV:
    """One vector for every token, from which all heads' keys and values follow. Every device has all of it."""

    token_size: int
    window: ClassVar[None] = None

    def shapes(self, pages: int, page_size: int, token_size: int, placement: Placement) -> Any:
        shape = pages, 1, page_size, token_size
        return jax.ShapeDtypeStruct(shape, placement.cache_dtype, sharding=sharding(placement.mesh))


class StatePools(NamedTuple):
    """One recurrent layer's states, by slot."""

    # The inputs of the convolution at the last few tokens.
    history: Float[Array, "slots tokens channels"]
    states: Float[Array, "slots heads key_dim value_dim"]


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size for each sequence. It cannot be rolled back, so going back takes a snapshot."""

    history_tokens: int
    # Both counted over all devices, with padding.
    channels: int
    heads: int
    key_dim: int
    value_dim: int

    def shapes(self, slots: int, placement: Placement) -> Any:
        mesh = placement.mesh
        history = slots, self.history_tokens, self.channels
        states = slots, self.heads, self.key_dim, self.value_dim
        return StatePools._make(
            [
                jax.ShapeDtypeStruct(history, placement.dtype, sharding=sharding(mesh, None, None, "heads")),
                jax.ShapeDtypeStruct(states, jnp.float32, sharding=sharding(mesh, None, "heads")),
            ]
        )


@dataclass(frozen=True)
class SharedKV:
    """Nothing of its own: the layer reads the pages of an earlier one."""

    layer: int


PagedSpec: TypeAlias = FullKV | LatentKV
CacheSpec: TypeAlias = PagedSpec | RecurrentState | SharedKV
# What a layer is given of the cache, by its spec.
LayerCache: TypeAlias = Any
