"""The mesh, and the one table that says which logical axis is split over which of its axes."""

from collections.abc import Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from meshserve.sharding.layout import Layout

TENSOR = "tensor"

MESH_AXIS: dict[str | None, str | None] = {
    "heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "hidden": None,
    "whole": None,
    None: None,
}


def build_mesh(tensor_parallel_size: int, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    if tensor_parallel_size > len(devices):
        raise ValueError(
            f"tensor_parallel_size is {tensor_parallel_size}, "
            f"but JAX sees only {len(devices)} {devices[0].platform} device(s)"
        )
    return Mesh(np.array(devices[:tensor_parallel_size]), (TENSOR,))


def stage_meshes(layout: Layout) -> list[Mesh]:
    """The mesh of each pipeline stage of this process's replica."""
    if layout.stages == 1 and layout.rank_devices == layout.tensor:
        return [build_mesh(layout.tensor)]
    if (found := jax.local_device_count()) < layout.rank_devices:
        raise ValueError(
            f"tensor_parallel_size and pipeline_parallel_size take {layout.rank_devices} device(s) of this host, "
            f"but JAX sees only {found} {jax.default_backend()} device(s)"
        )
    devices = [
        device for index in range(jax.process_count()) for device in jax.local_devices(index)[: layout.rank_devices]
    ]
    return [build_mesh(layout.tensor, devices[stage * layout.tensor :]) for stage in range(layout.stages)]


def abstract_mesh(tensor_parallel_size: int) -> Mesh:
    """A mesh with no devices, on which a model can be declared and measured but not run."""
    return cast(Mesh, AbstractMesh((tensor_parallel_size,), (TENSOR,)))


def partition(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(MESH_AXIS[axis] for axis in axes))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """How an array with these logical axes lies on the mesh. With none, every device has all of it."""
    return NamedSharding(mesh, partition(*axes))


def shard_count(mesh: Mesh, axis: str) -> int:
    mesh_axis = MESH_AXIS[axis]
    return mesh.shape[mesh_axis] if mesh_axis else 1


def all_reduce(x: jax.Array, axis: str | None) -> jax.Array:
    """Within `shard_map`, sums over the shards of a logical axis. XLA's CPU backend would run a sum of one too."""
    mesh_axis = MESH_AXIS[axis]
    return jax.lax.psum(x, mesh_axis) if mesh_axis and jax.lax.axis_size(mesh_axis) > 1 else x


def shard_index(axis: str) -> jax.Array:
    """Within `shard_map`, which shard of a logical axis this device has."""
    return jax.lax.axis_index(MESH_AXIS[axis])


def platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform
