"""Random 4-bit weights of each kind, and the error of a matmul with one, for the self-check and the tests."""

from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike

from meshserve.kernels_pallas.four_bit.interface import FP4_VALUES, SYMMETRIC_ZERO, FourBitMatmul, FourBitWeight
from meshserve.kernels_pallas.fp8.cases import matmul_error


def declared_weight(
    outputs: int,
    inputs: int,
    group_size: int,
    scale_dtype: Any = np.float16,
    *,
    has_zero_point: bool = False,
    is_fp4: bool = False,
) -> FourBitWeight:
    """A weight of shapes alone. One with FP8 scales has row scales too, as NVFP4 does."""
    groups = outputs, inputs // group_size
    has_row_scale = scale_dtype == ml_dtypes.float8_e4m3fn
    return FourBitWeight(
        codes=_shaped((outputs, inputs // 2), np.uint8),
        scale=_shaped(groups, scale_dtype),
        zero_point=_shaped(groups, np.uint8) if has_zero_point else None,
        row_scale=_shaped((outputs, 1), np.float32) if has_row_scale else None,
        is_fp4=is_fp4,
    )


def random_weight(declared: FourBitWeight, seed: int = 0) -> FourBitWeight:
    """Fills a weight of shapes with NumPy arrays. Its product with a standard normal vector has entries near 1."""
    rng = np.random.default_rng(seed)
    typical = declared.shape[1] ** -0.5 / 4
    scale = 2 ** rng.uniform(-1, 1, declared.scale.shape) * (typical if declared.row_scale is None else 100)
    if declared.scale.dtype == np.uint8:
        scale = np.round(np.log2(scale)) + 127
    elif not declared.is_fp4:
        scale *= rng.choice([-1, 1], scale.shape)
    parts: list[Any] = [
        rng.integers(0, 256, declared.codes.shape, np.uint8),
        scale.astype(declared.scale.dtype),
        None if declared.zero_point is None else rng.integers(0, 16, scale.shape, np.uint8),
        None if declared.row_scale is None else np.float32(rng.uniform(0.5, 2, (len(scale), 1)) * typical / 100),
    ]
    codes, scales, zero_point, row_scale = parts
    return FourBitWeight(codes, scales, zero_point, row_scale, declared.is_fp4)


def pack_and_multiply(
    matmul: FourBitMatmul, x: jax.Array, weight: FourBitWeight, group_sizes: jax.Array | None = None
) -> jax.Array:
    experts = 1 if group_sizes is None else len(group_sizes)
    packed = jax.tree.map_with_path(lambda path, array: matmul.pack(array, path[0].name, weight, experts), weight)
    return matmul(x, packed, x.dtype, group_sizes)


def four_bit_error(x: np.ndarray, weight: FourBitWeight, group_sizes: np.ndarray | None, got: ArrayLike) -> float:
    """The distance from a float32 matmul on the host. Rows after the last expert's are not compared."""
    sizes = [len(x)] if group_sizes is None else group_sizes.tolist()
    matrices = _on_host(weight).reshape(len(sizes), -1, weight.shape[1])
    runs = (slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes), strict=True))
    outputs = np.asarray(got)
    errors = [
        matmul_error(outputs[run], x[run], matrix, groups=len(sizes))
        for run, matrix in zip(runs, matrices, strict=True)
        if run.stop > run.start
    ]
    return max(errors, default=0.0)


def _on_host(weight: FourBitWeight) -> np.ndarray:
    """The matrix that a weight stands for, worked out apart from any backend."""
    numbers = np.array(FP4_VALUES if weight.is_fp4 else range(16), np.float32)
    pairs = np.stack([np.tile(numbers, 16), np.repeat(numbers, 16)], axis=1)
    values = pairs[np.asarray(weight.codes)].reshape(*weight.scale.shape, -1)
    if not weight.is_fp4:
        values -= SYMMETRIC_ZERO if weight.zero_point is None else np.asarray(weight.zero_point)[..., None]
    scale = np.asarray(weight.scale, np.float32)
    values *= (np.exp2(scale - 127) if weight.scale.dtype == np.uint8 else scale)[..., None]
    return values.reshape(weight.shape) * (1 if weight.row_scale is None else np.asarray(weight.row_scale))


def _shaped(shape: tuple[int, int], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)
