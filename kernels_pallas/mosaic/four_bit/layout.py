"""The order in which the kernel reads a 4-bit weight: in panels, with each thread's part as the tensor cores take it.

A warp multiplies 16 outputs by 16 inputs at a time. Each of its threads holds eight of those weights, in four
registers: two neighbouring inputs, for two outputs that are 8 apart, and the same again 8 inputs on. Packed, they are
one 32-bit word, whose halves each have a nibble for each register. So a shift and a mask make a register.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped, UInt8

from meshserve.kernels_pallas.four_bit.interface import FourBitWeight
from meshserve.kernels_pallas.mosaic.matmul.panels import PANEL_OUTPUTS, Panels

# The inputs of the four words that a thread loads at once.
CHUNK = 64

_WIDEST_LINE = 256  # That TMA can copy.
# A panel's outputs and a chunk's inputs as axes, the slowest first. A quad is four threads with the same outputs.
_OUTPUTS = {"warp": 4, "output_half": 2, "quad": 8}
_INPUTS = {"word": 4, "input_half": 2, "thread": 4, "neighbour": 2}
_PACKED_CODES = "panel", "column", "warp", "quad", "thread", "word", "neighbour", "input_half", "output_half"
_PACKED_TABLE = "panel", "column", "warp", "quad", "output_half"


def reorder(array: Shaped[Array, "out _"], part: str, *, undo: bool = False) -> Shaped[Array, "out _"]:
    """Packs the field named `part` of a `FourBitWeight`, or unpacks it."""
    if part == "row_scale":
        return array
    outputs = {"panel": len(array) // PANEL_OUTPUTS, **_OUTPUTS}
    if part != "codes":
        return _transpose(array, {**outputs, "column": array.shape[1]}, _PACKED_TABLE, undo).reshape(array.shape)
    axes = {**outputs, "column": 2 * array.shape[1] // CHUNK, **_INPUTS}
    nibbles = _transpose(jnp.stack([array & 15, array >> 4], axis=2), axes, _PACKED_CODES, undo)
    return _joined(nibbles).reshape(array.shape)


def as_panels(packed: FourBitWeight) -> Panels:
    """Views of the codes, the scales and any zero points. A line of a table is one group's entries."""
    count = len(packed.codes) // PANEL_OUTPUTS
    tables = (
        table.reshape(count, -1, PANEL_OUTPUTS) for table in (packed.scale, packed.zero_point) if table is not None
    )
    return packed.codes.reshape(count, -1, _WIDEST_LINE), *tables


def _transpose(array: Array, axes: dict[str, int], packed: tuple[str, ...], undo: bool) -> Array:
    order = [list(axes).index(name) for name in packed]
    if undo:
        return array.reshape([axes[name] for name in packed]).transpose(np.argsort(order))
    return array.reshape(list(axes.values())).transpose(order)


def _joined(nibbles: UInt8[Array, "... 2"]) -> UInt8[Array, "..."]:
    return nibbles[..., 0] | nibbles[..., 1] << 4
