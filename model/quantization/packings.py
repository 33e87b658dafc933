"""Presents each format's packed tensors in the one layout that the layers declare. Nothing is read until they load.

That layout is ModelOpt's: `weight` [out, in] with 4-bit codes two to a byte, `weight_scale` [out, groups], and where
there are any, `weight_zero_point` with a byte for each group and `weight_scale_2` for the whole tensor.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshserve.model.checkpoints.derived import DerivedTensor, view
from meshserve.model.checkpoints.tensors import RawTensor, StoredTensor
from meshserve.model.quantization.config import Quantization
from meshserve.model.quantization.four_bit import BYTE
from meshserve.model.quantization.method import ZERO_POINT, Scheme

Tensors = dict[str, StoredTensor]
# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
_IN_ORDER = np.arange(8)
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)
_WORD = np.dtype(np.int32)


def repack(tensors: Tensors, quantization: Quantization) -> None:
    """Replaces the packed tensors among these."""
    for name in list(tensors):
        module, _, leaf = name.rpartition(".")
        if leaf.endswith("_proj_blocks") and len(tensors[name].shape) == 4:
            _stacked_mxfp4(tensors, name.removesuffix("_blocks"))
        elif leaf in ("qweight", "weight_packed") and (scheme := quantization.scheme_for(module)):
            own = _Module(tensors, module, scheme)
            if leaf == "weight_packed":
                _compressed_tensors(own)
            elif quantization.method == "awq":
                _awq(own)
            else:
                _gptq(own, quantization.zero_point_offset)


class _Module:
    """One module's tensors, among all of a checkpoint's."""

    def __init__(self, tensors: Tensors, name: str, scheme: Scheme) -> None:
        self._tensors = tensors
        self._name = name
        self.scheme = scheme
        self.has_zero_point = scheme.tables[0].name == ZERO_POINT

    def take(self, leaf: str, dtype: np.dtype | None = None) -> StoredTensor:
        """Removes a matrix, and returns it."""
        name = f"{self._name}.{leaf}"
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise ValueError(f"the checkpoint has no tensor {name}, which config.json calls for; fetch it again")
        if len(tensor.shape) != 2 or dtype not in (None, tensor.dtype):
            raise ValueError(
                f"{tensor.file}: {name} is {tensor.dtype} of shape {tensor.shape}, which is not how config.json says "
                "that it is packed; fetch the config and the weights from the same release"
            )
        return tensor

    def discard(self, leaf: str) -> StoredTensor | None:
        return self._tensors.pop(f"{self._name}.{leaf}", None)

    def put(self, leaf: str, tensor: StoredTensor) -> None:
        self._tensors[f"{self._name}.{leaf}"] = tensor

    def put_codes(self, codes: StoredTensor) -> None:
        """Takes unsigned codes in bytes. Those of 8 bits are offset by 128."""
        if self.scheme.dtype != BYTE:
            codes = _derived(codes, lambda offset: (offset ^ 128).view(np.int8), codes.shape, self.scheme.dtype)
        self.put("weight", codes)


def _awq(module: _Module) -> None:
    words = module.take("qweight", _WORD)
    inputs, columns = words.shape
    module.put_codes(_derived(words, _awq_codes, (8 * columns, inputs // 2)))
    _transposed_tables(module, _AWQ_NIBBLES, 0)


def _awq_codes(words: np.ndarray) -> np.ndarray:
    """From eight outputs to a word, to two inputs to a byte."""
    even = words[0::2].view(np.uint32)
    odd = words[1::2].view(np.uint32)
    # Joining the inputs first, a word at a time, leaves half as many bytes to transpose.
    low = (even & _LOW_NIBBLES) | (odd & _LOW_NIBBLES) << 4
    high = (even >> 4 & _LOW_NIBBLES) | (odd & ~_LOW_NIBBLES)
    halves = [np.ascontiguousarray(half.T)[..., None].view(BYTE) for half in (low, high)]
    return np.stack([halves[nibble % 2][..., nibble // 2] for nibble in _AWQ_NIBBLES], axis=1).reshape(-1, len(even))


def _gptq(module: _Module, zero_point_offset: int) -> None:
    module.put_codes(_as_bytes(view(module.take("qweight", _WORD), np.transpose)))
    if groups := module.discard("g_idx"):
        scales = module.take("scales")
        module.put("scales", DerivedTensor((scales, groups), _if_in_order, scales.shape, scales.dtype))
    _transposed_tables(module, _IN_ORDER, zero_point_offset)


def _if_in_order(scales: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The scales, once each input's group is known to follow the one before."""
    if (np.diff(groups) < 0).any():
        raise ValueError(
            "the weights are GPTQ with act-order (desc_act), which is not supported, whatever their config says"
        )
    return scales


def _transposed_tables(module: _Module, order: np.ndarray, zero_point_offset: int) -> None:
    """Takes the scales and zero points of AWQ and GPTQ, which have a row for each group."""
    module.put("weight_scale", view(module.take("scales"), np.transpose))
    if module.has_zero_point:
        words = module.take("qzeros", _WORD)
        unpack = functools.partial(_nibbles_of_columns, order=order, offset=zero_point_offset)
        module.put(ZERO_POINT, _derived(view(words, np.transpose), unpack, (8 * words.shape[1], words.shape[0])))
    # A symmetric layer's are all the same, and some writers have stored them off by one.
    module.discard("qzeros")


def _compressed_tensors(module: _Module) -> None:
    module.put_codes(_as_bytes(module.take("weight_packed")))
    module.discard("weight_shape")
    if divisor := module.discard("weight_global_scale"):
        module.put("weight_scale_2", _derived(divisor, np.reciprocal, divisor.shape, divisor.dtype))
    if module.has_zero_point:
        scale = module.take("weight_scale")
        module.put("weight_scale", scale)
        words = module.take(ZERO_POINT, _WORD)
        module.put(ZERO_POINT, _derived(words, lambda words: _nibbles_of_columns(words)[: scale.shape[0]], scale.shape))
    else:
        module.discard(ZERO_POINT)


def _nibbles_of_columns(words: np.ndarray, order: np.ndarray = _IN_ORDER, offset: int = 0) -> np.ndarray:
    """Unpacks words that each hold eight rows."""
    shifted = words[:, None] >> (4 * order.astype(np.int32))[:, None]
    nibbles = (shifted + offset) & 15
    return nibbles.astype(BYTE).reshape(-1, words.shape[1])


def _stacked_mxfp4(tensors: Tensors, projection: str) -> None:
    """Renames gpt-oss's experts, which stay stacked."""
    tensors[projection] = view(tensors.pop(f"{projection}_blocks"), lambda codes: codes.reshape(*codes.shape[:2], -1))
    if scales := tensors.pop(f"{projection}_scales", None):
        tensors[f"{projection}_scale"] = scales


def _as_bytes(matrix: StoredTensor) -> StoredTensor:
    shape = matrix.shape[0], matrix.shape[1] * matrix.dtype.itemsize
    if isinstance(matrix, RawTensor) and matrix.strides is None:
        return replace(matrix, shape=shape, dtype=BYTE)
    return _derived(matrix, lambda words: words.view(BYTE), shape)


def _derived(
    tensor: StoredTensor, compute: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: np.dtype = BYTE
) -> DerivedTensor:
    return DerivedTensor((tensor,), compute, shape, dtype)
