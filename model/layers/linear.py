"""Matrix products. Weights are [out, in], as checkpoints store them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.model.layers.weight import Part, Placement
from meshserve.sharding.dims import Dim
from meshserve.sharding.mesh import TENSOR, partition, platform, sharding

_FEW_TOKENS = 64


def project(
    x: Float[Array, "tokens in"], weight: Float[Array, "out in"], mesh: Mesh, out_axis: str, dtype: DTypeLike
) -> Float[Array, "tokens out"]:
    def product(a: Array, b: Array, spec: str) -> Array:
        # By default a GPU rounds float32 operands to 10 bits.
        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)

    if platform(mesh) == "cpu" and len(x) <= _FEW_TOKENS:
        # XLA's CPU product repacks its right operand, so that should be the small one. The barriers keep XLA from
        # folding the transposes away.
        y = lax.optimization_barrier(product(weight, lax.optimization_barrier(x.T), "oi,it->ot")).T
    else:
        y = product(x, weight, "ti,oi->to")
    return lax.with_sharding_constraint(y, sharding(mesh, None, out_axis))


class Linear(nnx.Module):
    def __init__(self, inputs: Dim, outputs: Dim, place: Placement, *, bias: bool = False) -> None:
        self._declare(inputs, {None: outputs}, place, bias)

    def _declare(self, inputs: Dim, outputs: Mapping[str | None, Dim], place: Placement, bias: bool) -> None:
        self.mesh = place.mesh
        self.outputs = tuple(outputs.values())
        self.weight = place.weight(*(Part((dim, inputs), name) for name, dim in outputs.items()))
        self.bias = place.weight(*(Part((dim,), name) for name, dim in outputs.items())) if bias else None

    def __call__(self, x: Float[Array, "tokens in"], dtype: DTypeLike | None = None) -> Float[Array, "tokens out"]:
        y = project(x, self.weight[...], self.mesh, self.outputs[0].axis, dtype or x.dtype)
        return y if self.bias is None else y + self.bias[...]


class FusedLinear(Linear):
    """Several stored layers that read the same input, computed as one product."""

    def __init__(self, inputs: Dim, outputs: Mapping[str, Dim], place: Placement, *, bias: bool = False) -> None:
        self._declare(inputs, dict(outputs.items()), place, bias)

    def each(self, x: Float[Array, "tokens in"]) -> list[Float[Array, "tokens out"]]:
        # Every device holds its share of each layer, so the cut is made within each shard.
        by_shard = self(x).reshape(len(x), len(self.outputs[0].runs), -1)
        cuts = np.cumsum([dim.width for dim in self.outputs[:-1]])
        return [part.reshape(len(x), -1) for part in jnp.split(by_shard, cuts, axis=2)]


class Embedding(Linear):
    """The token table. Called as a linear layer, it is the tied output head."""

    def lookup(self, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        # Spelt out, because for a single token XLA would gather the whole table instead.
        def from_own_shard(table: Array, token_ids: Array) -> Array:
            own_ids = token_ids - lax.axis_index(TENSOR) * len(table)
            return lax.psum(table.at[own_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False), TENSOR)

        in_specs = partition("vocab"), partition()
        lookup = jax.shard_map(from_own_shard, mesh=self.mesh, in_specs=in_specs, out_specs=partition())
        return lookup(self.weight[...], token_ids)
