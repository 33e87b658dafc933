"""What the kernels need to know about a GPU."""

from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

# The shared memory that one block may opt in to. The cards not listed allow 99 KiB.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}
_RESERVED_BYTES = 1024  # CUDA keeps this much of a multiprocessor's shared memory for each block.


@dataclass(frozen=True)
class Card:
    """A GPU's compute capability, multiprocessor count and shared memory."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may use.
    name: str = field(default="", compare=False)  # Its key in the tuning table.

    @classmethod
    def of(cls, device: jax.Device) -> Self:
        major, minor = map(int, device.compute_capability.split("."))
        by_capability = _SHARED_KIB.get((major, minor), 99) * 1024
        shared_bytes = getattr(device, "shared_memory_per_block_optin", by_capability)
        return cls((major, minor), device.core_count, shared_bytes, device.device_kind)

    @property
    def has_tma(self) -> bool:
        """Whether it has the tensor memory accelerator, a copy engine. Older cards use cp.async."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        """Whether it has wgmma, which multiplies straight from shared memory. Only Hopper does; the others use mma."""
        return self.capability[0] == 9

    @property
    def too_old(self) -> str | None:
        """Why no kernel runs on it, if none does."""
        if self.capability < (8, 0):
            return "the kernels need compute capability 8.0 or later, not {}.{}".format(*self.capability)
        return None

    def unsupported(self, dtype: DTypeLike) -> str | None:
        """Why no kernel can multiply activations of this type here, if none can."""
        if self.too_old:
            return self.too_old
        if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
            return f"the kernels take bfloat16 or float16, not {jnp.dtype(dtype).name}"
        return None

    def shared_bytes_each(self, residents: int) -> int:
        """The most that a block may use if a multiprocessor is to run this many at once."""
        return (self.shared_bytes + _RESERVED_BYTES) // residents - _RESERVED_BYTES


def card_and_interpreter(device: jax.Device) -> tuple[Card, plgpu.InterpretGPUParams | None]:
    """A device's `Card`, and the interpreter's settings if it is a CPU, which runs the kernels of a small Hopper."""
    if device.platform == "cpu":
        return Card((9, 0), multiprocessors=2, shared_bytes=227 << 10), plgpu.InterpretGPUParams()
    return Card.of(device), None
