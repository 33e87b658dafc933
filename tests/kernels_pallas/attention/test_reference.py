"""Paged attention in plain XLA, against attention written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshserve.kernels_pallas.attention import xla_gpu
from meshserve.kernels_pallas.attention.cases import random_case
from meshserve.kernels_pallas.attention.interface import AttentionParams, PagedRows
from meshserve.kernels_pallas.attention.reference import XlaAttention, attend
from meshserve.kernels_pallas.attention.xla_gpu import GpuXlaAttention
from meshserve.kernels_pallas.runs import ITERATION_BYTES

PLAIN = AttentionParams(0.25)
WINDOWED = AttentionParams(1.0, window=70, soft_cap=2.0)
# With so little memory, the GPU path takes iterations of every size.
BACKENDS = [XlaAttention(), GpuXlaAttention(iteration_bytes=350_000)]


def ragged_case(**types):
    context_lens = [300, 1, 150, 90, 601, 2, 0]
    return random_case(context_lens, [1, 1, 150, 1, 65, 2, 0], heads=6, kv_heads=2, head_dim=16, tokens=256, **types)


def textbook_attention(case, params, sinks=None, lookaheads=None):
    queries, (keys, values), (page_table, context_lens, query_starts) = jax.tree.map(np.asarray, case)
    group = queries.shape[1] // keys.shape[1]
    out = np.zeros(queries.shape)
    for row, length in enumerate(context_lens):
        for token in range(query_starts[row], query_starts[row + 1]):
            end = length - (query_starts[row + 1] - 1 - token)
            seen = np.arange(
                max(0, end - (params.window or end)), end + (0 if lookaheads is None else lookaheads[token])
            )
            page = page_table[row, seen // keys.shape[2]]
            offset = seen % keys.shape[2]
            k, v = (pool[page, :, offset].astype(np.float64).repeat(group, axis=1) for pool in (keys, values))
            scores = np.einsum("hd,khd->hk", queries[token], k) * params.scale
            if params.soft_cap:
                scores = params.soft_cap * np.tanh(scores / params.soft_cap)
            weights = np.exp(scores)
            totals = weights.sum(axis=1) + (0 if sinks is None else np.exp(sinks))
            out[token] = np.einsum("hk,khd->hd", weights / totals[:, None], v)
    return out[..., : params.latent_size]


@pytest.mark.parametrize(("context_lens", "params"), [([700], WINDOWED), ([1, 64, 65, 1100, 17, 0, 0], PLAIN)])
@pytest.mark.parametrize("attention", BACKENDS, ids=["cpu", "gpu"])
def test_decode_equals_the_textbook(attention, context_lens, params):
    case = random_case(context_lens, heads=6, kv_heads=2, head_dim=16, dtype=np.float32)
    got = jax.jit(attention.decode, static_argnums=3)(*case, params)
    np.testing.assert_allclose(got, textbook_attention(case, params), atol=1e-5)


@pytest.mark.parametrize(("page_size", "params"), [(16, PLAIN), (128, WINDOWED)])
@pytest.mark.parametrize("attention", BACKENDS, ids=["cpu", "gpu"])
def test_ragged_prefill_equals_the_textbook(attention, page_size, params):
    case = ragged_case(dtype=np.float32, page_size=page_size)
    got = jax.jit(attention.prefill, static_argnums=3)(*case, params)
    np.testing.assert_allclose(got, textbook_attention(case, params), atol=1e-5)


@pytest.mark.parametrize("attention", BACKENDS, ids=["cpu", "gpu"])
def test_sinks_lookaheads_and_narrow_values_equal_the_textbook(attention):
    case = ragged_case(dtype=np.float32)
    params = AttentionParams(0.25, window=70, has_sinks=True, bidirectional_images=True, latent_size=12)
    sinks = np.linspace(-2, 6, 6, dtype=np.float32)
    # An image that crosses tiles of queries and blocks of keys, in the row of 150 tokens.
    lookaheads = np.zeros(256, np.int32)
    lookaheads[22:142] = np.arange(120)[::-1]
    got = jax.jit(attention.prefill, static_argnums=3)(*case, params, sinks, lookaheads)
    np.testing.assert_allclose(got, textbook_attention(case, params, sinks, lookaheads), atol=1e-5)


def test_a_gpu_multiplies_in_16_bits_to_within_their_rounding():
    case = ragged_case(dtype=jnp.float16, cache_dtype=jnp.float8_e4m3fn)
    got = jax.jit(GpuXlaAttention().prefill, static_argnums=3)(*case, PLAIN)
    expected = textbook_attention(case._replace(queries=case.queries.astype(np.float32)), PLAIN)
    np.testing.assert_allclose(got.astype(np.float32), expected, atol=2 * float(jnp.finfo(jnp.float16).eps))


@pytest.mark.parametrize(
    ("context_lens", "query_lens", "most_iterations"),
    [
        pytest.param([300] + [0] * 7, None, 1, id="one stream"),
        pytest.param([32768] + [0] * 7, None, 1, id="one long stream"),
        pytest.param(list(range(129, 641)), None, 4, id="512 streams"),
        pytest.param([256] * 8, [256] * 8, 1, id="eight prompts"),
    ],
)
def test_a_gpu_takes_few_iterations_for_llama_8b_and_fills_them(monkeypatch, context_lens, query_lens, most_iterations):
    """With one of its eight KV heads, and so an eighth of the memory for an iteration."""
    keys_by_iteration = []

    def counted(queries, positions, cache, page_table, row, first_keys, block, *rest):
        jax.debug.callback(lambda: keys_by_iteration.append(len(row) * block))
        return attend(queries, positions, cache, page_table, row, first_keys, block, *rest)

    monkeypatch.setattr(xla_gpu, "attend", counted)
    case = random_case([16] * len(context_lens), heads=4, kv_heads=1, head_dim=128, dtype=jnp.bfloat16)
    query_starts = np.cumsum([0, *(query_lens or [1] * len(context_lens))], dtype=np.int32)
    rows = PagedRows(np.zeros((len(context_lens), 8192), np.int32), np.int32(context_lens), query_starts)
    attention = GpuXlaAttention(ITERATION_BYTES // 8)
    step = jax.jit(attention.prefill if query_lens else attention.decode, static_argnums=3)
    step(jnp.zeros((query_starts[-1], 4, 128), jnp.bfloat16), case.cache, rows, PLAIN)
    jax.effects_barrier()
    assert 1 <= len(keys_by_iteration) <= most_iterations
    assert sum(keys_by_iteration) <= max(2 * sum(context_lens), 8192)
