"""The interface of matmuls on weights that are packed once, as they load."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from meshserve.kernels_pallas.grouped.interface import GroupedMatmul

# The outputs of a `PackedLoRA`'s matrices are padded to a multiple of this.
LORA_ALIGNMENT = 32


class PackedLoRA(NamedTuple):
    """One layer's adapters, by slot. Each matrix is float32, and is packed as a weight is."""

    # A fused layer's projections lie one below another in both.
    a: Float[Array, "slots projections*rank in"]
    b: Float[Array, "slots out rank"]


class PackedMatmul(GroupedMatmul, Protocol):
    """Dense and grouped matmuls on one device, with float32, 16-bit or 8-bit weights. They have a derivative in x.

    Packing reorders a weight's entries and keeps its shape and type. Only these methods can read it afterwards.
    """

    def pack(self, weight: Float[Array, "groups*out in"], groups: int) -> Float[Array, "groups*out in"]: ...

    def dense(
        self,
        x: Float[Array, "rows in"],
        weight: Float[Array, "out in"],
        scale: Float[Array, "row_blocks column_blocks"] | None = None,
        *,
        dtype: DTypeLike,
    ) -> Float[Array, "rows out"]:
        """`x @ weight.T`. An FP8 or int8 weight has scales, as for an `Fp8Matmul`."""

    def dense_with_lora(
        self,
        x: Float[Array, "rows in"],
        weight: Float[Array, "out in"],
        scale: Float[Array, "row_blocks column_blocks"] | None,
        lora: PackedLoRA,
        slot_ids: Int[Array, " rows"],
        *,
        widths: Sequence[int],
        dtype: DTypeLike,
    ) -> Float[Array, "rows out"]:
        """`dense`, plus each row's own adapter if its slot exists. `widths` are the projections'. No derivative."""

    def lookup(
        self, weight: Float[Array, "out in"], scale: Float[Array, "out 1"] | None, ids: Int[Array, " ids"]
    ) -> Float[Array, "ids in"]:
        """These rows of a weight, in float32. An id outside it gives zeros."""
