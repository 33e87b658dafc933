"""One pipeline stage on this process's devices. Nothing here waits for them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from meshserve.kernels_pallas.cpu.native.memory import lazy_zeros
from meshserve.model.loader.loading import arrays_of, packer, with_arrays
from meshserve.model.loader.lora import with_loras
from meshserve.model.text.decoder import Decoder
from meshserve.model.text.draft_head import DraftNetwork
from meshserve.serving.constraints.masks import allowing_all
from meshserve.serving.engine.interface import PageFormat
from meshserve.serving.engine.worker import page_copies
from meshserve.serving.engine.worker.adapters import LoRASlots
from meshserve.serving.engine.worker.buckets import Buckets
from meshserve.serving.engine.worker.programs import Program, ProgramKey, compile_all, compile_one
from meshserve.serving.engine.worker.shapes import DeviceState, StageSpec
from meshserve.serving.protocol.step_inputs import DraftInput, ForwardInput, LogitsBatch, SamplerOutput, SlotSetup
from meshserve.serving.util.progress import COMPILING, Progress
from meshserve.sharding.mesh import sharding


class Worker:
    """Holds a stage's weights, KV cache and compiled programs, and runs the programs on a step's inputs."""

    def __init__(self, model: Decoder, spec: StageSpec, progress: Progress) -> None:
        self.programs: dict[ProgramKey, Program] = {}
        self._spec = spec
        self._progress = progress
        self._model = model
        self._adapters = LoRASlots(model, spec.capacity)
        self._flatten_weights()
        shapes = spec.state
        # The KV cache is only shapes until `allocate_cache`.
        self._model_state = _zeros(shapes.model._replace(caches=[]))._replace(caches=shapes.model.caches)
        self._last_tokens = _zeros(shapes.last_tokens)
        self._history = _zeros(shapes.history)
        self._pooled = _zeros(shapes.pooled)
        # By size, masks that allow everything, which stay on the devices.
        self._no_masks: dict[int, Array] = {}

    @property
    def state(self) -> DeviceState:
        return DeviceState(self._model_state, self._last_tokens, self._history, self._pooled)

    def program(self, name: str, size: int | None = None) -> Program:
        """Returns a program, which is compiled at its first use."""
        if (name, size) not in self.programs:
            with self._progress.during(COMPILING):
                self.programs[name, size] = compile_one(self._spec, name, size)
        return self.programs[name, size]

    def warm_up(self, buckets: Buckets) -> None:
        self.programs = compile_all(self._spec, buckets)

    def allocate_cache(self) -> None:
        zeros = _lazy_zeros if self._spec.capacity.native_kernels else _zeros
        self._model_state = self._model_state._replace(caches=zeros(self._spec.state.model.caches))

    def forward(self, inputs: ForwardInput, incoming: Array | None) -> Array:
        """Takes the hidden states of the stage before, and gives its own. The last gives only something to wait for."""
        for slot, adapter in inputs.adapters.items():
            self._adapters.write(slot, adapter.layers)
        if inputs.adapters:
            self._flatten_weights()
        for setup in inputs.setups:
            self._set_up_slot(setup)
        for batch in inputs.tiles if self._spec.model.is_first else ():
            encode = self.program("encode", len(batch.slots))
            features = encode(self._model_state.features, self._vision_weights, *batch)
            self._model_state = self._model_state._replace(features=features)
        source = self._last_tokens if incoming is None else incoming
        forward = self.program(inputs.step, inputs.size)
        self._model_state, output = forward(self._model_state, self.weights, source, inputs.packed)
        # Pallas's interpreter runs programs of its own, which would wait forever behind any queued after this one.
        return output.block_until_ready() if self._spec.attention.interpreted else output

    def sample(self, batch: LogitsBatch) -> SamplerOutput:
        """Computes logits from the last forward pass, and from them tokens and logprobs."""
        size = batch.rows.shape[1]
        self._last_tokens, token_ids, logits = self.program("compute_logits", size)(
            self._last_tokens, self._head_weights, self._model_state.hidden, batch.rows
        )
        if batch.token_ids is not None:
            token_ids = batch.token_ids
        elif batch.settings is not None:
            masks = self._allowing_all(size) if batch.masks is None else batch.masks
            (self._last_tokens, self._history), token_ids = self.program("sample", size)(
                (self._last_tokens, self._history), logits, batch.settings, masks
            )
        logprobs = self.program("logprobs", size)(logits, token_ids) if batch.wants_logprobs else ()
        return SamplerOutput(token_ids, [*logprobs])

    def pool(self, size: int, rows: np.ndarray) -> SamplerOutput:
        """Pools the last forward pass, which had this size."""
        hidden = self._model_state.hidden
        vectors, self._pooled = self.program("pool", size)(self._pooled, self._head_weights, hidden, rows)
        return SamplerOutput(None, [], vectors)

    def run_draft_head(
        self, inputs: ForwardInput, next_token_ids: Any, sampled: tuple[LogitsBatch, SamplerOutput] | None
    ) -> None:
        """Runs the speculation head on the last forward pass, which had these inputs, once it has been sampled."""
        if sampled:
            batch, output = sampled
            fill_in = self.program("next_tokens", batch.rows.shape[1])
            next_token_ids = fill_in(next_token_ids, batch.rows, output.token_ids)
        state = self._model_state
        table = state.page_tables[self._spec.capacity.full_group]
        cache, head_states = self.program(f"head_{inputs.step}", inputs.size)(
            (state.caches[-1], state.head_states),
            self._draft_weights,
            state.head_inputs,
            table,
            inputs.packed,
            next_token_ids,
        )
        self._model_state = state._replace(caches=[*state.caches[:-1], cache], head_states=head_states)

    def draft(self, inputs: DraftInput) -> SamplerOutput:
        state = self._model_state
        table = state.page_tables[self._spec.capacity.full_group]
        program = self.program("draft", len(inputs.settings))
        cache, token_ids = program(state.caches[-1], self._draft_weights, state.head_states, table, *inputs)
        self._model_state = state._replace(caches=[*state.caches[:-1], cache])
        return SamplerOutput(token_ids, [])

    def read_pages(self, pages: np.ndarray) -> list[Array]:
        return self.program("read_pages")(self._model_state.caches, pages)

    def stage_pages(self, contents: list[np.ndarray]) -> list[Array]:
        """Copies pages' contents to the devices. Any thread may call it."""
        return [
            jax.make_array_from_callback(shape.shape, shape.sharding, array.__getitem__)
            for array, shape in zip(contents, page_copies.contents_shapes(self._spec), strict=True)
        ]

    def write_pages(self, pages: np.ndarray, staged: list[Array]) -> None:
        caches = self.program("write_pages")(self._model_state.caches, pages, staged)
        self._model_state = self._model_state._replace(caches=caches)

    def page_format(self, model_digest: str) -> PageFormat:
        return page_copies.page_format(self._spec, model_digest)

    def replace_weights(self, new: Iterable[dict[str, Array]]) -> None:
        """Swaps in new weights one at a time, so that the devices never hold the model twice."""
        arrays = arrays_of(self._model)
        old_dtypes = [array.dtype for array in arrays.values()]
        for path, array in (item for placed in map(packer(self._model), new) for item in placed.items()):
            arrays[path].delete()
            arrays[path] = array
        self._model = with_arrays(self._model, arrays)
        self._flatten_weights()
        if [array.dtype for array in arrays.values()] != old_dtypes:
            spec = self._spec
            declared = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), self._model)
            self._spec = StageSpec.of(declared, spec.attention, spec.capacity, spec.max_logprobs)
            self.programs = {}

    def run_with_model(self, function: Callable[[Decoder], None]) -> None:
        """Gives a function the model. On a GPU the cache has all the spare memory, so it is given up meanwhile."""
        for pool in jax.tree.leaves(self._model_state.caches):
            pool.delete()
        function(self._model)
        self.allocate_cache()

    def close(self) -> None:
        for array in jax.tree.leaves((self.weights, self.state, self._no_masks)):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.delete()

    def _flatten_weights(self) -> None:
        model = with_loras(self._model, self._adapters.loras)
        self.weights = jax.tree.leaves(model)
        self._head_weights = jax.tree.leaves(model.pooler or model.head)
        self._vision_weights = jax.tree.leaves(model.vision)
        self._draft_weights = jax.tree.leaves(model.draft_head and DraftNetwork(model))

    def _set_up_slot(self, setup: SlotSetup) -> None:
        slot = np.int32(setup.slot)
        if setup.pages:
            tables = self._model_state.page_tables
            rows = [np.pad(pages, (0, tables[0].shape[1] - len(pages))) for pages in setup.pages]
            tables = self.program("set_pages")(tables, slot, *rows)
            self._model_state = self._model_state._replace(page_tables=tables)
        if setup.history and self._spec.model.is_last:
            self._history = self.program("set_history")(self._history, slot, *setup.history)

    def _allowing_all(self, size: int) -> Array:
        if size not in self._no_masks:
            masks = allowing_all(size, self._spec.vocab_size)
            placed = sharding(self._spec.mesh)
            self._no_masks[size] = jax.make_array_from_callback(masks.shape, placed, masks.__getitem__)
        return self._no_masks[size]


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), shapes)


def _lazy_zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: lazy_zeros(leaf.shape, leaf.dtype, leaf.sharding), shapes)
