"""Gated DeltaNet: linear attention, whose memory of a sequence is one matrix for each head."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from meshserve.kernels_pallas.delta.interface import DeltaRule, DeltaTokens, StateRows
from meshserve.kernels_pallas.delta.reference import XlaDeltaRule
from meshserve.model.layers.batch import PagedBatch
from meshserve.model.layers.cache_spec import RecurrentState, StatePools
from meshserve.model.layers.config import DecoderConfig
from meshserve.model.layers.linear import Linear, UnquantizedLinear
from meshserve.model.layers.norm import RMSNorm
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import split_heads, unsplit
from meshserve.sharding.mesh import partition, platform

_L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetConfig:
    """The sizes of a gated DeltaNet layer. Consecutive value heads share a key head."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    rope = None

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} linear value heads cannot be shared among {self.key_heads} key heads")

    def cache_spec(self, placement: Placement) -> RecurrentState:
        heads, key_heads = split_heads(placement.mesh, self.heads, self.key_heads)
        channels = 2 * key_heads.size * self.key_dim + heads.size * self.value_dim
        return RecurrentState(self.conv_width - 1, channels, heads.size, self.key_dim, self.value_dim)

    def build(self, decoder: DecoderConfig, placement: Placement) -> "GatedDeltaNet":
        return GatedDeltaNet(self, decoder, placement)


class GatedDeltaNet(nnx.Module):
    """A short causal convolution, the gated delta rule and a gated norm, split over the mesh by heads."""

    adaptable = "in_proj_qkv", "in_proj_z", "in_proj_ba", "out_proj"

    def __init__(self, config: DeltaNetConfig, decoder: DecoderConfig, placement: Placement) -> None:
        self.config = config
        self.mesh = placement.mesh
        # Set at start-up, if a kernel has passed the self-check.
        self.rule: DeltaRule | None = None
        self.heads, self.key_heads = split_heads(placement.mesh, config.heads, config.key_heads)
        hidden = unsplit(decoder.hidden_size)
        keys = self.key_heads.times(config.key_dim)
        values = self.heads.times(config.value_dim)
        self.in_proj_qkv = Linear(hidden, {"q": keys, "k": keys, "v": values}, placement, stored_fused=True)
        self.in_proj_z = Linear(hidden, values, placement)
        self.in_proj_ba = UnquantizedLinear(hidden, {"in_proj_b": self.heads, "in_proj_a": self.heads}, placement)
        taps = (WeightSlice((dim, unsplit(1), unsplit(config.conv_width))) for dim in self.in_proj_qkv.outputs)
        self.conv1d = nnx.Dict(weight=placement.weight(*taps))
        self.A_log = placement.weight(WeightSlice((self.heads,)), dtype=jnp.float32)
        self.dt_bias = placement.weight(WeightSlice((self.heads,)), dtype=jnp.float32)
        self.norm = RMSNorm(unsplit(config.value_dim), decoder.norm_eps, placement)
        self.out_proj = Linear(values, hidden, placement)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotation: None, cache: StatePools, batch: PagedBatch
    ) -> tuple[Float[Array, "tokens hidden"], StatePools]:
        adapters = batch.adapters
        b, a = (y.astype(jnp.float32) for y in self.in_proj_ba.split_outputs(x, adapters))
        log_decays = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        qkv = self.in_proj_qkv(x, adapters=adapters)

        by_head = partition(None, "heads")
        pools = StatePools._make([partition(None, None, "heads"), by_head])
        in_specs = by_head, by_head, by_head, partition("heads"), pools, partition()
        mix = jax.shard_map(self._mix, mesh=self.mesh, in_specs=in_specs, out_specs=(by_head, pools), check_vma=False)
        mixed, cache = mix(qkv, log_decays, jax.nn.sigmoid(b), self.conv1d["weight"][...], cache, batch)
        gate = jax.nn.silu(self.in_proj_z(x, adapters=adapters).astype(jnp.float32))
        gated = self.norm(mixed.astype(x.dtype)).reshape(gate.shape) * gate
        return self.out_proj(gated.astype(x.dtype), adapters=adapters), cache

    def _mix(
        self, qkv: Array, log_decays: Array, strengths: Array, taps: Array, cache: StatePools, batch: PagedBatch
    ) -> tuple[Float[Array, "tokens heads value_dim"], StatePools]:
        """One device's part."""
        assert batch.states
        config = self.config
        convolved, history = _convolve(qkv, taps[:, 0], cache.history, batch.states)
        key_width = self.key_heads.width * config.key_dim
        *queries_and_keys, values = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], axis=1)
        queries, keys = (_l2_normalized(y.reshape(len(qkv), -1, config.key_dim)) for y in queries_and_keys)
        values = values.reshape(len(qkv), -1, config.value_dim)
        tokens = DeltaTokens(queries * config.key_dim**-0.5, keys, values, log_decays, strengths)
        rule = self.rule or XlaDeltaRule(on_gpu=platform(self.mesh) != "cpu")
        mixed, states = (rule.decode if batch.is_decode else rule.prefill)(tokens, cache.states, batch.states)
        return mixed, StatePools(history, states)


def _convolve(
    x: Float[Array, "tokens channels"],
    taps: Float[Array, "channels width"],
    pool: Float[Array, "slots width-1 channels"],
    rows: StateRows,
) -> tuple[Float[Array, "tokens channels"], Array]:
    """A causal convolution of each channel, in float32, that goes on from each row's history. Returns the pool too."""
    kept = pool.shape[1]
    numbers = jnp.arange(len(x))
    offsets = numbers[:, None] - rows.starts
    row = ((offsets >= 0) & (offsets < rows.counts)).argmax(axis=1)
    # For each token and tap, the place of its input in the token's row. A negative one is in the row's history.
    places = (numbers - rows.starts[row])[:, None] + jnp.arange(-kept, 1)
    histories = pool.at[rows.reads].get(mode="fill", fill_value=0).reshape(-1, x.shape[1])
    indices = jnp.where(places < 0, len(x) + (row[:, None] + 1) * kept + places, rows.starts[row, None] + places)
    windows = jnp.concatenate([x, histories]).at[indices].get(mode="clip")
    convolved = (windows.astype(jnp.float32) * taps.T.astype(jnp.float32)).sum(axis=1)
    return convolved, pool.at[rows.writes].set(windows[:, 1:], mode="drop")


def _l2_normalized(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _L2_EPS)
