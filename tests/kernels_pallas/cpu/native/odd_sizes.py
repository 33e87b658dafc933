"""Runs every native kernel at sizes that end partway through its tiles, and prints the name of the instruction set.

    python -m tests.kernels_pallas.cpu.native.odd_sizes [LIBRARY]

A process can use only one instruction set and one build of the library, so this is a program of its own.
"""

import functools
import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.cases import marked_case, random_store_case, store_error
from meshserve.kernels_pallas.attention.interface import AttentionParams
from meshserve.kernels_pallas.cpu.native import library
from meshserve.kernels_pallas.cpu.native.attention import NativeAttention
from meshserve.kernels_pallas.cpu.native.four_bit import NativeFourBitMatmul
from meshserve.kernels_pallas.cpu.native.matmul import NativeMatmul
from meshserve.kernels_pallas.cpu.native.memory import lazy_zeros
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.grouped.cases import grouped_error, random_grouped_case
from meshserve.kernels_pallas.packed_matmul import LORA_ALIGNMENT, PackedLoRA
from meshserve.kernels_pallas.self_check.four_bit import FourBitShape, four_bit_checks
from meshserve.kernels_pallas.self_check.native import pack_and_multiply
from meshserve.sharding.mesh import build_mesh, sharding

MATMUL = NativeMatmul("native")
ATTENTION = NativeAttention("native")
DTYPES = jnp.float32, jnp.bfloat16, jnp.float16, FP8
# Every height of a tile, an empty group, and more rows than a block holds.
GROUP_SIZES = [*range(14), 97, 200]
# A weight's shape, and that of its scales if it is FP8.
WEIGHTS = [((1, 1), (1, 1)), ((33, 7), (33, 1)), ((70, 615), (10, 3)), ((64, 300), (1, 1))]
# Heads, KV heads, the head's size, the page's size and the parameters.
HEADS = [
    (1, 1, 2, 16, AttentionParams(1.0)),
    (13, 1, 40, 32, AttentionParams(0.2, window=5, bidirectional_images=True)),
    (6, 2, 64, 16, AttentionParams(0.1, window=150, soft_cap=2)),
    (4, 2, 96, 64, AttentionParams(0.1, has_sinks=True, bidirectional_images=True)),
]


def check_matmul(dtype, weight, scale):
    case = random_grouped_case(GROUP_SIZES, weight, *((scale, jnp.float32) if dtype == FP8 else (None, dtype)))
    case = case._replace(x=case.x.astype(np.float32))
    assert grouped_error(case, jax.jit(functools.partial(pack_and_multiply, MATMUL))(*case)) < 1e-5, (dtype, weight)


def check_bfloat16_inputs():
    """Some CPUs multiply these in pairs."""
    case = random_grouped_case(GROUP_SIZES, (96, 302), None, jnp.bfloat16)
    multiply = jax.jit(functools.partial(pack_and_multiply, MATMUL))
    np.testing.assert_allclose(
        multiply(*case).astype(np.float32), multiply(case.x.astype(np.float32), *case[1:]), rtol=2**-8, atol=1e-3
    )


def check_four_bit(group_size, scale_type, has_zero_points, is_fp4):
    for experts in (None, 5):
        kind = group_size, scale_type, has_zero_points, is_fp4
        shape = FourBitShape(96, 3 * group_size, *kind, np.float32, 30, experts, expert_parallel=True)
        assert max(check.measure() for check in four_bit_checks(NativeFourBitMatmul("native"), shape)) < 1e-5, kind


def check_lora(widths, inputs, rank, rows):
    rng = np.random.default_rng(0)
    slots = 3
    x, weight, a, b = (
        rng.normal(size=shape).astype(np.float32)
        for shape in (
            (rows, inputs),
            (sum(widths), inputs),
            (slots, cdiv(len(widths) * rank, LORA_ALIGNMENT) * LORA_ALIGNMENT, inputs),
            (slots, cdiv(sum(widths), LORA_ALIGNMENT) * LORA_ALIGNMENT, rank),
        )
    )
    slot_ids = rng.integers(-1, slots + 1, rows, np.int32)

    @jax.jit
    def multiply(x, weight, a, b, slot_ids):
        lora = PackedLoRA(*(MATMUL.pack(each.reshape(-1, each.shape[2]), slots).reshape(each.shape) for each in (a, b)))
        return MATMUL.dense_with_lora(x, MATMUL.pack(weight, 1), None, lora, slot_ids, widths=widths, dtype=x.dtype)

    expected = x @ weight.T
    for slot, (number, end) in itertools.product(range(slots), enumerate(np.cumsum(widths))):
        outputs = slice(end - widths[number], end)
        low_rank = x[slot_ids == slot] @ a[slot, number * rank :][:rank].T
        expected[slot_ids == slot, outputs] += low_rank @ b[slot, outputs].T
    np.testing.assert_allclose(multiply(x, weight, a, b, slot_ids), expected, rtol=1e-4, atol=1e-3)


def check_zeros(size):
    for _ in range(2):
        zeros = lazy_zeros((size,), jnp.float32, sharding(build_mesh(1)))
        assert not np.asarray(zeros).any()
        # Leaves dirty memory for the next.
        (zeros + 1).block_until_ready()


def attention_by_numpy(case, params, sinks=None, lookaheads=None):
    queries, keys, values = (np.asarray(array, np.float32) for array in (case.queries, *case.cache))
    page_table, context_lens, starts = map(np.asarray, case.rows)
    group = queries.shape[1] // keys.shape[1]
    outputs = np.zeros_like(queries)
    for pages, length, start, end in zip(page_table, context_lens, starts, starts[1:], strict=False):
        if start == end:
            continue
        own_keys, own_values = (np.hstack(pool[pages])[:, :length].repeat(group, axis=0) for pool in (keys, values))
        scores = params.scale * queries[start:end].swapaxes(0, 1).astype(np.float64) @ own_keys.mT
        if params.soft_cap:
            scores = params.soft_cap * np.tanh(scores / params.soft_cap)
        distance = np.arange(length - (end - start), length)[:, None] - np.arange(length)
        ahead = 0 if lookaheads is None else lookaheads[start:end, None]
        weights = np.exp(scores) * ((distance >= -ahead) & (distance < (params.window or length)))
        totals = weights.sum(axis=2, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
        outputs[start:end] = (weights / totals @ own_values).swapaxes(0, 1)
    return outputs


def check_attention(dtype, heads, kv_heads, head_dim, page_size, params):
    layout = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    layout |= {"dtype": jnp.float32, "cache_dtype": dtype}
    steps = {
        ATTENTION.decode: marked_case([1, 16, 17, 128, 129, 301, 0], params=params, **layout),
        ATTENTION.prefill: marked_case([300, 37, 2, 131, 0], [19, 37, 2, 1, 0], params=params, tokens=61, **layout),
    }
    for step, case in steps.items():
        extras = {"sinks": np.linspace(-2, 6, heads, dtype=np.float32)} if params.has_sinks else {}
        if params.bidirectional_images and step == ATTENTION.prefill:
            extras["lookaheads"] = np.int32([*[0] * 21, *range(34, -1, -1), *[0] * 5])
        outputs = jax.jit(functools.partial(step, params=params))(*case, **extras)
        np.testing.assert_allclose(outputs, attention_by_numpy(case, params, **extras), rtol=1e-4, atol=1e-3)
    store = random_store_case(11, max(head_dim // 4 * 2, 2), **layout) if head_dim > 2 else None
    assert not store or store_error(store, jax.jit(ATTENTION.store)(*store)) == 0


def main():
    if sys.argv[1:]:
        library.PATH = Path(sys.argv[1])
    name = library.load()
    for dtype, weight in itertools.product(DTYPES, WEIGHTS):
        check_matmul(dtype, *weight)
    for dtype, heads in itertools.product(DTYPES, HEADS):
        check_attention(dtype, *heads)
    check_four_bit(8, np.float16, has_zero_points=True, is_fp4=False)
    check_four_bit(32, np.uint8, has_zero_points=False, is_fp4=True)
    check_bfloat16_inputs()
    check_lora([1], inputs=1, rank=1, rows=1)
    check_lora([45, 3, 70], inputs=51, rank=13, rows=131)
    check_zeros(3)
    check_zeros(2_000_003)
    print(name)


if __name__ == "__main__":
    main()
