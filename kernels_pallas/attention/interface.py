"""The interface of paged attention: what every backend is given, and what it must return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class KVPages(NamedTuple):
    """One layer's paged KV cache. Every entry is finite, including the ones no request owns."""

    keys: Float[Array, "pages kv_heads page_size head_dim"]
    values: Float[Array, "pages kv_heads page_size head_dim"]


class PagedRows(NamedTuple):
    """The sequences of one step. Rows that only pad the batch come last, with no context and no queries."""

    # Entries past a row's context name some valid page, whose contents must not matter.
    page_table: Int[Array, "rows max_pages"]
    # Tokens in the cache, counting this step's: a row's queries are its last tokens.
    context_lens: Int[Array, " rows"]
    # Row r owns queries [query_starts[r], query_starts[r + 1]). Decode ignores it: query r is row r's.
    query_starts: Int[Array, " rows+1"]


@dataclass(frozen=True)
class AttentionParams:
    """How a layer's queries weigh its keys: all that a kernel is compiled for, besides shapes."""

    scale: float
    # A query sees this many keys, its own included.
    window: int | None = None
    # Scaled scores become soft_cap * tanh(score / soft_cap).
    soft_cap: float | None = None
    # Whether the layer passes `sinks`.
    has_sinks: bool = False
    # Whether an image's tokens see each other. The layer then passes `lookaheads` to prefill.
    bidirectional_images: bool = False
    # For latent attention, whose values are the first so many channels of its keys. The outputs are that wide, there
    # is one KV head, and `keys` and `values` are the same array.
    latent_size: int | None = None


# For each query head, one more logit in its softmax, which is not scaled and has no value.
Sinks: TypeAlias = Float[Array, " heads"] | None
# For each query, how many of the later tokens of its row it sees too. They are always in the same step.
Lookaheads: TypeAlias = Int[Array, " tokens"] | None


# Rope and both cache writes, as one kernel. `MosaicAttention.store` has the arguments.
Store = Callable[..., tuple[Array, KVPages]]
# The same followed by decode, as one kernel. `MosaicAttention.store_and_decode` has the arguments.
StoreAndDecode = Callable[..., tuple[Array, KVPages]]


class PagedAttention(Protocol):
    """A paged attention backend, on one device. Query head h reads KV head h // (heads // kv_heads).

    The step's keys and values are already in the cache. Outputs for padding queries are zero.
    """

    @property
    def name(self) -> str: ...

    @property
    def interpreted(self) -> bool:
        """Whether it runs in Pallas's interpreter."""

    @property
    def fused_store(self) -> Store | None:
        """The kernel for rope and the cache writes, or None where XLA does them."""

    @property
    def fused_decode(self) -> StoreAndDecode | None:
        """The kernel for the store and decode together, or None where they run apart."""

    def unsupported(
        self, head_dim: int, dtype: DTypeLike, page_size: int, cache_dtype: DTypeLike, params: AttentionParams
    ) -> str | None:
        """Why such a layer is left to XLA, if it is."""

    def decode(
        self,
        queries: Float[Array, "rows heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
    ) -> Float[Array, "rows heads head_dim"]: ...

    def prefill(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        cache: KVPages,
        rows: PagedRows,
        params: AttentionParams,
        sinks: Sinks = None,
        lookaheads: Lookaheads = None,
    ) -> Float[Array, "tokens heads head_dim"]: ...
