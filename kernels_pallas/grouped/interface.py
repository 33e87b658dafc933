"""The interface of grouped matmuls."""

from typing import Protocol

from jaxtyping import Array, Float, Int


class GroupedMatmul(Protocol):
    """On one device, `x[run] @ weight[group].T` for each group's run of rows. An empty group's weight is not read.

    The runs lie end to end. Any rows after them must be zeros, and their outputs are undefined. An FP8 weight comes
    with float32 scales that tile each group evenly.
    """

    @property
    def name(self) -> str: ...

    def __call__(
        self,
        x: Float[Array, "rows in"],
        weight: Float[Array, "groups out in"],
        scale: Float[Array, "groups row_blocks column_blocks"] | None,
        group_sizes: Int[Array, " groups"],
    ) -> Float[Array, "rows out"]: ...
