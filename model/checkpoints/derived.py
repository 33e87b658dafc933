"""Tensors that a checkpoint does not store as such: a view of one that it does, or a function of a few."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import Box, Piece, RawTensor, StoredTensor, whole
from meshserve.model.checkpoints.transfer import read_whole


@dataclass(frozen=True)
class DerivedTensor:
    """The result of a function of some stored tensors, which are read whole."""

    inputs: tuple[StoredTensor, ...]
    compute: Callable[..., np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def file(self) -> Path:
        return self.inputs[0].file

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(self.file, whole(self.shape), self._read)

    def _read(self, readers: Readers, out: np.ndarray) -> None:
        out[...] = self.compute(*(read_whole(tensor, readers) for tensor in self.inputs))


def view(tensor: StoredTensor, take: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """A part of a tensor. `take` may only slice, transpose and add or split axes.

    A view of a tensor that lies in a file as it would in memory reads only its own span of the file.
    """
    itemsize = tensor.dtype.itemsize
    stored_strides = tensor.strides if isinstance(tensor, RawTensor) else None
    strides = stored_strides or [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
    # NumPy does the arithmetic, on an array whose elements are never touched.
    outline = np.lib.stride_tricks.as_strided(
        np.empty(1, f"u{itemsize}"), tensor.shape, [itemsize * n for n in strides]
    )
    taken = take(outline)
    if not isinstance(tensor, RawTensor):
        return DerivedTensor((tensor,), take, taken.shape, tensor.dtype)
    new_strides = None if taken.flags.c_contiguous else tuple(stride // itemsize for stride in taken.strides)
    offset = tensor.offset + taken.ctypes.data - outline.ctypes.data
    return RawTensor(tensor.file, offset, taken.shape, tensor.dtype, new_strides)
