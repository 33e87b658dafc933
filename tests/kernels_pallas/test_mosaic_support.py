"""Which cases the Mosaic GPU kernels take, and how they turn the others down."""

from types import SimpleNamespace

import jax.numpy as jnp
import pytest

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.cases import random_case
from meshserve.kernels_pallas.mosaic import Card, MosaicAttention, Tiling
from meshserve.kernels_pallas.paged import ScoreRule
from tests.gpu_targets import TARGETS

H100, L4 = TARGETS["h100"].card, TARGETS["l4"].card


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_card_of_a_device_that_does_not_report_shared_memory(target):
    device = SimpleNamespace(compute_capability="{}.{}".format(*target.capability), core_count=target.multiprocessors)
    assert Card.of(device) == target.card


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_chosen_tilings_fit(target, head_dim):
    attention = MosaicAttention(target.card)
    assert attention.unsupported(head_dim, jnp.bfloat16, 16) is None
    assert all(tiling.fits(target.card, head_dim) for tiling in attention.tilings(head_dim))


@pytest.mark.parametrize(
    ("attention", "case", "reason"),
    [
        (MosaicAttention(Card((7, 5), 40, 64 << 10)), (128, jnp.float16, 16), "not 7.5"),
        (MosaicAttention(H100), (128, jnp.float32, 16), "not float32"),
        (MosaicAttention(H100), (80, jnp.float16, 16), "not 80"),
        (MosaicAttention(H100), (128, jnp.float16, 8), "not 8"),
        (MosaicAttention(L4, decode_tiling=Tiling(stages=4)), (128, jnp.float16, 16), "shared memory"),
    ],
)
def test_unsupported_gives_the_reason(attention, case, reason):
    assert reason in attention.unsupported(*case)


def test_an_unsupported_call_raises():
    case = random_case([5], heads=2, kv_heads=1, head_dim=64, dtype=jnp.float32)
    with pytest.raises(ValueError, match="not float32"):
        MosaicAttention(H100).decode(*case, ScoreRule(1.0))


@pytest.mark.parametrize(
    ("card", "step", "sizes", "message"),
    [
        (H100, "decode", {"keys": 48}, "cannot use"),
        (H100, "decode", {"keys": 32}, "at least 64"),
        (H100, "decode", {"warpgroups": 2}, "one warpgroup"),
        (L4, "prefill", {"warpgroups": 2}, "only on Hopper"),
    ],
)
def test_impossible_tilings_are_refused(card, step, sizes, message):
    with pytest.raises(ValueError, match=message):
        MosaicAttention(card, **{f"{step}_tiling": Tiling(**sizes)})
