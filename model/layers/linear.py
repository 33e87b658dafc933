"""Matrix products. Weights are [out, in], as checkpoints store them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.cpu import cpu_product
from meshserve.model.layers.weight import Part, Placement
from meshserve.sharding.dims import Dim, stacked
from meshserve.sharding.mesh import MESH_AXIS, partition, platform, sharding


class Linear(nnx.Module):
    """Given several outputs, by the modules that store them, it computes them all as one product."""

    def __init__(
        self,
        inputs: Dim,
        outputs: Dim | Mapping[str, Dim],
        place: Placement,
        *,
        bias: bool = False,
        stored_fused: bool = False,
    ) -> None:
        """With `stored_fused`, the checkpoint has them in one tensor too, under this layer's own name."""
        named: list[tuple[str | None, Dim]] = [(None, outputs)] if isinstance(outputs, Dim) else [*outputs.items()]
        if stored_fused:
            named = [(None, dim) for dim in stacked(*(dim for _, dim in named))]
        self.mesh, self.inputs, self.outputs = place.mesh, inputs, tuple(dim for _, dim in named)
        self.weight = place.weight(*(Part((dim, inputs), name) for name, dim in named))
        self.bias = place.weight(*(Part((dim,), name) for name, dim in named)) if bias else None

    def __call__(self, x: Float[Array, "tokens in"], dtype: DTypeLike | None = None) -> Float[Array, "tokens out"]:
        y = self._multiply(x, dtype or x.dtype)
        return y if self.bias is None else y + self.bias[...]

    def each(self, x: Float[Array, "tokens in"]) -> list[Float[Array, "tokens out"]]:
        # Every device holds its share of each output, so the cut is made within each shard.
        by_shard = self(x).reshape(len(x), len(self.outputs[0].runs), -1)
        cuts = np.cumsum([dim.width for dim in self.outputs[:-1]])
        return [part.reshape(len(x), -1) for part in jnp.split(by_shard, cuts, axis=2)]

    @property
    def scale(self) -> Array | None:
        """What an FP8 weight is multiplied by."""
        return None

    def _multiply(self, x: Float[Array, "tokens in"], dtype: DTypeLike) -> Float[Array, "tokens out"]:
        if platform(self.mesh) == "cpu":
            y = cpu_product(x, self.weight[...], dtype)
        else:
            # By default a GPU rounds float32 operands to 10 bits.
            precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
            y = jnp.einsum("ti,oi->to", x, self.weight[...], precision=precision, preferred_element_type=dtype)
        return lax.with_sharding_constraint(y, sharding(self.mesh, None, self.outputs[0].axis))


class Embedding(Linear):
    """The token table. Called as a linear layer, it is the tied output head."""

    def lookup(self, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        # Spelt out, because for a single token XLA would gather the whole table instead.
        def from_own_shard(table: Array, token_ids: Array) -> Array:
            own_ids = token_ids - lax.axis_index(MESH_AXIS["vocab"]) * len(table)
            rows = table.at[own_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return lax.psum(rows, MESH_AXIS["vocab"])

        in_specs = partition("vocab"), partition()
        lookup = jax.shard_map(from_own_shard, mesh=self.mesh, in_specs=in_specs, out_specs=partition())
        return lookup(self.weight[...], token_ids)
