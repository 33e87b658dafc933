"""What every quantization method provides: a `Scheme` that describes a layer, and the layer that it declares."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
from flax import nnx

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.tensors import StoredTensor
from meshserve.model.layers.linear import Linear
from meshserve.model.layers.weight import Placement, WeightSlice
from meshserve.sharding.dims import Dim

ZERO_POINT = "weight_zero_point"


class Table(NamedTuple):
    """A tensor that is stored beside a quantized weight, with an entry for each block of it: a scale or zero point."""

    # What both the layer and the checkpoint call it.
    name: str
    # The rows and columns that share a stored entry. None where each row has its own, or all have the same.
    block: tuple[int, int] | None
    # On the devices.
    dtype: np.dtype = np.dtype(np.float32)
    # If not 0, a block's columns on the devices divide this.
    widest: int = 0

    def stored_shapes(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        if self.block:
            return [(cdiv(rows, self.block[0]), cdiv(columns, self.block[1]))]
        return [(rows, 1), (rows,), (), (1,), (1, 1)]

    def on_grid(self, stored: np.ndarray, shape: tuple[int, ...], block: tuple[int, ...] = (1, 1)) -> np.ndarray:
        """The stored entries, repeated to a finer grid of this shape, whose cells are `block`s of the weight."""
        if self.block is None:
            return np.broadcast_to(stored.reshape(-1, 1), shape)
        rows, columns = (np.arange(n) * own // size for n, own, size in zip(shape, block, self.block, strict=True))
        return stored[rows][:, columns]


class Scheme(Protocol):
    """How one layer is quantized."""

    @property
    def name(self) -> str:
        """The format of its numbers, such as FP8."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the tensor that holds its codes."""

    @property
    def codes_per_byte(self) -> int: ...

    @property
    def tables(self) -> tuple[Table, ...]:
        """The zero points first, if there are any, and then the scales."""

    def as_stored(self, tensors: Mapping[str, StoredTensor], module: str) -> "Scheme":
        """This scheme, with whatever only the module's tensors can say."""

    def declare(self, plain: Linear) -> "QuantizedLinear": ...

    def decode(self, weight: np.ndarray) -> np.ndarray:
        """The numbers that a weight's codes stand for, in float32, before its tables apply."""

    def quantize(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        """The weight and its tables, by name."""


class QuantizedLinear(Linear):
    """A linear layer whose weight is codes, with its scheme's tables beside it. It replaces a declared `Linear`."""

    def __init__(self, plain: Linear, scheme: Scheme) -> None:
        self.mesh = plain.mesh
        self.inputs = plain.inputs
        self.outputs = plain.outputs
        self.bias = plain.bias
        self.groups = plain.groups
        self.scheme = scheme
        self.lora = nnx.data(None)
        slices = plain.weight.slices
        columns = self.inputs.in_groups_of(scheme.codes_per_byte)
        placement = Placement(self.mesh, scheme.dtype)
        self.weight = placement.weight(*(WeightSlice((each.dims[0], columns), each.module) for each in slices))
        for table in scheme.tables:
            rows, width = self.block_on_device(table)
            one_each = Dim(self.inputs.axis, 1, (range(1),) * len(self.inputs.runs), 1)
            columns = self.inputs.in_groups_of(width) if table.block else one_each
            grids = (WeightSlice((each.dims[0].in_groups_of(rows), columns), each.module) for each in slices)
            setattr(self, table.name, placement.weight(*grids, dtype=table.dtype))

    def block_on_device(self, table: Table) -> tuple[int, int]:
        """The rows and columns that share an entry of the table. Fewer than are stored so, if the mesh cuts a block."""
        if table.block is None:
            return 1, self.inputs.width
        rows, columns = table.block
        return _uncut_size(rows, *self.outputs), _uncut_size(math.gcd(columns, table.widest), self.inputs)


def scale_values(stored: np.ndarray) -> np.ndarray:
    """Stored scales in float32. Bytes are exponents of two."""
    return (stored.view(ml_dtypes.float8_e8m0fnu) if stored.dtype == np.uint8 else stored).astype(np.float32)


def dequantized(scheme: Scheme, weight: np.ndarray, *tables: np.ndarray) -> np.ndarray:
    """A quantized weight in float32, on the host."""
    values = scheme.decode(weight)
    for table, stored in zip(scheme.tables, tables, strict=True):
        if table.name == ZERO_POINT:
            values -= table.on_grid(stored, values.shape)
        else:
            values *= table.on_grid(scale_values(stored), values.shape)
    return values


def _uncut_size(block: int, *dims: Dim) -> int:
    """The largest group of entries that never straddles two blocks or two devices."""
    return math.gcd(block, *(dim.width for dim in dims), *(run.start for dim in dims for run in dim.runs if run))
