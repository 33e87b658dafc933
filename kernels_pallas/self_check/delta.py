"""The checks of the delta rule's kernel."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshserve.kernels_pallas.delta.cases import delta_error, random_delta_case
from meshserve.kernels_pallas.delta.reference import BLOCK_TOKENS, SHORT_ROW_TOKENS
from meshserve.kernels_pallas.self_check.check import Check

if TYPE_CHECKING:
    from meshserve.kernels_pallas.mosaic import MosaicDeltaRule

_ROWS = 256
# A state is megabytes, so few of the rows have tokens. With this spacing, some thread blocks take two of those.
_ROW_SPACING = 32
_SHORT_ROWS = 1, 1, SHORT_ROW_TOKENS, 3, 1, 2, 1
_PADDING_TOKENS = 3


class DeltaShape(NamedTuple):
    """One device's shard of a layer of linear attention."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int


def delta_checks(rule: "MosaicDeltaRule", shape: DeltaShape) -> Iterator[Check]:
    """Compares the outputs and the whole pool with the rule worked out on the host."""
    steps = {
        "rows of a few tokens": (rule.decode, _SHORT_ROWS),
        "a mixed step": (rule.prefill, (*_SHORT_ROWS[:4], BLOCK_TOKENS + 3)),
    }
    for name, (kernel, lengths) in steps.items():
        counts = np.zeros(len(lengths) if rule.interpret else _ROWS, np.int32)
        counts[np.arange(len(lengths)) * (1 if rule.interpret else _ROW_SPACING)] = lengths
        case = random_delta_case(counts.tolist(), tokens=sum(lengths) + _PADDING_TOKENS, **shape._asdict())
        yield Check(name, kernel, tuple(case), functools.partial(delta_error, case))
