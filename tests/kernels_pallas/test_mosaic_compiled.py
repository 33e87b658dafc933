"""The Mosaic GPU kernels compiled to machine code, with no GPU present. `pytest -s` prints what each one uses."""

import re
from dataclasses import asdict
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.mosaic import MosaicAttention
from meshserve.kernels_pallas.paged import KVPages, PagedRows, ScoreRule
from tests.gpu_targets import TARGETS, needs_cuda_compiler, run_in_subprocess

pytestmark = needs_cuda_compiler

# By head size: query heads, KV heads, page size, dtype and rule.
LAYERS = {
    64: (14, 2, 16, jnp.float16, ScoreRule(0.1)),
    96: (3, 1, 16, jnp.bfloat16, ScoreRule(0.1, window=2047)),
    128: (32, 8, 16, jnp.bfloat16, ScoreRule(0.1)),
    256: (16, 8, 64, jnp.bfloat16, ScoreRule(0.1, window=4096, soft_cap=50.0)),
}
# The A6000 and the L4 get the same code, so they share the head sizes between them.
HEAD_DIMS = {
    "h100": [64, 96, 128, 256],
    "a100": [64, 96, 128, 256],
    "a6000": [96, 128],
    "l4": [64, 256],
    "b200": [128],
    "rtx5090": [128],
}
PAGES, ROWS, TABLE_WIDTH, PREFILL_TOKENS = 16384, 512, 8192, 8192


def compile_layers(target_name, head_dim, step, layers=1):
    target = TARGETS[target_name]
    heads, kv_heads, page_size, dtype, rule = LAYERS[head_dim]
    mesh = Mesh(target.devices(), "tensor")
    array = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, PartitionSpec()))
    queries = array((ROWS if step == "decode" else PREFILL_TOKENS, heads, head_dim), dtype)
    pool = array((PAGES, kv_heads, page_size, head_dim), dtype)
    rows = PagedRows(*(array(shape, jnp.int32) for shape in ((ROWS, TABLE_WIDTH), (ROWS,), (ROWS + 1,))))
    attend = jax.jit(partial(getattr(MosaicAttention(target.card), step), rule=rule))

    def attend_in_turn(queries, caches, rows):
        for cache in caches:
            queries = attend(queries, cache, rows)
        return queries

    with target.compiling(mesh) as kernels:
        program = jax.jit(attend_in_turn).lower(queries, [KVPages(pool, pool)] * layers, rows).compile()
    return program, kernels


def kernel_usage(target_name, head_dims):
    attention, usage = MosaicAttention(TARGETS[target_name].card), []
    for head_dim in head_dims:
        for step, tiling in zip(("decode", "prefill"), attention.tilings(head_dim), strict=True):
            for kernel in compile_layers(target_name, head_dim, step)[1]:
                shared_kib = 0 if "merge" in kernel.name else tiling.shared_bytes(head_dim) >> 10
                usage.append({"head_dim": head_dim, **asdict(kernel), "shared_kib": shared_kib})
    return usage


def xla_operations(step, layers):
    program, _ = compile_layers("h100", 64, step, layers)
    entry = program.as_text().partition("\nENTRY")[2]
    return re.findall(r" (fusion|copy|transpose|while|conditional|sort|custom-call)\(", entry)


def xla_operations_by_depth():
    return {step: [xla_operations(step, layers) for layers in (1, 3)] for step in ("decode", "prefill")}


@pytest.mark.parametrize("target", HEAD_DIMS)
def test_kernels_compile_without_spills(target):
    kernels = run_in_subprocess(kernel_usage, target, HEAD_DIMS[target])

    assert len(kernels) == 3 * len(HEAD_DIMS[target])
    for kernel in kernels:
        print(target, kernel)
        assert kernel["spilled_bytes"] == 0
        assert not kernel["warnings"]
        if target == "h100" and "prefill" in kernel["name"]:
            # With fewer, the attending warpgroups would wait for ever for the registers they ask for.
            assert kernel["registers"] == 168


def test_a_layer_adds_only_its_kernels():
    """No copy of the cache, no control flow to break a CUDA graph, and one plan for all layers."""
    for one_layer, three_layers in run_in_subprocess(xla_operations_by_depth).values():
        assert set(three_layers) == {"fusion", "custom-call"}
        assert three_layers.count("fusion") == one_layer.count("fusion")
