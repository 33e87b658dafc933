"""What a layer is told of the tokens in a step, besides their hidden states."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
from jaxtyping import Array, Int

from meshserve.kernels_pallas.attention.interface import Lookaheads, PagedAttention, PagedRows
from meshserve.kernels_pallas.delta.interface import StateRows
from meshserve.model.layers.linear import LoRASlotIds


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedBatch:
    """A step's metadata for one KV cache group: positions, page tables, and the kernels to run."""

    positions: Int[Array, " tokens"]
    # A padding token names a page past the end, so nothing is written for it.
    token_pages: Int[Array, " tokens"]
    rows: PagedRows
    adapters: LoRASlotIds
    lookaheads: Lookaheads
    # None unless the model has recurrent layers.
    states: StateRows | None
    attention: PagedAttention = field(metadata={"static": True})
    # Whether every token has a row of its own.
    is_decode: bool = field(metadata={"static": True})
    # Whether no row reads another's new token, so that one kernel can both store and attend.
    can_fuse: bool = field(metadata={"static": True})

    def for_part(self, part: int, parts: int) -> "PagedBatch":
        """The batch of a layer that sees each page as `parts` smaller ones, and has one of them."""
        if parts == 1:
            return self
        rows = self.rows._replace(page_table=self.rows.page_table * parts + part)
        return replace(self, token_pages=self.token_pages * parts + part, rows=rows)


class PackedBatch(NamedTuple):
    """The metadata for tuning: whole sequences packed end to end, with no cache."""

    positions: Int[Array, " tokens"]
    adapters: LoRASlotIds


Batch = PagedBatch | PackedBatch
