"""Self-attention over the paged cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.paged import KVPages, PagedRows, ScoreRule
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.rope import Rotation
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import Dim
from meshserve.sharding.mesh import partition


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedBatch:
    """Where one step's tokens sit in their sequences and in the cache, and the kernel that attends for them."""

    positions: Int[Array, " tokens"]
    # A padding token names a page past the end, so nothing is written for it.
    token_pages: Int[Array, " tokens"]
    rows: PagedRows
    kernel: Callable[[Array, KVPages, PagedRows, ScoreRule], Array] = field(metadata={"static": True})


class SelfAttention(nnx.Module):
    def __init__(
        self, hidden: Dim, heads: Dim, kv_heads: Dim, head_dim: int, rule: ScoreRule, place: Placement, *, bias: bool
    ) -> None:
        self.mesh, self.head_dim, self.rule = place.mesh, head_dim, rule
        queries, keys = heads.times(head_dim), kv_heads.times(head_dim)
        self.qkv_proj = Linear(hidden, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, place, bias=bias)
        self.o_proj = Linear(queries, hidden, place, bias=bias)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: KVPages, batch: PagedBatch
    ) -> tuple[Float[Array, "tokens hidden"], KVPages]:
        queries, keys, values = (part.reshape(len(x), -1, self.head_dim) for part in self.qkv_proj.each(x))
        attend = _on_each_device(self.mesh, self.rule)
        attended, cache = attend(rotate(queries), rotate(keys), values, cache, batch)
        return self.o_proj(attended.reshape(len(x), -1)), cache


def _on_each_device(mesh: Mesh, rule: ScoreRule) -> Callable[..., tuple[Array, KVPages]]:
    def attend(queries: Array, keys: Array, values: Array, cache: KVPages, batch: PagedBatch) -> tuple[Array, KVPages]:
        cache = KVPages(_write(cache.keys, keys, batch), _write(cache.values, values, batch))
        return batch.kernel(queries, cache, batch.rows, rule), cache

    by_head = partition(None, "heads")
    in_specs = (by_head, by_head, by_head, by_head, partition())
    return jax.shard_map(attend, mesh=mesh, in_specs=in_specs, out_specs=by_head, check_vma=False)


def _write(
    pool: Float[Array, "pages kv_heads page_size head_dim"],
    new: Float[Array, "tokens kv_heads head_dim"],
    batch: PagedBatch,
) -> Float[Array, "pages kv_heads page_size head_dim"]:
    _, kv_heads, page_size, _ = pool.shape
    # Indexing all three leading axes keeps XLA from transposing the pool.
    entries = pool.at[batch.token_pages[:, None], jnp.arange(kv_heads), batch.positions[:, None] % page_size]
    # A page outlives its request, and a NaN left in it would survive the next owner's mask.
    return entries.set(jnp.nan_to_num(new), mode="drop")
