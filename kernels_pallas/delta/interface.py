"""The interface of the gated delta rule. For each token and value head, in float32, with S its [key, value] state:

S = exp(log_decay) * S
S += outer(key, strength * (value - key @ S))
output = query @ S
"""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Float, Int


class DeltaTokens(NamedTuple):
    """A step's tokens, all in float32. Value head h has the query and key of head h // (heads // key_heads)."""

    queries: Float[Array, "tokens key_heads key_dim"]
    keys: Float[Array, "tokens key_heads key_dim"]
    values: Float[Array, "tokens heads value_dim"]
    log_decays: Float[Array, "tokens heads"]
    strengths: Float[Array, "tokens heads"]


class StateRows(NamedTuple):
    """The sequences of one step, and the slots of the state pool that they read and write.

    A slot past the pool's end means none: a state of zeros to read, or nothing to write. No row reads or writes a slot
    that another row writes, but it may write the one that it reads.
    """

    # Row r has the tokens [starts[r], starts[r] + counts[r]). A row with none may be anywhere, and does nothing.
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    # The slot with the state before the row's first token.
    reads: Int[Array, " rows"]
    # The slot that takes the state after each token.
    writes: Int[Array, " tokens"]


class DeltaRule(Protocol):
    """A backend for the delta rule, on one device. It updates the pool in place.

    The outputs of tokens that are in no row are zero.
    """

    @property
    def name(self) -> str: ...

    def decode(
        self, tokens: DeltaTokens, states: Float[Array, "slots heads key_dim value_dim"], rows: StateRows
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """A token at a time. It suits rows of one token or a few."""

    def prefill(
        self, tokens: DeltaTokens, states: Float[Array, "slots heads key_dim value_dim"], rows: StateRows
    ) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
        """For rows of any length."""
