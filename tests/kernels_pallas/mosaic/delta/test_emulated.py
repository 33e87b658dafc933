"""The delta rule's kernel, as PTX in the emulator."""

import pytest

from tests.gpu_targets import TARGETS, needs_cuda_compiler

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.delta.cases import delta_error, random_delta_case
from meshserve.kernels_pallas.mosaic import MosaicDeltaRule
from meshserve.kernels_pallas.mosaic.delta.decode import MOST_WORKERS
from tests.ptx import emulate

pytestmark = needs_cuda_compiler


@pytest.mark.emulates("delta_decode")
@pytest.mark.parametrize(
    ("target", "step", "counts", "sizes"),
    [
        pytest.param("h100", "decode", [1, 8, 0, 3, 1], (6, 2, 128, 128), id="drafts", marks=pytest.mark.older_jax),
        pytest.param("a100", "prefill", [2, 20, *[0] * (MOST_WORKERS - 2), 1], (1, 1, 64, 64), id="a second row"),
    ],
)
def test_the_kernel_equals_the_definition(target, step, counts, sizes):
    shape = dict(zip(("heads", "key_heads", "key_dim", "value_dim"), sizes, strict=True))
    case = random_delta_case(counts, tokens=sum(counts) + 2, **shape)
    card = TARGETS[target].card
    assert delta_error(case, emulate(card, getattr(MosaicDeltaRule(card=card), step), *case, seed=0)) < 2e-5
