"""Finds the layers of a model that take LoRA adapters, and attaches stacked adapters to them."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import jax

from meshserve.kernels_pallas.packed_matmul import PackedLoRA
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.lora import StackedLoRA
from meshserve.model.layers.packed_lora import declare_packed_lora
from meshserve.model.text.decoder import Decoder, DecoderLayer

Adaptable = TypeVar("Adaptable", Decoder, DecoderLayer)


def adaptable(model: Decoder | DecoderLayer) -> Iterator[tuple[str, Linear]]:
    """Yields the linear layers that take adapters, with their paths."""
    if isinstance(model, DecoderLayer):
        for path, block in {model.mixer_name: model.mixer, "mlp": model.mlp}.items():
            yield from ((f"{path}.{name}", getattr(block, name)) for name in block.adaptable)
        return
    if model.config.pooler:
        return
    for number, layer in zip(model.span, model.own_layers, strict=True):
        yield from ((f"layers.{number}.{path}", linear) for path, linear in adaptable(layer))
    if model.head:
        yield "lm_head", model.head.linear


def slice_names(path: str, layer: Linear) -> list[str]:
    """Returns PEFT's name for each projection of a layer. Those that are stored as one tensor share a name."""
    return [
        f"{path.rpartition('.')[0]}.{weight_slice.module}" if weight_slice.module else path
        for weight_slice in layer.weight.slices
    ]


def adaptable_shapes(model: Decoder | DecoderLayer) -> dict[str, tuple[int, int]]:
    return {
        name: (outputs.stored_size, layer.inputs.stored_size)
        for path, layer in adaptable(model)
        for name, outputs in zip(slice_names(path, layer), layer.outputs, strict=True)
    }


def declare_loras(model: Decoder, slots: int, rank: int) -> dict[str, StackedLoRA | PackedLoRA]:
    def declare(layer: Linear) -> StackedLoRA | PackedLoRA:
        if layer.packed_matmul:
            return declare_packed_lora(layer, slots, rank)
        return StackedLoRA(layer, slots, rank, model.placement)

    return {path: declare(layer) for path, layer in adaptable(model)} if slots else {}


def with_loras(model: Adaptable, loras: Mapping[str, StackedLoRA | PackedLoRA]) -> Adaptable:
    """Returns a copy of the model that has these adapters attached, and shares its arrays."""
    if not loras:
        return model
    adapted = jax.tree.map(lambda leaf: leaf, model)
    for path, layer in adaptable(adapted):
        layer.lora = loras.get(path)
    return adapted
