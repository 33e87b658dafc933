"""Compares attention's results with XLA's, on cases in which a stray read shows."""

from dataclasses import fields
from unittest import mock

import jax.numpy as jnp
import numpy as np

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.attention.cases import attention_error, marked_case
from meshserve.kernels_pallas.attention.interface import AttentionParams, KVPages


def case_and_params(context_lens, query_lens=None, **layer):
    """`layer` has the sizes that `random_case` takes, and any of the attention params."""
    names = {field.name for field in fields(AttentionParams)}
    shape = {name: value for name, value in layer.items() if name not in names}
    params = AttentionParams(shape["head_dim"] ** -0.5, **{name: layer[name] for name in names & layer.keys()})
    return marked_case(context_lens, query_lens, params=params, **shape), params


def with_poisoned_cache(case, params):
    """Fills every slot that no query may see with the largest finite number, and trims the table to what is used."""
    pages, _, page_size, _ = case.cache.keys.shape
    table, context_lens, query_starts = map(np.asarray, case.rows)
    is_seen = np.zeros((pages, page_size), bool)
    for row, (length, queries) in enumerate(zip(context_lens, np.diff(query_starts), strict=True)):
        positions = np.arange(max(length - queries + 1 - params.window, 0) if params.window else 0, length)
        is_seen[table[row, positions // page_size], positions % page_size] = True
    largest = jnp.finfo(case.cache.keys.dtype).max
    cache = KVPages(*(np.where(is_seen[:, None, :, None], np.asarray(pool), largest) for pool in case.cache))
    page_table = table[:, : cdiv(context_lens.max(), page_size)]
    return case._replace(cache=cache, rows=case.rows._replace(page_table=page_table))


def without_decode_kernel():
    """Saves compiling the kernel that prefill launches for its rows of one token, which then get wrong outputs."""
    name = "meshserve.kernels_pallas.mosaic.attention.prefill.decode"
    return mock.patch(name, lambda spec, queries, *_: queries[..., : spec.value_dim])


def assert_attends(step, case, params, outputs, **extras):
    assert outputs.dtype == case.queries.dtype
    # The weights and the outputs are each rounded once. A soft cap and float32 sums add a little.
    assert attention_error(step, case, params, outputs, **extras) < 1.5 * jnp.finfo(outputs.dtype).eps
    is_padding = (
        np.asarray(case.rows.context_lens) == 0 if step == "decode" else slice(case.rows.query_starts[-1], None)
    )
    assert not np.float32(outputs)[is_padding].any()
