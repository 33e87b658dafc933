"""The native matmuls with 4-bit weights. csrc/four_bit.inc has the kernels."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from meshserve.kernels_pallas.four_bit.interface import FourBitWeight
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul

# The outputs of the widest panel, and the codes in one word of it.
_PANEL_OUTPUTS = 32
_WORD_CODES = 8
_PACKED_PARTS = "codes", "scale", "zero_point"


@dataclass(frozen=True)
class NativeFourBitMatmul:
    """A `FourBitMatmul` that widens codes in registers. Its results are as precise as float32's."""

    name: str

    def left_to_xla(self, weight: FourBitWeight, experts: int, dtype: DTypeLike | None = None) -> str | None:
        """Why the kernel does not take a weight, if it does not. It takes activations of any type."""
        outputs = weight.shape[0] // experts
        if outputs % _PANEL_OUTPUTS or weight.group_size % _WORD_CODES:
            sizes = f"outputs in multiples of {_PANEL_OUTPUTS} and groups in multiples of {_WORD_CODES}"
            return f"the kernel takes {sizes}, not {outputs} and {weight.group_size}"
        return None

    def pack(self, array: Array, part: str, declared: FourBitWeight, experts: int) -> Array:
        is_packed = part in _PACKED_PARTS and not self.left_to_xla(declared, experts)
        return _pack_panels(array, part, undo=False) if is_packed else array

    def unpack(self, weight: FourBitWeight, experts: int) -> FourBitWeight:
        if self.left_to_xla(weight, experts):
            return weight
        parts = {part: array for part in _PACKED_PARTS if (array := getattr(weight, part)) is not None}
        return replace(weight, **{part: _pack_panels(array, part, undo=True) for part, array in parts.items()})  # type: ignore[arg-type]

    def __call__(self, x: Array, weight: FourBitWeight, dtype: DTypeLike, group_sizes: Array | None = None) -> Array:
        experts = 1 if group_sizes is None else len(group_sizes)
        if self.left_to_xla(weight, experts):
            return XlaFourBitMatmul()(x, weight, dtype, group_sizes)
        # The second result is scratch memory. An empty array is how the FFI is given None.
        shapes = (len(x), weight.shape[0] // experts), x.shape
        call = jax.ffi.ffi_call("meshserve_four_bit_matmul", [jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes])
        y, _ = call(
            x.astype(jnp.float32),
            weight.codes,
            weight.scale,
            jnp.zeros((0, 0), jnp.uint8) if weight.zero_point is None else weight.zero_point,
            jnp.zeros((0, 0), jnp.float32) if weight.row_scale is None else weight.row_scale,
            jnp.zeros(0, jnp.int32) if group_sizes is None else group_sizes,
            groups=np.int64(experts),
            is_fp4=weight.is_fp4,
        )
        return y.astype(dtype)


def _pack_panels(array: Array, part: str, *, undo: bool) -> Array:
    element_bytes = _WORD_CODES // 2 if part == "codes" else array.dtype.itemsize
    call = jax.ffi.ffi_call("meshserve_pack_panels", jax.ShapeDtypeStruct(array.shape, array.dtype))
    return call(array, element_bytes=np.int64(element_bytes), undo=undo)
