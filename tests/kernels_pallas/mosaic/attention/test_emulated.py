"""The attention kernels' PTX, run in the emulator with their thread blocks in a shuffled order.

Most of the time goes to compiling, so each case varies several things at once, and tests that differ only in their data
share a program.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.attention.cases import (
    Case,
    random_extras,
    random_store_case,
    store_case_before,
    store_error,
)
from meshserve.kernels_pallas.fp8.interface import FP8
from meshserve.kernels_pallas.mosaic import MosaicAttention, Tiling
from meshserve.kernels_pallas.mosaic.attention.merge import SLOTS_PER_STEP
from meshserve.kernels_pallas.mosaic.attention.split_kv import schedule_splits
from meshserve.kernels_pallas.mosaic.attention.tile_scheduler import prefill_workers, schedule_tiles
from tests.kernels_pallas.mosaic.attention.checks import (
    assert_attends,
    case_and_params,
    with_poisoned_cache,
    without_decode_kernel,
)
from tests.ptx import emulate, emulating

pytestmark = needs_cuda_compiler

BF16 = jnp.bfloat16
F16 = jnp.float16
# A worker's pipeline is refilled, runs several short rows ahead, and steps over an empty one.
UNEVEN_ROWS = [1, 600, 64, 0, 17, 2, 129, 0, 0]
# Contexts and queries: a short chunk over a long context, decodes, a whole prompt, many tiny chunks and padding.
MIXED_STEP = [1300, 130, 1, 45, 77, *[9] * 11, 0], [9, 1, 1, 45, 3, *[2] * 11, 0]
LLAMA_LIKE = {"heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": BF16}
emulates = pytest.mark.emulates
older_jax = pytest.mark.older_jax
slow = pytest.mark.slow


class Emulated:
    """One step of the kernels on a small card. Cases of the same shapes share its compiled program."""

    def __init__(self, step, target, multiprocessors, case, params, **options):
        self.step = step
        self.case = with_poisoned_cache(case, params)
        self.params = params
        self.extras = random_extras(step, case, params)
        self.attention = MosaicAttention(TARGETS[target].small_card(multiprocessors), **options)
        self.spec = self.attention._spec(step, case.queries, case.cache, params)
        self._program = jax.jit(partial(getattr(self.attention, step), params=params))

    def run(self, case):
        with emulating(self.attention.card, seed=0):
            return jax.block_until_ready(self._program(*jax.tree.map(np.asarray, case), **self.extras))

    def check(self, **rows):
        """Runs its case, with any of these fields of the rows replaced."""
        case = self.case._replace(rows=self.case.rows._replace(**rows))
        assert_attends(self.step, case, self.params, self.run(case), **self.extras)

    def check_only_padding(self):
        rows = jax.tree.map(np.zeros_like, self.case.rows)
        assert not np.float32(self.run(self.case._replace(rows=rows))).any()


@pytest.fixture(scope="module")
def a100_decode():
    shape = {"heads": 7, "kv_heads": 1, "head_dim": 64, "dtype": F16, "page_size": 32}
    case, params = case_and_params([1700, 1, 0, 70], has_sinks=True, **shape)
    return Emulated("decode", "a100", 5, case, params, decode_tiling=Tiling(), fused=False)


@emulates("paged_decode", "merge_decode")
def test_unfused_decode_merges_one_long_row_from_many_workers(a100_decode):
    spec = a100_decode.spec
    *_, slots = jax.jit(lambda rows: schedule_splits(spec, rows, spec.decode_workers))(a100_decode.case.rows)
    assert slots.counts[0] > SLOTS_PER_STEP
    a100_decode.check()


def test_decode_of_draft_tokens_that_share_their_pages(a100_decode):
    page_table = a100_decode.case.rows.page_table[:1].repeat(4, axis=0)
    a100_decode.check(page_table=page_table, context_lens=np.arange(127, 131, dtype=np.int32))


def test_a_decode_step_of_only_padding_gives_zeros(a100_decode):
    a100_decode.check_only_padding()


@older_jax
@emulates("paged_decode", "merge_decode")
def test_unfused_decode_with_a_window_and_a_soft_cap():
    shape = {"heads": 3, "kv_heads": 1, "head_dim": 96, "page_size": 64, "dtype": F16, "cache_dtype": FP8}
    case, params = case_and_params([500, 30, 0, 200, 201], window=200, soft_cap=3.0, **shape)
    Emulated("decode", "h100", 1, case, params, decode_tiling=Tiling(keys=128), fused=False).check()


@emulates("store_and_decode")
@pytest.mark.parametrize(
    ("target", "layer", "rotated", "tiling"),
    [
        pytest.param("h100", LLAMA_LIKE, 128, Tiling(), id="h100", marks=older_jax),
        pytest.param(
            "a100",
            {"heads": 6, "kv_heads": 2, "head_dim": 96, "dtype": BF16, "cache_dtype": FP8, "window": 300},
            64,
            Tiling(stages=3),
            id="a100, partial rope",
        ),
        pytest.param(
            "h100",
            {"heads": 6, "kv_heads": 2, "head_dim": 512, "dtype": BF16, "has_sinks": True},
            512,
            None,
            id="a wide head with sinks",
        ),
        pytest.param(
            "h100",
            {"heads": 18, "kv_heads": 1, "head_dim": 256, "dtype": BF16},
            256,
            Tiling(stages=1, residents=4),
            id="a group larger than a tile",
            marks=slow,
        ),
    ],
)
def test_fused_decode_reads_the_token_that_it_stores(target, layer, rotated, tiling):
    """In each order a different thread block finishes a shared row last, and merges it."""
    case, params = case_and_params(UNEVEN_ROWS, **layer)
    store = store_case_before(case, params, rotated)
    queries, *pools = store.expected()
    attention = MosaicAttention(TARGETS[target].small_card(3), decode_tiling=tiling)
    store_and_decode = jax.jit(partial(attention.store_and_decode, params=params))
    extras = random_extras("decode", case, params)

    for seed in None, 0:
        with emulating(attention.card, seed) as launched:
            outputs, cache = jax.block_until_ready(store_and_decode(*store, case.rows, **extras))
        assert launched == ["store_and_decode"]
        np.testing.assert_array_equal(np.float32(cache), pools)
        assert_attends("decode", Case(queries.astype(BF16), cache, case.rows), params, outputs, **extras)


@pytest.fixture(scope="module")
def h100_prefill():
    return Emulated("prefill", "h100", 4, *case_and_params(*MIXED_STEP, tokens=96, **LLAMA_LIKE))


@pytest.fixture(scope="module")
def a100_prefill():
    shape = {"heads": 3, "kv_heads": 1, "head_dim": 96, "dtype": F16, "cache_dtype": FP8}
    params = {"window": 1100, "soft_cap": 3.0, "has_sinks": True, "bidirectional_images": True}
    return Emulated("prefill", "a100", 2, *case_and_params(*MIXED_STEP, tokens=96, **params, **shape))


def check_mixed_step(prefill):
    tokens = len(prefill.case.queries)
    tiles, split_tiles = jax.jit(lambda rows: schedule_tiles(prefill.spec, rows, tokens))(prefill.case.rows)
    assert tiles.total[0] > prefill_workers(prefill.spec, tokens)  # So some workers take a second tile.
    assert split_tiles.total[0]
    prefill.check()


@older_jax
@emulates("paged_decode", "paged_prefill", "merge_prefill")
def test_a_mixed_step_with_wgmma(h100_prefill):
    check_mixed_step(h100_prefill)


@emulates("paged_decode", "paged_prefill", "merge_prefill")
def test_a_mixed_step_with_mma_and_every_option(a100_prefill):
    check_mixed_step(a100_prefill)


def test_images_and_sinks_with_wgmma():
    """An image spans several tiles and key blocks, and is longer than the window."""
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": BF16}
    params = {"window": 128, "has_sinks": True, "bidirectional_images": True}
    case, params = case_and_params([450, 20], [300, 20], tokens=328, **params, **shape)
    with without_decode_kernel():
        prefill = Emulated("prefill", "h100", 1, case, params)
        assert prefill.extras["lookaheads"].max() > max(params.window, prefill.spec.tiling.keys)
        prefill.check()


@emulates("paged_decode", "paged_prefill", "merge_prefill")
def test_a_mixed_step_of_latent_attention():
    """Its keys are its values, and the 12 heads of a token may lie in two tiles."""
    shape = {"heads": 12, "kv_heads": 1, "head_dim": 576, "latent_size": 512, "dtype": BF16}
    lengths = [1100, 400, 1, 9, *[2] * 5, 0], [3, 1, 1, 9, *[2] * 5, 0]
    check_mixed_step(Emulated("prefill", "h100", 2, *case_and_params(*lengths, tokens=25, **shape)))


@slow
@pytest.mark.parametrize(
    ("target", "layer"),
    [
        pytest.param("h100", {"head_dim": 512}, id="two warpgroups"),
        pytest.param("a100", {"head_dim": 576, "latent_size": 512, "cache_dtype": FP8}, id="a block for each strip"),
    ],
)
def test_prefill_of_a_wide_head(target, layer):
    case, params = case_and_params([200, 3], [40, 3], heads=2, kv_heads=1, dtype=BF16, **layer)
    with without_decode_kernel():
        Emulated("prefill", target, 1, case, params).check()


def test_a_prefill_step_of_only_padding_gives_zeros(h100_prefill):
    h100_prefill.check_only_padding()


@slow
@pytest.mark.parametrize(
    ("target", "head_dim", "cache_dtype", "window", "tiling"),
    [
        pytest.param("h100", 96, FP8, 200, Tiling(stages=3, warpgroups=2), id="a producer that widens"),
        pytest.param("h100", 64, F16, 9, Tiling(), id="wgmma with one warpgroup"),
        pytest.param("a100", 256, F16, 100, None, id="blocks smaller than a page"),
        pytest.param("b200", 64, F16, None, None, id="TMA with mma"),
    ],
)
def test_prefill_with_other_kv_loaders(target, head_dim, cache_dtype, window, tiling):
    """Under the shortest window, a tile's last queries see nothing of its first block."""
    shape = {"heads": 1, "kv_heads": 1, "head_dim": head_dim, "page_size": 64, "cache_dtype": cache_dtype}
    case, params = case_and_params([400, 3], [140, 3], window=window, soft_cap=3.0, dtype=F16, **shape)
    with without_decode_kernel():
        Emulated("prefill", target, 1, case, params, prefill_tiling=tiling).check()


@emulates("rope_and_store")
@pytest.mark.parametrize(
    ("target", "heads", "kv_heads", "head_dim", "cache_dtype"),
    [pytest.param("h100", 14, 2, 128, BF16, marks=older_jax), ("a100", 3, 1, 96, FP8), ("h100", 4, 1, 512, BF16)],
)
def test_store_rotates_and_writes_only_its_own_entries(target, heads, kv_heads, head_dim, cache_dtype):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": BF16, "cache_dtype": cache_dtype}
    case = random_store_case(5, 96, **shape)
    card = TARGETS[target].small_card(1)
    assert store_error(case, emulate(card, MosaicAttention(card).store, *case, seed=0)) == 0
