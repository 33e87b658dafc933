"""How real models' layers are laid over the cache's pools."""

import pytest

from meshserve.model.layers.cache_layout import CacheLayout
from meshserve.model.layers.cache_spec import FullKV, RecurrentState, SharedKV, SlidingKV
from meshserve.sharding.dims import unsplit

FULL = FullKV(unsplit(4), 256)
SLIDING = SlidingKV(unsplit(4), 256, 1024)


def five_to_one(layers, sliding=SLIDING, full=FULL):
    return [sliding if (number + 1) % 6 else full for number in range(layers)]


@pytest.mark.parametrize(
    "specs",
    [*map(five_to_one, (26, 34, 48, 62)), five_to_one(60, SlidingKV(unsplit(16), 256, 1024), FullKV(unsplit(4), 512))],
    ids=len,
)
def test_a_long_context_takes_room_only_in_the_full_layers(specs):
    layout = CacheLayout.of(specs, range(len(specs)))
    kept = layout.windows.count(None) * len(layout.pools) * layout.token_size
    assert kept == sum(spec.token_size for spec in specs if not spec.window)
    assert [layout.windows[place.group] for place in layout.places] == [spec.window for spec in specs]
    assert len(set(layout.places)) == len(specs)


def test_a_stage_has_pools_for_its_own_layers_alone():
    state = RecurrentState(3, 64, 2, 8, 8)
    layout = CacheLayout.of([state, FULL, state, FULL, SharedKV(3)], range(2, 5))
    assert layout.pools == (FULL, state)
    assert [place.pool for place in layout.places] == [1, 0, 0]


def test_a_layer_cannot_be_parted_from_the_cache_that_it_shares():
    with pytest.raises(ValueError, match="layer 1 reads the KV cache of layer 0"):
        CacheLayout.of([FULL, SharedKV(0)], range(1, 2))
