"""The order in which the kernel reads a 4-bit weight: in panels, with each thread's part as the tensor cores take it.

A warp multiplies 16 outputs by 16 inputs at a time. Each of its threads holds eight of those weights, in four
registers: two neighbouring inputs, for two outputs that are 8 apart, and the same again 8 inputs on. Packed, they are
one 32-bit word, whose halves each have a code for each register. So shifts and masks make a register.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped, UInt8

from meshserve.kernels_pallas.four_bit.interface import FourBitWeight
from meshserve.kernels_pallas.mosaic.matmul.panels import PANEL_OUTPUTS, Panels

# The inputs of the four words that a thread loads at once.
CHUNK = 64

_WIDEST_LINE = 256  # That TMA can copy.
_PANELS_AT_ONCE = 64  # Reordering needs temporaries of several times their size.
# A panel's outputs and a chunk's inputs as axes, the slowest first. A quad is four threads with the same outputs.
_OUTPUTS = {"warp": 4, "output_half": 2, "quad": 8}
_INPUTS = {"word": 4, "input_half": 2, "thread": 4, "neighbour": 2}
_PACKED_CODES = "chunk", "warp", "quad", "thread", "word", "neighbour", "input_half", "output_half"
_PACKED_TABLE = "group", "warp", "quad", "output_half"


class Place(NamedTuple):
    """Where a code is in half a word: the first of its low bits, which are together, and its top bit."""

    low: int
    top: int


def code_places(is_fp4: bool) -> list[Place]:
    """For each of the four registers."""
    if is_fp4:
        # Two of these have the sign as far above the rest as a bfloat16 needs it, so one shift and mask take both.
        return [Place(0, 13), Place(3, 12), Place(6, 15), Place(9, 14)]
    return [Place(low, low + 3) for low in range(0, 16, 4)]


def reorder(array: Shaped[Array, "out _"], part: str, *, is_fp4: bool, undo: bool = False) -> Shaped[Array, "out _"]:
    """Packs the field named `part` of a `FourBitWeight`, or unpacks it."""
    if part == "row_scale":
        return array
    each = partial(_reorder_codes, is_fp4=is_fp4) if part == "codes" else _reorder_table
    panels = array.reshape(-1, PANEL_OUTPUTS, array.shape[1])
    return lax.map(partial(each, undo=undo), panels, batch_size=_PANELS_AT_ONCE).reshape(array.shape)


def as_panels(packed: FourBitWeight) -> Panels:
    """Views of the codes, the scales and any zero points. A line of a table is one group's entries."""
    count = len(packed.codes) // PANEL_OUTPUTS
    tables = (
        table.reshape(count, -1, PANEL_OUTPUTS) for table in (packed.scale, packed.zero_point) if table is not None
    )
    return packed.codes.reshape(count, -1, _WIDEST_LINE), *tables


def _reorder_codes(panel: UInt8[Array, "panel_outputs in/2"], *, is_fp4: bool, undo: bool) -> UInt8[Array, " bytes"]:
    axes = {**_OUTPUTS, "chunk": 2 * panel.shape[1] // CHUNK, **_INPUTS}
    stored = code_places(is_fp4=False)
    packed = code_places(is_fp4)
    codes = _transpose(_split(panel, packed if undo else stored), axes, _PACKED_CODES, undo)
    return _join(codes, stored if undo else packed)


def _reorder_table(panel: Shaped[Array, "panel_outputs groups"], *, undo: bool) -> Array:
    return _transpose(panel, {**_OUTPUTS, "group": panel.shape[1]}, _PACKED_TABLE, undo)


def _transpose(array: Array, axes: dict[str, int], packed: tuple[str, ...], undo: bool) -> Array:
    order = [list(axes).index(name) for name in packed]
    if undo:
        return array.reshape([axes[name] for name in packed]).transpose(np.argsort(order))
    return array.reshape(list(axes.values())).transpose(order)


def _split(array: UInt8[Array, "..."], places: list[Place]) -> UInt8[Array, "halves 4"]:
    halves = array.reshape(-1, 2).view(jnp.uint16)
    low, top = np.array(places, np.uint16).T
    return (halves >> low & 7 | (halves >> top & 1) << 3).astype(jnp.uint8)


def _join(codes: UInt8[Array, "..."], places: list[Place]) -> UInt8[Array, " bytes"]:
    wide = codes.reshape(-1, len(places)).astype(jnp.uint16)
    low, top = np.array(places, np.uint16).T
    return ((wide & 7) << low | wide >> 3 << top).sum(axis=1, dtype=jnp.uint16).view(jnp.uint8)
