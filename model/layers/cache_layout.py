"""Lays a model's layers over the pools of its cache, from their specs alone.

Layers with the same spec form KV cache groups, each with a page table of its own. A page holds some tokens for all the
layers of one group, one layer in each pool. So any group can use any page, and what a sliding group gives back a full
one can take. Layers whose entries are smaller than others' share a pool's page, each in a part of it.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshserve.helpers import cdiv
from meshserve.model.layers.cache_spec import CacheSpec, FullKV, LayerCache, PagedSpec, RecurrentState, SharedKV
from meshserve.model.layers.weight import Placement

# Each group costs the scheduler as much as a whole model does.
_MAX_GROUPS = 12


class CachePlace(NamedTuple):
    """Where a layer's cache is."""

    # An index into the stage's pools.
    pool: int
    group: int = 0
    # It has this one of the equal parts of each page.
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class CacheLayout:
    """The KV cache groups of a model, and the pools of the layers that are on one pipeline stage."""

    # By group, how many tokens it must keep. None for all.
    windows: tuple[int | None, ...]
    # One for each of the stage's layers.
    places: tuple[CachePlace, ...]
    # One for each of its pools.
    pools: tuple[PagedSpec | RecurrentState, ...]
    # The numbers that a token has in a page of one pool.
    token_size: int
    # Whether no layer of the model is recurrent, so that forgetting tokens is all that going back takes.
    can_roll_back: bool
    # Whether all paged layers have entries of one shape, so that a page is laid out alike on any mesh.
    is_uniform: bool

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], span: range) -> "CacheLayout":
        paged = {number: spec for number, spec in enumerate(specs) if isinstance(spec, PagedSpec)}
        counts = collections.Counter(paged.values())
        token_size = math.lcm(*(spec.token_size for spec in counts))
        parts = {spec: token_size // spec.token_size for spec in counts}
        size = _pools_in_group({spec: cdiv(count, parts[spec]) for spec, count in counts.items()})
        keys = {n: (spec, specs[:n].count(spec) // (size * parts[spec])) for n, spec in paged.items()}
        groups = list(dict.fromkeys(keys.values()))

        places: dict[int, CachePlace] = {}
        for number in (number for number in span if number in paged):
            earlier = [keys.get(other) for other in range(span.start, number)].count(keys[number])
            pool, part = divmod(earlier, parts[paged[number]])
            places[number] = CachePlace(pool, groups.index(keys[number]), part, parts[paged[number]])
        pools: list[PagedSpec | RecurrentState] = [
            next(iter(counts)) for _ in {place.pool for place in places.values()}
        ]
        for number in span:
            if isinstance(spec := specs[number], RecurrentState):
                places[number] = CachePlace(len(pools))
                pools.append(spec)
            elif isinstance(spec, SharedKV):
                if spec.layer not in span:
                    raise ValueError(
                        f"layer {number} reads the KV cache of layer {spec.layer}, and must be on its stage"
                    )
                places[number] = places[spec.layer]
        return cls(
            windows=tuple(spec.window for spec, _ in groups) or (None,),
            places=tuple(places[number] for number in span),
            pools=tuple(pools),
            token_size=token_size,
            can_roll_back=not any(isinstance(spec, RecurrentState) for spec in specs),
            is_uniform=len({(spec.kv_heads, spec.head_dim) for spec in counts if isinstance(spec, FullKV)}) <= 1,
        )

    def shapes(self, pages: int, page_size: int, state_slots: int, placement: Placement) -> list[LayerCache]:
        return [
            spec.shapes(state_slots, placement)
            if isinstance(spec, RecurrentState)
            else spec.shapes(pages, page_size, self.token_size, placement)
            for spec in self.pools
        ]


def _pools_in_group(needed: Mapping[PagedSpec, int]) -> int:
    """Chooses the groups' size, from the pools that each kind of layer would fill. A kind's last group is padded."""

    def groups(size: int) -> int:
        return sum(cdiv(count, size) for count in needed.values())

    def cost(size: int) -> tuple[int, int, int]:
        # Padding matters most where every token is kept.
        full = sum(-count % size for spec, count in needed.items() if spec.window is None)
        return full, sum(-count % size for count in needed.values()), groups(size)

    sizes = range(1, max(needed.values(), default=1) + 1)
    return min((size for size in sizes if groups(size) <= _MAX_GROUPS), key=cost, default=sizes[-1])
