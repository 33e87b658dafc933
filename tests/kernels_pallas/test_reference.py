import jax
import numpy as np
import pytest

from meshserve.kernels_pallas.cases import random_case
from meshserve.kernels_pallas.paged import ScoreRule
from meshserve.kernels_pallas.reference import XlaAttention

RULES = [ScoreRule(0.25), ScoreRule(0.25, window=70), ScoreRule(1.0, window=5, soft_cap=2.0)]


def textbook_attention(case, rule):
    queries, (keys, values), (page_table, context_lens, query_starts) = jax.tree.map(np.asarray, case)
    group = queries.shape[1] // keys.shape[1]
    out = np.zeros(queries.shape)
    for row, length in enumerate(context_lens):
        for token in range(query_starts[row], query_starts[row + 1]):
            end = length - (query_starts[row + 1] - 1 - token)
            seen = np.arange(max(0, end - (rule.window or end)), end)
            page, offset = page_table[row, seen // keys.shape[2]], seen % keys.shape[2]
            k, v = (pool[page, :, offset].astype(np.float64).repeat(group, axis=1) for pool in (keys, values))
            scores = np.einsum("hd,khd->hk", queries[token], k) * rule.scale
            if rule.soft_cap:
                scores = rule.soft_cap * np.tanh(scores / rule.soft_cap)
            weights = np.exp(scores)
            out[token] = np.einsum("hk,khd->hd", weights / weights.sum(axis=1, keepdims=True), v)
    return out


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("context_lens", [[700], [1, 64, 65, 1100, 17, 0, 0]])
def test_decode_equals_the_textbook(context_lens, rule):
    case = random_case(context_lens, heads=6, kv_heads=2, head_dim=16, dtype=np.float32)
    got = jax.jit(XlaAttention().decode, static_argnums=3)(*case, rule)
    np.testing.assert_allclose(got, textbook_attention(case, rule), atol=1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("page_size", [16, 128])
def test_ragged_prefill_equals_the_textbook(page_size, rule):
    case = random_case(
        [300, 1, 150, 90, 401, 2, 0], [1, 1, 150, 1, 65, 2, 0],
        heads=6, kv_heads=2, head_dim=16, dtype=np.float32, page_size=page_size, tokens=256,
    )  # fmt: skip
    got = jax.jit(XlaAttention().prefill, static_argnums=3)(*case, rule)
    np.testing.assert_allclose(got, textbook_attention(case, rule), atol=1e-5)
