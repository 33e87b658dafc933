"""Linear layers and the token embedding. Weights are [out, in], as checkpoints store them."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.cpu.matmul import cpu_matmul, one_token_matmul, suits_one_token
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.packed_matmul import PackedLoRA, PackedMatmul
from meshserve.kernels_pallas.skinny_matmul import SkinnyMatmul
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import Dim, stacked
from meshserve.sharding.mesh import all_reduce, partition, platform, shard_index, sharding

# Each token's adapter, as its slot in a `StackedLoRA`. None without LoRA.
LoRASlotIds: TypeAlias = Int[Array, " tokens"] | None


class LoRA(Protocol):
    """What a linear layer needs of its adapters: a term to add to each of its outputs."""

    def __call__(self, x: Float[Array, "tokens in"], slot_ids: Int[Array, " tokens"]) -> list[Array]: ...


class Linear(nnx.Module):
    """A linear layer, split over the mesh along its inputs or its outputs.

    Given several outputs, by the names of the modules that store them, it is a fused layer: one matmul computes them
    all.
    """

    # Set at start-up, if the tuning table asks for it and it has passed the self-check.
    skinny_matmul: SkinnyMatmul | None = None
    # Set at start-up on a CPU. The weight is then packed as it loads, and only this can read it.
    packed_matmul: PackedMatmul | None = None
    # How many experts' matrices the weight holds, one below another.
    groups = 1

    def __init__(
        self,
        inputs: Dim,
        outputs: Dim | Mapping[str, Dim],
        placement: Placement,
        *,
        bias: bool = False,
        stored_fused: bool = False,
    ) -> None:
        """With `stored_fused`, the checkpoint has them in one tensor too, under this layer's own name."""
        named: list[tuple[str | None, Dim]] = [(None, outputs)] if isinstance(outputs, Dim) else [*outputs.items()]
        if stored_fused:
            named = [(None, dim) for dim in stacked(*(dim for _, dim in named))]
        self.mesh = placement.mesh
        self.inputs = inputs
        self.outputs = tuple(dim for _, dim in named)
        self.weight = placement.weight(*(WeightSlice((dim, inputs), name) for name, dim in named))
        self.bias = placement.weight(*(WeightSlice((dim,), name) for name, dim in named)) if bias else None
        self.lora: LoRA | PackedLoRA | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "tokens in"], dtype: DTypeLike | None = None, *, adapters: LoRASlotIds = None
    ) -> Float[Array, "tokens out"]:
        if isinstance(self.lora, PackedLoRA) and adapters is not None:
            y = self._multiply_with_lora(x, self.lora, adapters, dtype or x.dtype)
        elif self.packed_matmul:
            kernel = functools.partial(self.packed_matmul.dense, dtype=dtype or x.dtype)
            y = self._on_each_device(kernel, x, *jax.tree.leaves((self.weight, self.scale)))
        else:
            y = self._multiply(x, dtype or x.dtype)
        if callable(self.lora) and adapters is not None:
            y += jnp.concatenate(list(map(self._by_shard, self.lora(x, adapters))), axis=2).reshape(y.shape)
        return y if self.bias is None else y + self.bias[...]

    def split_outputs(
        self, x: Float[Array, "tokens in"], adapters: LoRASlotIds = None
    ) -> list[Float[Array, "tokens out"]]:
        """Runs a fused layer, and returns each of its outputs apart."""
        cuts = np.cumsum([dim.width for dim in self.outputs[:-1]])
        fused = self(x, adapters=None if callable(self.lora) else adapters)
        outputs = [y.reshape(len(x), -1) for y in jnp.split(self._by_shard(fused), cuts, axis=2)]
        if callable(self.lora) and adapters is not None:
            return list(map(jnp.add, outputs, self.lora(x, adapters)))
        return outputs

    @property
    def scale(self) -> Array | None:
        """What an 8-bit weight is multiplied by."""
        return None

    @property
    def matrices(self) -> Any:
        """The weight and what scales it, as a tree of arrays that are all split alike."""
        return self.weight.get_value(), self.scale

    def multiply_groups(
        self, matmul: GroupedMatmul, x: Float[Array, "rows in"], matrices: Any, group_sizes: Int[Array, " groups"]
    ) -> Float[Array, "rows out"]:
        """The grouped matmul of a layer that holds experts, given one device's part of its `matrices`."""
        weight, scale = jax.tree.map(lambda array: array.reshape(self.groups, -1, array.shape[1]), matrices)
        return matmul(x, weight, scale, group_sizes)

    @property
    def packed_lora_specs(self) -> Any:
        """How the arrays of this layer's `PackedLoRA` are split over the mesh."""
        return PackedLoRA._make([partition(None, None, self.inputs.axis), partition(None, self.outputs[0].axis)])

    def packed(self, attribute: str, array: Array) -> Array:
        """An array that was read for this attribute of the layer, in the order that its matmul takes."""
        if attribute == "weight" and self.packed_matmul:
            return on_each_shard(self.packed_matmul.pack, array, self.groups)
        return array

    def _by_shard(self, y: Float[Array, "tokens out"]) -> Float[Array, "tokens shards width"]:
        """Gives the shards an axis. A device holds a shard of every output, so outputs are split within it."""
        return y.reshape(len(y), len(self.outputs[0].runs), -1)

    def _multiply(self, x: Float[Array, "tokens in"], dtype: DTypeLike) -> Float[Array, "tokens out"]:
        if self.skinny_matmul and len(x) <= self.skinny_matmul.most_rows:
            return self._on_each_device(functools.partial(self.skinny_matmul, dtype=dtype), x, self.weight[...])
        if platform(self.mesh) == "cpu":
            # Slices of a split axis would cross devices.
            in_slices = len(self.inputs.runs) == 1 and suits_one_token(x, self.weight[...])
            y = (one_token_matmul if in_slices else cpu_matmul)(x, self.weight[...], dtype)
        else:
            # By default a GPU rounds float32 operands to 10 bits.
            precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
            y = jnp.einsum("ti,oi->to", x, self.weight[...], precision=precision, preferred_element_type=dtype)
        return lax.with_sharding_constraint(y, sharding(self.mesh, None, self.outputs[0].axis))

    def _multiply_with_lora(self, x: Array, lora: PackedLoRA, slot_ids: Array, dtype: DTypeLike) -> Array:
        """A device's shard of `x` passes through both A and B, so the layer still needs one all-reduce at most."""
        assert self.packed_matmul
        widths = [dim.width for dim in self.outputs]
        kernel = functools.partial(self.packed_matmul.dense_with_lora, widths=widths, dtype=dtype)
        rest = (lora, slot_ids), (self.packed_lora_specs, partition())
        return self._on_each_device(kernel, x, self.weight[...], self.scale, rest=rest)

    def _on_each_device(
        self, kernel: Callable[..., Array], x: Array, *weights: Any, rest: tuple[Any, Any] = ((), ())
    ) -> Float[Array, "tokens out"]:
        """Gives `kernel` a device's shard of `x` and of `weights`, which are split as the weight is.

        `rest` has further arguments, and then how each is split.
        """
        in_axis = self.inputs.axis
        out_axis = self.outputs[0].axis

        def multiply(*shards: Any) -> Array:
            return all_reduce(kernel(*shards), in_axis)

        in_specs = partition(None, in_axis), *[partition(out_axis, in_axis)] * len(weights), *rest[1]
        out_specs = partition(None, out_axis)
        sharded = jax.shard_map(multiply, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        return sharded(x, *weights, *rest[0])


def on_each_shard(function: Callable[..., Array], array: Array, *arguments: Hashable) -> Array:
    """Replaces each device's shard with `function(shard, *arguments)`, which has the same shape."""
    return _on_each_shard(function, arguments, array.sharding, array)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each_shard(function: Callable[..., Array], arguments: tuple, placed: NamedSharding, array: Array) -> Array:
    def apply(shard: Array) -> Array:
        return function(shard, *arguments)

    sharded = jax.shard_map(apply, mesh=placed.mesh, in_specs=placed.spec, out_specs=placed.spec, check_vma=False)
    return lax.with_sharding_constraint(sharded(array), placed)


class UnquantizedLinear(Linear):
    """A tiny linear layer that quantization passes over, such as a router, whose rounding would change a choice."""


class Embedding(Linear):
    """The token table. Called as a linear layer, it is the tied output head."""

    def lookup(self, token_ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        # Spelt out, because for a single token XLA would gather the whole table instead.
        def from_own_shard(table: Array, scale: Array | None, token_ids: Array) -> Array:
            own_ids = token_ids - shard_index("vocab") * len(table)

            def take(array: Array) -> Array:
                return array.at[own_ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

            if self.packed_matmul:
                rows = self.packed_matmul.lookup(table, scale, own_ids)
            else:
                rows = take(table) if scale is None else take(table).astype(scale.dtype) * take(scale)
            return all_reduce(rows, "vocab")

        in_specs = partition("vocab"), partition("vocab"), partition()
        lookup = jax.shard_map(
            from_own_shard, mesh=self.mesh, in_specs=in_specs, out_specs=partition(), check_vma=False
        )
        return lookup(self.weight[...], self.scale, token_ids)
