"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from typing import Self

import jax

# The shared memory that one block may opt in to. The cards not listed allow 99 KiB.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may use.

    @classmethod
    def of(cls, device: jax.Device) -> Self:
        major, minor = map(int, device.compute_capability.split("."))
        by_capability = _SHARED_KIB.get((major, minor), 99) * 1024
        return cls((major, minor), device.core_count, getattr(device, "shared_memory_per_block_optin", by_capability))

    @property
    def has_tma(self) -> bool:
        """Whether it has the tensor memory accelerator, a copy engine. Older cards use cp.async."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper multiplies straight from shared memory this way. All others use mma."""
        return self.capability[0] == 9
