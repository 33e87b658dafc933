"""Layers with the same window form groups of equal size, each with a page table of its own.

A page holds some tokens for the layers of one group. Since the groups are equal, any can use any page: they share one
set of pools, and what a sliding group gives back a full one can take.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

# Each group costs the scheduler as much as a whole model does.
_MOST_GROUPS = 8


class PageGroups(NamedTuple):
    # By group, how many tokens it must keep. None for all.
    windows: tuple[int | None, ...]
    # By layer, its group and its pool.
    places: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, layer_windows: Sequence[int | None]) -> "PageGroups":
        size = math.gcd(*collections.Counter(layer_windows).values())
        if len(layer_windows) > size * _MOST_GROUPS:
            return cls.of([None] * len(layer_windows))
        groups: dict[tuple[int | None, int], int] = {}
        places = []
        for number, window in enumerate(layer_windows):
            turn, pool = divmod(layer_windows[:number].count(window), size)
            places.append((groups.setdefault((window, turn), len(groups)), pool))
        return cls(tuple(window for window, _ in groups), tuple(places))

    @property
    def pools(self) -> int:
        return len(self.places) // len(self.windows)
