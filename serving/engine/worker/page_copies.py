"""The programs that copy KV pages out of the cache and into it, and the form of a page on any mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Lowered
from jaxtyping import Array

from meshserve.model.layers.cache_layout import CacheLayout
from meshserve.model.layers.cache_spec import FullKV, LayerCache
from meshserve.serving.engine.interface import HeadOrder, PageFormat
from meshserve.serving.engine.worker.lowering import lower
from meshserve.serving.engine.worker.shapes import StageSpec
from meshserve.sharding.mesh import sharding


def lower_read_pages(spec: StageSpec) -> Lowered:
    def read_pages(caches: list[LayerCache], pages: Array) -> list[Array]:
        return [jnp.stack([pool[pages] for pool in pools], axis=1) for pools in _by_model(spec, caches)]

    placed = [shape.sharding for shape in contents_shapes(spec)]
    return jax.jit(read_pages, out_shardings=placed).lower(spec.state.model.caches, _pages(spec))


def lower_write_pages(spec: StageSpec) -> Lowered:
    def write_pages(caches: list[LayerCache], pages: Array, contents: list[Array]) -> list[LayerCache]:
        written = [
            pool.at[pages].set(stacked[:, number], mode="drop")
            for pools, stacked in zip(_by_model(spec, caches), contents, strict=True)
            for number, pool in enumerate(pools)
        ]
        return jax.tree.unflatten(jax.tree.structure(caches), written)

    caches = spec.state.model.caches
    return lower(write_pages, caches, _pages(spec), contents_shapes(spec), gives=caches)


def contents_shapes(spec: StageSpec) -> list[Any]:
    """The shapes of one copy's contents. Where a replica has several processes, each needs all of them."""
    shapes = []
    for pools in _by_model(spec, spec.state.model.caches):
        shape = spec.capacity.copied_pages, len(pools), *pools[0].shape[1:]
        by_head = jax.NamedSharding(spec.mesh, jax.P(None, *pools[0].sharding.spec))
        placed = sharding(spec.mesh) if spec.mesh.is_multi_process else by_head
        shapes.append(jax.ShapeDtypeStruct(shape, pools[0].dtype, sharding=placed))
    return shapes


def page_format(spec: StageSpec, model_digest: str) -> PageFormat:
    head = spec.model.draft_head
    layouts = [spec.model.cache_layout, *([head.cache_layout] if head else [])]
    shapes = contents_shapes(spec)
    orders = [_head_order(layout, shape.shape[2]) for layout, shape in zip(layouts, shapes, strict=True)]
    sizes = [(shape.shape[1], len(order.stored), *shape.shape[3:]) for shape, order in zip(shapes, orders, strict=True)]
    name = f"the weights and config {model_digest}, in {shapes[0].dtype} blocks of {sizes}"
    name += f", with windows {spec.capacity.windows}"
    if not spec.model.cache_layout.is_uniform:
        name += f", on {spec.mesh.size} device(s)"
    return PageFormat(name, orders, sum(shape.size * shape.dtype.itemsize for shape in shapes) // len(_pages(spec)))


def _head_order(layout: CacheLayout, held: int) -> HeadOrder:
    spec = layout.pools[0]
    if not (layout.is_uniform and isinstance(spec, FullKV)):
        return HeadOrder(np.arange(held), np.arange(held))
    heads = spec.kv_heads
    # Padding gets a copy of the first head, which nothing reads.
    padded = [head for run in heads.runs for head in [*run, *[-1] * (heads.width - len(run))]]
    return HeadOrder(np.array([padded.index(head) for head in range(heads.stored_size)]), np.maximum(padded, 0))


def _by_model(spec: StageSpec, caches: list[LayerCache]) -> list[list[Any]]:
    """The model's pools, and apart from them a speculation head's, which may have another shape."""
    parts = [caches[:-1], caches[-1:]] if spec.model.draft_head else [caches]
    return [jax.tree.leaves(part) for part in parts]


def _pages(spec: StageSpec) -> Any:
    return spec.array(spec.capacity.copied_pages)
