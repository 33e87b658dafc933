"""Copies regions of a stored tensor into host arrays, reading each byte once however many of them want it."""

import functools
import math
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from meshserve.model.checkpoints.readers import Readers
from meshserve.model.checkpoints.tensors import Box, Piece, StoredTensor, shape_of, whole


class Target(NamedTuple):
    box: Box
    # Has the box's shape, and any type.
    array: np.ndarray


def pieces_for(tensor: StoredTensor, boxes: list[Box]) -> list[Piece]:
    if not boxes:
        return []
    bounds = tuple(range(min(r.start for r in runs), max(r.stop for r in runs)) for runs in zip(*boxes, strict=True))
    return list(tensor.pieces(bounds))


def bytes_to_read(tensor: StoredTensor, boxes: list[Box]) -> int:
    return sum(math.prod(shape_of(piece.box)) for piece in pieces_for(tensor, boxes)) * tensor.dtype.itemsize


def start_copy(tensor: StoredTensor, targets: list[Target], readers: Readers) -> list[Future[None]]:
    return [
        readers.submit(piece.file, functools.partial(_copy, piece, tensor.dtype, targets, readers))
        for piece in pieces_for(tensor, [target.box for target in targets])
    ]


def read_whole(tensor: StoredTensor, readers: Readers) -> np.ndarray:
    """On the caller's own thread."""
    target = Target(whole(tensor.shape), np.empty(tensor.shape, tensor.dtype))
    for piece in tensor.pieces(target.box):
        _copy(piece, tensor.dtype, [target], readers)
    return target.array


def _copy(piece: Piece, dtype: np.dtype, targets: list[Target], readers: Readers) -> None:
    shared = [(box, target) for target in targets if all(box := _overlap(piece.box, target.box))]
    views = [(box, target.array[_within(box, target.box)]) for box, target in shared]
    for box, view in views:
        if box == piece.box and view.dtype == dtype and view.flags.c_contiguous:
            landed = view
            break
    else:
        landed = np.empty(shape_of(piece.box), dtype)
    piece.read(readers, landed)
    for box, view in views:
        if view is not landed:
            _assign(view, landed[_within(box, piece.box)])


def _assign(target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype == source.dtype:
        # NumPy copies its own types a row at a time, and bfloat16 and FP8 an element at a time.
        target, source = (array.view(f"u{array.itemsize}") for array in (target, source))
    target[...] = source


def _overlap(a: Box, b: Box) -> Box:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def _within(box: Box, outer: Box) -> Any:
    return (*(slice(r.start - o.start, r.stop - o.start) for r, o in zip(box, outer, strict=True)), ...)
