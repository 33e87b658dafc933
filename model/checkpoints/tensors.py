"""Stored tensors behind one interface, whatever their format, which reads any box of them in pieces."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np

from meshserve.model.checkpoints.readers import Readers

# A range of indices on each axis.
Box = tuple[range, ...]

FLOAT_TYPES = tuple(map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)))

# A band is a run of consecutive rows, which one thread reads at a stretch.
BAND_BYTES = 16 << 20


class Piece(NamedTuple):
    """A box of a stored tensor that is read in one go."""

    file: Path
    box: Box
    # Fills a contiguous array that has the box's shape and the tensor's type.
    read: Callable[[Readers, np.ndarray], None]


class StoredTensor(Protocol):
    """A tensor in a checkpoint of any format, not yet read."""

    @property
    def file(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def pieces(self, box: Box) -> Iterator[Piece]:
        """Yields pieces that cover the box without overlap. They reach beyond it only if the format must."""


@dataclass(frozen=True)
class RawTensor:
    """A tensor that lies in a file just as it would in memory, as in safetensors and .bin files."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    # In elements. None for row-major order.
    strides: tuple[int, ...] | None = None

    @property
    def span_bytes(self) -> int:
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def pieces(self, box: Box) -> Iterator[Piece]:
        if self.strides is not None or not box:
            yield Piece(self.file, whole(self.shape), self._read_strided)
            return
        rows = box[0]
        rest = (*box[1:2], *whole(self.shape[2:]))
        step = max(1, BAND_BYTES // (math.prod(map(len, rest)) * self.dtype.itemsize))
        for first in range(0, len(rows), step):
            band = rows[first : first + step], *rest
            yield Piece(self.file, band, functools.partial(self._read_band, band))

    def _read_band(self, band: Box, readers: Readers, out: np.ndarray) -> None:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        start = self.offset + band[0].start * row_bytes
        if out.shape[1:] == self.shape[1:]:
            readers.fill(self.file, [(start, raw_bytes(out))])
        else:
            start += band[1].start * (row_bytes // self.shape[1])
            readers.fill(self.file, ((start + i * row_bytes, raw_bytes(row)) for i, row in enumerate(out)))

    def _read_strided(self, readers: Readers, out: np.ndarray) -> None:
        span = np.empty(self.span_bytes, np.uint8)
        readers.fill(self.file, [(self.offset, span.data)])
        strides = [stride * self.dtype.itemsize for stride in self.strides or ()]
        out[...] = np.ndarray(self.shape, self.dtype, span, strides=strides)


@dataclass(frozen=True)
class HostTensor:
    """A NumPy array, presented as a stored tensor for `LLM.update_weights`."""

    array: np.ndarray
    # What messages call it.
    file = Path("the mapping of arrays")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def pieces(self, box: Box) -> Iterator[Piece]:
        def read(readers: Readers, out: np.ndarray) -> None:
            out[...] = self.array[tuple(slice(run.start, run.stop) for run in box)]
            readers.advance(out.nbytes)

        yield Piece(self.file, box, read)


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def raw_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def require_shape(name: str, tensor: StoredTensor, shapes: list[tuple[int, ...]]) -> None:
    if tensor.shape not in shapes:
        raise ValueError(
            f"{tensor.file}: {name} has shape {tensor.shape}, but config.json calls for {shapes[0]}; "
            "fetch the config and the weights from the same release"
        )
