"""Finds and checks a quantized module's tensors in a checkpoint that has been repacked."""

import functools
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from meshserve.model.checkpoints.derived import DerivedTensor
from meshserve.model.checkpoints.tensors import FLOAT_TYPES, StoredTensor, require_shape
from meshserve.model.quantization.config import Quantization
from meshserve.model.quantization.method import Scheme, Table, dequantized

_Tensors = Mapping[str, StoredTensor]
# Those that a float32 table is read from. The last two are powers of two.
_SCALE_TYPES = (*FLOAT_TYPES, np.dtype(ml_dtypes.float8_e8m0fnu), np.dtype(np.uint8))


def stored_scheme(tensors: _Tensors, module: str, quantization: Quantization | None) -> Scheme | None:
    """The module's scheme, if its weight is stored as the config says that a quantized one is."""
    scheme = quantization and quantization.scheme_for(module)
    is_quantized = scheme and tensors[f"{module}.weight"].dtype == scheme.dtype
    return scheme.as_stored(tensors, module) if scheme and is_quantized else None


def find_table(tensors: _Tensors, module: str, scheme: Scheme, table: Table) -> str:
    """The name of one of a module's tables."""
    weight = tensors[f"{module}.weight"]
    name = f"{module}.{table.name}"
    name = f"{name}_inv" if f"{name}_inv" in tensors else name
    if name not in tensors:
        raise ValueError(f"{weight.file} has no tensor {name}, which config.json calls for; fetch it again")
    tensor = tensors[name]
    if tensor.dtype not in (_SCALE_TYPES if table.dtype == np.float32 else (table.dtype,)):
        raise ValueError(f"{tensor.file}: {name} is stored as {tensor.dtype}, which no scale is; fetch it again")
    require_shape(name, tensor, table.stored_shapes(weight.shape[0], weight.shape[-1] * scheme.codes_per_byte))
    return name


def widened(tensors: _Tensors, module: str, quantization: Quantization | None) -> StoredTensor:
    """A module's weight in float32 if it is quantized, and otherwise as it is."""
    weight = tensors[f"{module}.weight"]
    scheme = stored_scheme(tensors, module, quantization)
    if scheme is None or len(weight.shape) != 2:
        return weight
    tables = (tensors[find_table(tensors, module, scheme, table)] for table in scheme.tables)
    shape = weight.shape[0], weight.shape[1] * scheme.codes_per_byte
    return DerivedTensor((weight, *tables), functools.partial(dequantized, scheme), shape, np.dtype(np.float32))
