import pytest
from jax.sharding import AbstractMesh

from meshserve.sharding.dims import split, split_heads
from meshserve.sharding.mesh import TENSOR, build_mesh


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (56, 8), (32, 32), (7, 1), (28, 4)])
def test_every_query_head_sits_once_beside_its_kv_head(heads, kv_heads):
    for devices in range(1, 65):
        queries, keys = split_heads(AbstractMesh((devices,), (TENSOR,)), heads, kv_heads)
        assert len(queries.runs) == len(keys.runs) == devices
        assert [head for run in queries.runs for head in run] == list(range(heads))
        local_group, remainder = divmod(queries.width, keys.width)
        assert remainder == 0
        for query_run, key_run in zip(queries.runs, keys.runs, strict=True):
            assert len(query_run) <= queries.width
            for place, head in enumerate(query_run):
                assert key_run[place // local_group] == head // (heads // kv_heads)


@pytest.mark.parametrize("size", [1, 301, 32001, 128256])
def test_padding_leaves_every_index_in_its_place(size):
    for devices in range(1, 10):
        dim = split(AbstractMesh((devices,), (TENSOR,)), "vocab", size)
        assert sum(map(len, dim.runs)) == size
        assert all(run.start == shard * dim.width for shard, run in enumerate(dim.runs) if run)
        assert dim.size < size + 8 * devices


def test_too_large_a_mesh_is_refused():
    with pytest.raises(ValueError, match="tensor_parallel_size is 5, but JAX sees only 4 cpu"):
        build_mesh(5)
