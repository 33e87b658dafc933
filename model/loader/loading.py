"""Streams a checkpoint onto the mesh. Later weights are read while earlier ones are copied to their devices."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshserve.kernels_pallas.fp8.interface import quantize
from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import Box, shape_of
from meshserve.model.checkpoints.transfer import Target, bytes_to_read, start_copy
from meshserve.model.layers.linear import Linear
from meshserve.model.loader.sources import Source, StoredSlice

Model = TypeVar("Model", bound=nnx.Module)
# A shard's number along each axis.
_Shard = tuple[int, ...]

# The most that waits in host memory, unless a single weight is larger.
HOST_BYTES = 2 << 30
# A CPU device adopts an array that is aligned like this, instead of copying it.
_ALIGNMENT = 64


def load_weights(model: Model, sources: list[Source], readers: Readers, host_bytes: int = HOST_BYTES) -> Model:
    """Returns the declared model with its weights loaded. Reads only what this process's devices hold."""
    waiting = deque(map(_WeightLoad, sources))
    reading: deque[_WeightLoad] = deque()
    arrays: dict[str, jax.Array] = {}
    pack = packer(model)
    with readers.show_progress("Loading weights", sum(load.bytes_to_read for load in waiting)):
        while waiting or reading:
            while waiting and (not reading or sum(load.host_bytes for load in (*reading, waiting[0])) <= host_bytes):
                reading.append(waiting.popleft())
                reading[-1].start(readers)
            arrays |= pack(reading.popleft().wait(readers).to_devices())
    return with_arrays(model, arrays)


def read_weights(sources: list[Source], readers: Readers) -> Iterator[dict[str, jax.Array]]:
    """Reads every weight into host memory now. Each goes to its devices when the iterator reaches it."""
    loads = deque(map(_WeightLoad, sources))
    with readers.show_progress("Reading weights", sum(load.bytes_to_read for load in loads)):
        for load in loads:
            load.start(readers)
        for load in loads:
            load.wait(readers).require_finite()
    return (loads.popleft().to_devices() for _ in sources)


def packer(model: nnx.Module) -> Callable[[dict[str, jax.Array]], dict[str, jax.Array]]:
    """Returns a function that packs arrays, given by their paths in the model, for their layers' matmuls."""
    modules = nnx.iter_modules(model)
    layers = {".".join(map(str, path)): layer for path, layer in modules if isinstance(layer, Linear)}

    def pack_one(path: str, array: jax.Array) -> jax.Array:
        module, _, attribute = path.rpartition(".")
        return layers[module].packed(attribute, array) if module in layers else array

    def pack(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return jax.block_until_ready({path: pack_one(path, array) for path, array in arrays.items()})

    return pack


def arrays_of(model: nnx.Module) -> dict[str, jax.Array]:
    return {_dotted(path): array for path, array in jax.tree.leaves_with_path(model)}


def with_arrays(model: Model, arrays: dict[str, jax.Array]) -> Model:
    return jax.tree.map_with_path(lambda path, _: arrays[_dotted(path)], model)


def _dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")


class _WeightLoad:
    """The load of one weight: read into a host buffer for each shard, then copied to the devices."""

    def __init__(self, source: Source) -> None:
        self._source = source
        declared = source.declared
        # A weight is quantized from the numbers that were stored, with no cast between.
        self._dtype = source.slices[0].tensor.dtype if source.quantize_to else declared.dtype
        self._block_shape = declared.sharding.shard_shape(declared.shape)
        self._devices: dict[_Shard, list[jax.Device]] = defaultdict(list)
        for device, index in declared.sharding.addressable_devices_indices_map(declared.shape).items():
            shard = tuple((span.start or 0) // width for span, width in zip(index, self._block_shape, strict=True))
            self._devices[shard].append(device)
        self.host_bytes = len(self._devices) * math.prod(self._block_shape) * self._dtype.itemsize
        self.bytes_to_read = sum(
            bytes_to_read(stored.tensor, [box for _, box in self._boxes(stored)]) for stored in source.slices
        )

    def start(self, readers: Readers) -> None:
        self._blocks = dict(
            zip(self._devices, _aligned_zeros(len(self._devices), self._block_shape, self._dtype), strict=True)
        )
        self._copies = []
        # By shard of the first axis.
        first_rows = [0] * len(self._source.slices[0].dims[0].runs)
        for stored in self._source.slices:
            targets = [
                Target(box, self._blocks[shard][first_rows[shard[0]] :][tuple(map(slice, shape_of(box)))])
                for shard, box in self._boxes(stored)
            ]
            self._copies += start_copy(stored.tensor, targets, readers)
            first_rows = [row + stored.dims[0].width_on(shard) for shard, row in enumerate(first_rows)]

    def wait(self, readers: Readers) -> Self:
        for copy in self._copies:
            readers.wait(copy)
        return self

    def require_finite(self) -> None:
        if not all(np.isfinite(block).all() for block in self._blocks.values()):
            names = " or ".join(stored.name for stored in self._source.slices[:3])
            raise ValueError(f"{names} has numbers that are not finite in {self._dtype}")

    def to_devices(self) -> dict[str, jax.Array]:
        path = self._source.path
        declared = self._source.declared
        shards = [
            jax.device_put(block, device) for shard, block in self._blocks.items() for device in self._devices[shard]
        ]
        array = jax.make_array_from_single_device_arrays(declared.shape, declared.sharding, shards)
        if not self._source.quantize_to:
            return {path: array.block_until_ready()}
        weight, scale = _quantize(array, declared.sharding, len(self._source.slices[0].dims[1].runs))
        return jax.block_until_ready({path: weight, f"{path}_scale": scale})

    def _boxes(self, stored: StoredSlice) -> Iterator[tuple[_Shard, Box]]:
        for shard in self._devices:
            if all(box := tuple(dim.runs[number] for dim, number in zip(stored.dims, shard, strict=True))):
                yield shard, box


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(weight: jax.Array, sharding: jax.NamedSharding, column_shards: int) -> tuple[jax.Array, jax.Array]:
    """Quantizes on the devices, where a row's scale covers all its shards, so every mesh gets the same result."""
    rounded, scale = quantize(weight)
    return jax.lax.with_sharding_constraint((rounded, jnp.tile(scale, (1, column_shards))), sharding)


def _aligned_zeros(count: int, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
    """Returns aligned buffers, cut from one allocation so that more of it gets huge pages."""
    size = math.prod(shape) * dtype.itemsize
    stride = size + -size % _ALIGNMENT
    memory = np.zeros(count * stride + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :]
    return [aligned[i * stride :][:size].view(dtype).reshape(shape) for i in range(count)]
