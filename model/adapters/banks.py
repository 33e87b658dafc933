"""Adapters on the devices. A linear layer has a bank of them, side by side, and each token chooses one or none.

Every token is multiplied by the whole bank and keeps its own share. That is two ordinary products, whatever the mix.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from meshserve.model.adapters.adapter import Factors
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.mlp import GatedMLP
from meshserve.model.layers.weight import Placement
from meshserve.model.text.decoder import Decoder, DecoderLayer
from meshserve.sharding.dims import Dim, unsplit

Adaptable = TypeVar("Adaptable", Decoder, DecoderLayer)


class Bank(nnx.Module):
    """A fused layer's parts each have factors of their own."""

    def __init__(self, layer: Linear, slots: int, rank: int, place: Placement) -> None:
        self.slots, self.rank = slots, rank
        self.down = Linear(layer.inputs, unsplit(slots * len(layer.outputs) * rank), place)
        self.ups = nnx.List(Linear(unsplit(slots * rank), dim, place) for dim in layer.outputs)

    @jax.named_scope("adapters")
    def __call__(self, x: Float[Array, "tokens in"], chosen: Int[Array, " tokens"]) -> list[Array]:
        """What to add to each of the layer's outputs."""
        narrow = self.down(x).reshape(len(x), self.slots, len(self.ups), self.rank)
        narrow = jnp.where((chosen[:, None] == jnp.arange(self.slots))[..., None, None], narrow, 0)
        return [up(narrow[:, :, part].reshape(len(x), -1)) for part, up in enumerate(self.ups)]

    def blocks(self, parts: list[Factors | None]) -> list[Any]:
        """One slot of each of its arrays, in their order. Takes NumPy's arrays, or JAX's to differentiate."""
        numpy = jnp if any(part and isinstance(part.down, jax.Array) for part in parts) else np
        downs, ups = [], []
        for part, up in zip(parts, self.ups, strict=True):
            inputs, (outputs,) = self.down.inputs, up.outputs
            part = part or Factors(*map(numpy.zeros, ((0, inputs.stored_size), (outputs.stored_size, 0))))
            spare = (0, 0), (0, self.rank - len(part.down))
            downs.append(numpy.pad(_in_shards(part.down.T, inputs, numpy), spare).T)
            ups.append(numpy.pad(_in_shards(part.up, outputs, numpy), spare))
        return [block.astype(self.down.weight.dtype) for block in (numpy.concatenate(downs), *ups)]


def _in_shards(rows: Any, dim: Dim, numpy: Any) -> Any:
    shards = [numpy.pad(rows[run.start : run.stop], ((0, dim.width - len(run)), (0, 0))) for run in dim.runs]
    return numpy.concatenate(shards)


def adaptable(model: Decoder | DecoderLayer) -> Iterator[tuple[str, Linear]]:
    """The linear layers that take adapters, by their paths."""
    if isinstance(model, DecoderLayer):
        yield from {"self_attn.qkv_proj": model.self_attn.qkv_proj, "self_attn.o_proj": model.self_attn.o_proj}.items()
        if isinstance(model.mlp, GatedMLP):
            yield from {"mlp.gate_up_proj": model.mlp.gate_up_proj, "mlp.down_proj": model.mlp.down_proj}.items()
        return
    for number, layer in zip(model.span, model.own_layers, strict=True):
        yield from ((f"layers.{number}.{path}", linear) for path, linear in adaptable(layer))
    if model.head:
        yield "lm_head", model.head.linear


def part_names(path: str, layer: Linear) -> list[str]:
    """As adapters name them. Parts that are stored as one tensor have one name."""
    return [f"{path.rpartition('.')[0]}.{part.module}" if part.module else path for part in layer.weight.parts]


def adaptable_shapes(model: Decoder | DecoderLayer) -> dict[str, tuple[int, int]]:
    return {
        name: (outputs.stored_size, layer.inputs.stored_size)
        for path, layer in adaptable(model)
        for name, outputs in zip(part_names(path, layer), layer.outputs, strict=True)
    }


def declare_banks(model: Decoder, slots: int, rank: int) -> dict[str, Bank]:
    return {path: Bank(layer, slots, rank, model.place) for path, layer in adaptable(model)} if slots else {}


def with_banks(model: Adaptable, banks: Mapping[str, Bank]) -> Adaptable:
    """Shares the model's arrays."""
    if not banks:
        return model
    adapted = jax.tree.map(lambda leaf: leaf, model)
    for path, layer in adaptable(adapted):
        layer.bank = banks.get(path)
    return adapted
