"""How a matmul is divided among thread blocks, at sizes that the emulator is too slow for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax", minversion="0.11")

from meshserve.kernels_pallas.mosaic.matmul.epilogue import STORED_LAYOUT
from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, TOKEN_ALIGNMENT, Plan
from meshserve.kernels_pallas.mosaic.matmul.tile_scheduler import grouped_tile, schedule_groups
from tests.gpu_targets import TARGETS


def plan_for(target, rows, groups, outputs, inputs):
    return Plan(TARGETS[target].card, rows, outputs, inputs, 128, 2, weight_bytes=2, groups=groups)


@pytest.mark.parametrize(("rows", "groups"), [(8, 128), (45, 8), (500, 128), (4096, 8)])
def test_each_result_is_stored_once_by_a_block_with_its_groups_weight(rows, groups):
    plan = plan_for("h100", rows, groups, 384, 128)
    rng = np.random.default_rng(0)

    @jax.jit
    def work_tiles(sizes):
        blocks = jnp.indices((plan.token_tiles, plan.output_tiles)).reshape(2, -1)
        return grouped_tile(plan, schedule_groups(plan, sizes), *blocks)

    # From nearly all rows in one group to an even spread.
    for evenness in np.repeat([0.01, 0.3, 100], 10):
        sizes = rng.multinomial(rows, rng.dirichlet(np.full(groups, evenness)))
        has_work, (*tiles, owned) = work_tiles(sizes)
        stores = np.zeros((plan.padded_tokens, plan.output_tiles))
        row_groups = np.repeat(np.arange(groups), sizes)
        for weight_row, first_output, first, start, stop in np.array([*tiles, *owned]).T[np.asarray(has_work)]:
            assert first % TOKEN_ALIGNMENT == 0
            assert 0 <= first <= plan.padded_tokens - plan.tile_tokens
            assert 0 <= start < stop <= plan.tile_tokens
            assert set(row_groups[first + start : first + stop] * plan.outputs + first_output) == {weight_row}
            stores[first + start : first + stop, first_output // BLOCK] += 1
        assert (stores[:rows] == 1).all()
        assert not stores[rows:].any()


@pytest.mark.parametrize("target", ["h100", "a100", "l4"])
@pytest.mark.parametrize("cards", [1, 2, 4, 8])
@pytest.mark.parametrize(
    ("groups", "chosen", "hidden", "inner"), [(8, 2, 4096, 14336), (128, 8, 2048, 768), (128, 8, 4096, 1536)]
)
def test_one_token_keeps_the_card_busy(target, cards, groups, chosen, hidden, inner):
    width = max(inner // cards, 128)
    for weight in (2 * width, hidden), (hidden, width):
        plan = plan_for(target, chosen, groups, *weight)
        assert plan.stages >= 2
        assert plan.token_tiles == chosen
        assert chosen * plan.output_tiles * plan.splits >= min(plan.card.multiprocessors, 128)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("weight", [(13312, 16384), (16384, 6656), (1280, 8192), (8192, 1024), (4096, 14336)])
def test_a_dense_matmul_keeps_the_card_busy(target, weight):
    plans = [Plan(target.card, tokens, *weight, most_tokens=128, activation_bytes=2) for tokens in (1, 64, 2048)]
    assert all(plan.stages >= 2 for plan in plans)
    assert plans[0].splits * weight[0] // BLOCK >= min(target.multiprocessors, 128)
    assert plans[-1].splits == 1


def test_a_stored_register_holds_neighbouring_outputs_of_one_token():
    """On a card each register is stored whole, at its first element's address."""
    layout = STORED_LAYOUT.to_mgpu()
    step = np.subtract(layout.tiling.tile_indices((1, 0)), layout.tiling.tile_indices((0, 0)))
    assert layout.vector_length == 2
    assert step[layout.vector_dim] == np.abs(step).sum() == 1
