"""The shapes of a stage's weights and device state. Programs are lowered from these alone, with no device to run on."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.interface import PagedAttention
from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.loader.lora import declare_loras, with_loras
from meshserve.model.text.decoder import Decoder
from meshserve.serving.engine.memory.needs import feature_table
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.engine.worker.sampler import History
from meshserve.sharding.mesh import sharding


class ModelState(NamedTuple):
    """What the forward pass keeps on the devices from step to step."""

    caches: list[LayerCache]
    # One for each group of layers. Patched by each step, so that what the host sends does not grow with max_model_len.
    page_tables: list[Int[Array, "slots max_pages"]]
    # The last step's output, at the top of a buffer whose shape is the same for every bucket.
    hidden: Float[Array, "max_tokens hidden"] | None
    # The features of the tiles that were encoded lately. None for a text model.
    features: Float[Array, "rows hidden"] | None
    # For an EAGLE-3 head, the last step's inputs of the layers that it reads, side by side.
    tapped: Float[Array, "max_tokens features"] | None = None
    # A speculation head's output for the last step.
    head_states: Float[Array, "max_tokens head_hidden"] | None = None

    @property
    def head_inputs(self) -> Array | None:
        """What the speculation head reads of the last step."""
        return self.hidden if self.tapped is None else self.tapped


class DeviceState(NamedTuple):
    """All that a worker keeps on the devices besides weights. Only a pipeline's last stage has what sampling needs."""

    model: ModelState
    # Lets a step be dispatched before the host has seen the tokens that it starts from.
    last_tokens: Int[Array, " slots"] | None
    history: History | None
    # In their place for a pooling model, what it has pooled of each prompt's earlier chunks.
    pooled: Float[Array, "slots modes hidden"] | None = None


@dataclass(frozen=True, eq=False)
class StageSpec:
    """Everything that one pipeline stage's programs depend on."""

    # With shapes in place of its weights, and with its LoRA slots.
    model: Decoder
    attention: PagedAttention
    capacity: Capacity
    max_logprobs: int

    @classmethod
    def of(cls, model: Decoder, attention: PagedAttention, capacity: Capacity, max_logprobs: int) -> "StageSpec":
        adapted = with_loras(model, declare_loras(model, capacity.adapter_slots, capacity.adapter_rank))
        return cls(adapted, attention, capacity, min(max_logprobs, model.config.vocab_size))

    @property
    def mesh(self) -> Mesh:
        return self.model.placement.mesh

    @property
    def vocab_size(self) -> int:
        return self.model.config.vocab_size

    @functools.cached_property
    def state(self) -> DeviceState:
        capacity = self.capacity
        slots = capacity.max_sequences
        is_last = self.model.is_last
        max_pages = cdiv(capacity.max_model_len, capacity.page_size)
        model_state = ModelState(
            self.model.cache_shapes(capacity.num_pages, capacity.page_size, capacity.state_slots),
            [self.array(slots, max_pages) for _ in capacity.windows],
            self.hidden(capacity.max_step_tokens) if is_last else None,
            feature_table(self.model, capacity),
        )
        if head := self.model.draft_head:
            buffer = functools.partial(self.array, capacity.max_step_tokens, dtype=self.model.placement.dtype)
            features = len(self.model.tapped_layers) * self.model.config.hidden_size
            tapped = buffer(features) if features else None
            model_state = model_state._replace(tapped=tapped, head_states=buffer(head.hidden_size))
        if not is_last:
            return DeviceState(model_state, None, None)
        if pooler := self.model.config.pooler:
            pooled = self.array(slots, len(pooler.modes), self.model.config.hidden_size, dtype=jnp.float32)
            return DeviceState(model_state, None, None, pooled)
        history = History(self.array(slots, self.vocab_size), self.array(slots, self.vocab_size, dtype=jnp.float32))
        return DeviceState(model_state, self.array(slots), history)

    def hidden(self, tokens: int) -> Any:
        return self.array(tokens, self.model.config.hidden_size, dtype=self.model.placement.dtype)

    def logits(self, rows: int) -> Any:
        """The shape of the logits, which are sharded by vocabulary and so padded to the mesh."""
        assert self.model.head
        shape = rows, self.model.head.linear.weight.shape[0]
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(self.mesh, None, "vocab"))

    def array(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        """The shape of an array that every device has whole."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.mesh))
