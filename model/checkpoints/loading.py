"""Gives a declared model its weights, from a checkpoint or at random."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshserve.model.checkpoints.safetensors_files import SafetensorsFiles
from meshserve.model.layers.weight import Part, Weight

Model = TypeVar("Model", bound=nnx.Module)

_READERS = 4


def load_weights(
    model: Model, files: SafetensorsFiles, stored_name: Callable[[str], str], on_loaded: Callable[[jax.Array], Any]
) -> Model:
    """Every tensor is checked before any is read, and each device reads only its own slices."""
    weights = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, Weight))
    sources = [{stored_name(_part_name(path, part)): part for part in weight.parts} for path, weight in weights]
    for source in sources:
        for name, part in source.items():
            files.require(name, tuple(dim.stored_size for dim in part.dims))

    def load(declared: jax.ShapeDtypeStruct, source: dict[str, Part]) -> jax.Array:
        read_shard = functools.partial(_read_shard, files, source, declared)
        return jax.make_array_from_callback(declared.shape, declared.sharding, read_shard).block_until_ready()

    arrays = []
    with ThreadPoolExecutor(_READERS) as readers:
        for array in readers.map(load, jax.tree.leaves(model), sources):
            arrays.append(array)
            on_loaded(array)
    return jax.tree.unflatten(jax.tree.structure(model), arrays)


def random_weights(model: Model, seed: int) -> Model:
    """Made on the devices, for measuring speed without a checkpoint."""
    declared, structure = jax.tree.flatten(model)
    arrays = [
        _random_array(np.uint32((seed + number) % 2**32), leaf.shape, leaf.dtype, leaf.sharding)
        for number, leaf in enumerate(declared)
    ]
    return jax.tree.unflatten(structure, arrays)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _random_array(seed: jax.Array, shape: tuple[int, ...], dtype: np.dtype, placed: jax.NamedSharding) -> jax.Array:
    if len(shape) == 1:
        return jax.lax.with_sharding_constraint(jnp.ones(shape, dtype), placed)
    bound = shape[1] ** -0.5
    return jax.lax.with_sharding_constraint(
        jax.random.uniform(jax.random.key(seed), shape, dtype, -bound, bound), placed
    )


def _part_name(weight_path: jax.tree_util.KeyPath, part: Part) -> str:
    *parents, module, leaf = jax.tree_util.keystr(weight_path, simple=True, separator=".").split(".")
    return ".".join([*parents, part.module or module, leaf])


def _read_shard(
    files: SafetensorsFiles, source: dict[str, Part], declared: jax.ShapeDtypeStruct, index: Any
) -> np.ndarray:
    block = np.zeros(declared.sharding.shard_shape(declared.shape), declared.dtype)
    shard_numbers = [(span.start or 0) // width for span, width in zip(index, block.shape, strict=True)]
    first_row = 0
    for name, part in source.items():
        runs = [dim.runs[number] for dim, number in zip(part.dims, shard_numbers, strict=True)]
        if all(runs):
            target = tuple(slice(len(run)) for run in runs)
            block[first_row:][target] = files.read(name, tuple(slice(run.start, run.stop) for run in runs))
        first_row += part.dims[0].width
    return block
