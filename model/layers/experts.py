"""The routed experts of a mixture, as two grouped matmuls over the tokens sorted by expert.

By default every device holds a slice of each expert, so the work is even however tokens are routed. Under expert
parallelism each holds some experts whole. Either way every device sees all tokens, and one all-reduce ends the layer.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.model.layers.activations import activation
from meshserve.model.layers.config import DecoderConfig, ExpertsConfig
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.weight import Placement
from meshserve.sharding.dims import on_one_shard, split, unsplit
from meshserve.sharding.mesh import all_reduce, partition, shard_count, shard_index

# One device's part of a projection's `matrices`, and of its bias if it has one.
_Projection = tuple[Any, Array | None]


class Experts(nnx.Module):
    """The experts' weights, and the weighted sum of the outputs of those that each token has chosen."""

    def __init__(self, config: ExpertsConfig, decoder: DecoderConfig, placement: Placement) -> None:
        mesh = placement.mesh
        shards = shard_count(mesh, "mlp")
        self.mesh = mesh
        self.config = config
        self.activate = activation(decoder.activation)
        self.matmul: GroupedMatmul = XlaGroupedMatmul()
        self.is_parallel = placement.expert_parallel and shards > 1
        self.on_device = cdiv(config.count, shards) if self.is_parallel else config.count
        hidden = unsplit(decoder.hidden_size)
        if self.is_parallel:
            inner = unsplit(config.mlp_size)
            owned = [[on_one_shard(mesh, "mlp", dim.size, shard) for dim in (inner, hidden)] for shard in range(shards)]
            rows = [owned[number // self.on_device] for number in range(config.count)]
        else:
            inner = split(mesh, "mlp", config.mlp_size, math.lcm(config.alignment, placement.mlp_alignment))
            rows = [[inner, hidden]] * config.count
        gates_and_ups = {f"experts.{n}.{name}_proj": dims[0] for n, dims in enumerate(rows) for name in ("gate", "up")}
        downs = {f"experts.{number}.down_proj": dims[1] for number, dims in enumerate(rows)}
        # These only hold the weights, one expert below another.
        self.gate_up_proj = Linear(hidden, gates_and_ups, placement, bias=config.bias)
        self.down_proj = Linear(inner, downs, placement, bias=config.bias)
        for layer in self.projections:
            layer.groups = self.on_device

    @property
    def projections(self) -> tuple[Linear, Linear]:
        return self.gate_up_proj, self.down_proj

    def mix(
        self,
        x: Float[Array, "tokens hidden"],
        topk_ids: Int[Array, "tokens per_token"],
        routing_weights: Float[Array, "tokens per_token"],
    ) -> Float[Array, "tokens hidden"]:
        arrays = []
        in_specs = [partition()] * 3
        for layer in self.projections:
            arrays.append((layer.matrices, None if layer.bias is None else layer.bias[...]))
            matrix = partition(layer.outputs[0].axis, layer.inputs.axis)
            in_specs.append((matrix, partition(layer.outputs[0].axis)))  # type: ignore[arg-type]
        mix = jax.shard_map(self._mix, mesh=self.mesh, in_specs=tuple(in_specs), out_specs=partition(), check_vma=False)
        return mix(x, topk_ids, routing_weights, *arrays)

    def _mix(self, x: Array, topk_ids: Array, routing_weights: Array, gate_up: _Projection, down: _Projection) -> Array:
        """One device's part."""
        count = self.on_device
        per_token = self.config.per_token
        # A NaN's choice may be out of range, and the kernels trust the groups' sizes.
        choices = jnp.clip(topk_ids.reshape(-1), 0, self.config.count - 1)
        if self.is_parallel:
            # Other devices' experts form one more group, after the last.
            choices -= shard_index("mlp") * count
            choices = jnp.where((choices >= 0) & (choices < count), choices, count)
        sorted_rows, group_sizes = _sort_by_expert(choices, count + self.is_parallel)
        choice_of_row = jnp.zeros_like(sorted_rows).at[sorted_rows].set(jnp.arange(len(choices)), unique_indices=True)
        expert_of_row = choices[choice_of_row]

        def own(rows: Array) -> Array:
            return jnp.where(expert_of_row[:, None] < count, rows, 0) if self.is_parallel else rows

        def project(rows: Array, layer: Linear, projection: _Projection, adds_bias: Array | bool = True) -> Array:
            matrices, bias = projection
            y = layer.multiply_groups(self.matmul, own(rows), matrices, group_sizes[:count])
            if bias is None:
                return y
            return y + jnp.where(adds_bias, bias.reshape(count, -1).at[expert_of_row].get(mode="clip"), 0)

        inner = self._gated(*jnp.split(project(x[choice_of_row // per_token], self.gate_up_proj, gate_up), 2, axis=1))
        # Slices of one expert are summed, and its bias must count once.
        outputs = own(project(inner, self.down_proj, down, adds_bias=self.is_parallel or shard_index("mlp") == 0))
        mixed = (outputs[sorted_rows].reshape(len(x), per_token, -1) * routing_weights[..., None]).sum(axis=1)
        return all_reduce(mixed.astype(x.dtype), "mlp")

    def _gated(self, gate: Array, up: Array) -> Array:
        if not (clamped := self.config.clamped):
            return self.activate(gate) * up
        capped = jnp.minimum(gate.astype(jnp.float32), clamped.limit)
        activated = (capped * jax.nn.sigmoid(clamped.alpha * capped)).astype(gate.dtype)
        return activated * (up.clip(-clamped.limit, clamped.limit) + 1)


def _sort_by_expert(experts: Int[Array, " choices"], count: int) -> tuple[Int[Array, " choices"], Int[Array, " count"]]:
    """A counting sort. Returns each choice's row when they are ordered by expert, and each expert's count."""
    one_hot = jax.nn.one_hot(experts, count, dtype=jnp.int32)
    running_counts = jnp.cumsum(one_hot, axis=0)
    sizes = running_counts[-1]
    return (one_hot * (jnp.cumsum(sizes) - sizes + running_counts - 1)).sum(axis=1), sizes
