"""A deep model's step on a CPU, as a few calls of one program that holds a few layers.

Compiling, and even reading the compilation cache, take time in proportion to the layers in a program. A GPU must pay
that to run a step as one graph. A CPU loses only some microseconds a call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered
from jaxtyping import Array

from meshserve.model.layers.cache_spec import LayerCache
from meshserve.model.text.decoder import Decoder, LayerInputs, Route, run_layers
from meshserve.serving.engine.worker.forward import after_layers, before_layers, input_shapes
from meshserve.serving.engine.worker.lowering import lower
from meshserve.serving.engine.worker.shapes import ModelState, StageSpec
from meshserve.sharding.mesh import platform, sharding

SEGMENT_LAYERS = 6


def is_segmented(model: Decoder) -> bool:
    return platform(model.placement.mesh) == "cpu" and len(model.span) > SEGMENT_LAYERS


class _Segment(NamedTuple):
    program: Compiled
    # Indices into the model's weights, the cache's pools and groups, and the stage's layers.
    weights: list[int]
    pools: list[int]
    groups: list[int]
    layers: slice


class SegmentedForward:
    """The forward pass of a prefill or decode step, called as its single program would be."""

    def __init__(self, compile: Callable[[Lowered], Compiled], spec: StageSpec, name: str, size: int) -> None:
        model = spec.model
        state = spec.state.model
        source, packed = input_shapes(spec, name, size)
        leaves, structure = jax.tree.flatten(model)
        numbered = jax.tree.unflatten(structure, range(len(leaves)))
        self._end_weights = jax.tree.leaves([numbered.embedders, numbered.norm])
        ends = [leaves[number] for number in self._end_weights]
        bare = state._replace(caches=[])

        def with_ends(weights: list[Array]) -> Decoder:
            given = dict(zip(self._end_weights, weights, strict=True))
            return jax.tree.unflatten(structure, [given.get(number) for number in range(len(leaves))])

        def enter(
            state: ModelState, weights: list[Array], source: Array, packed: Array
        ) -> tuple[ModelState, LayerInputs]:
            return before_layers(spec, name, size, state, with_ends(weights), source, packed)

        def leave(state: ModelState, weights: list[Array], x: Array, tapped: list[Array]) -> tuple[ModelState, Array]:
            return after_layers(state, with_ends(weights), x, tapped)

        whole = sharding(model.placement.mesh)
        entering = jax.jit(enter, donate_argnums=0, out_shardings=whole).lower(bare, ends, source, packed)
        inputs = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=whole), entering.out_info[1])
        self._enter = compile(entering)
        leaving = jax.jit(leave, donate_argnums=0, out_shardings=whole)
        self._leave = compile(leaving.lower(bare, ends, inputs.x, [inputs.x] * len(model.tapped_layers)))

        self._segments: list[_Segment] = []
        programs: dict[object, Compiled] = {}
        length = _segment_length(model)
        for part in (slice(first, first + length) for first in range(0, len(model.span), length)):
            routes = model.routes[part]
            # Numbered as they come, so that segments which differ only in their pools and groups are alike.
            pools = list(dict.fromkeys(route.place.pool for route in routes))
            groups = list(dict.fromkeys(route.place.group for route in routes))
            own_routes = tuple(
                Route(place._replace(pool=pools.index(place.pool), group=groups.index(place.group)), rope, is_tapped)
                for place, rope, is_tapped in routes
            )
            weights, layers = jax.tree.flatten(model.own_layers[part])
            own_pools = [state.caches[pool] for pool in pools]
            own_inputs = _inputs_for(inputs, inputs.x, groups, part)
            if (kind := (layers, tuple(weights), own_routes, jax.tree.structure(own_inputs))) not in programs:
                run = _runner(name, layers, own_routes)
                gives = own_pools, inputs.x, [inputs.x for route in routes if route.is_tapped]
                programs[kind] = compile(lower(run, own_pools, weights, own_inputs, gives=gives))
            self._segments.append(
                _Segment(programs[kind], jax.tree.leaves(numbered.own_layers[part]), pools, groups, part)
            )

    def __call__(self, state: ModelState, weights: list[Array], source: Any, packed: Any) -> tuple[ModelState, Array]:
        caches = list(state.caches)
        ends = [weights[number] for number in self._end_weights]
        state, inputs = self._enter(state._replace(caches=[]), ends, source, packed)
        x = inputs.x
        tapped = []
        for program, numbers, pools, groups, part in self._segments:
            own_inputs = _inputs_for(inputs, x, groups, part)
            own_weights = [weights[number] for number in numbers]
            updated, x, own_tapped = program([caches[pool] for pool in pools], own_weights, own_inputs)
            tapped += own_tapped
            for pool, pages in zip(pools, updated, strict=True):
                caches[pool] = pages
        state, output = self._leave(state, ends, x, tapped)
        return state._replace(caches=caches), output


def _segment_length(model: Decoder) -> int:
    """The usual length, or the nearest at which the kinds of layer repeat, so that most segments are alike."""
    kinds = [model.config.layers[number] for number in model.span]
    lengths = [SEGMENT_LAYERS + change for change in (0, -1, 1, -2, 2) if SEGMENT_LAYERS + change > 0]
    return next((length for length in lengths if kinds[length : 2 * length] == kinds[:length]), SEGMENT_LAYERS)


def _inputs_for(inputs: LayerInputs, x: Array, groups: list[int], layers: slice) -> LayerInputs:
    return LayerInputs(x, inputs.rotations, [inputs.batches[group] for group in groups], inputs.extras[layers])


def _runner(name: str, layers: Any, routes: tuple[Route, ...]) -> Callable[..., Any]:
    """A function that runs one segment's layers."""

    def run(pools: list[LayerCache], weights: list[Array], inputs: LayerInputs) -> tuple[Any, ...]:
        x, pools, tapped = run_layers(jax.tree.unflatten(layers, weights), routes, pools, inputs)
        return pools, x, tapped

    run.__name__ = name
    return run
