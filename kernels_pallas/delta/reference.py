"""The gated delta rule in plain XLA: the reference for the kernel, and the path for CPUs.

A prompt is cut into blocks. Within a block the rule is a triangular system, which matmuls solve for all its tokens at
once; only the state passes from block to block. Both loops stop where the real tokens do.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from meshserve.helpers import cdiv
from meshserve.kernels_pallas.delta.interface import DeltaTokens, StateRows
from meshserve.kernels_pallas.runs import ITERATION_BYTES, locate

BLOCK_TOKENS = 64
# Up to here a row is cheaper a token at a time, and drafts need the state after every token.
SHORT_ROW_TOKENS = 8
_GPU_BLOCKS_AT_ONCE = 8

# By default a GPU rounds float32 operands to 10 bits, and a state would gather those errors.
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@dataclass(frozen=True)
class XlaDeltaRule:
    """`DeltaRule` in plain XLA."""

    # A GPU waits for the host at each iteration of a loop, so there one takes several rows or blocks.
    on_gpu: bool = False

    @property
    def name(self) -> str:
        return "XLA"

    def decode(self, tokens: DeltaTokens, states: Array, rows: StateRows) -> tuple[Array, Array]:
        count = len(tokens.values)
        state_bytes = states[0].size * states.dtype.itemsize
        at_once = min(max(ITERATION_BYTES // (2 * state_bytes), 1), len(rows.counts)) if self.on_gpu else 1
        is_real = rows.counts > 0

        def take_rows(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, past_end = locate(iteration * at_once + jnp.arange(at_once), is_real.astype(jnp.int32))
            counts = jnp.where(past_end == 0, rows.counts[row], 0)

            def take_tokens(offset: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                outputs, states, state = carry
                indices = jnp.where(offset < counts, rows.starts[row] + offset, count)
                query, key, value, log_decay, strength = _gathered(tokens, indices)
                state *= jnp.exp(log_decay)[..., None, None]
                update = strength[..., None] * (value - (key[..., None] * state).sum(axis=-2))
                state += key[..., None] * update[..., None, :]
                outputs = outputs.at[indices].set((query[..., None] * state).sum(axis=-2), mode="drop")
                slots = rows.writes.at[indices].get(mode="fill", fill_value=len(states))
                return outputs, states.at[slots].set(state, mode="drop"), state

            state = carry[1].at[rows.reads[row]].get(mode="fill", fill_value=0)
            return lax.fori_loop(0, counts.max(), take_tokens, (*carry, state))[:2]

        return lax.fori_loop(0, cdiv(is_real.sum(), at_once), take_rows, (jnp.zeros_like(tokens.values), states))

    def prefill(self, tokens: DeltaTokens, states: Array, rows: StateRows) -> tuple[Array, Array]:
        is_short = rows.counts <= SHORT_ROW_TOKENS
        outputs, states = self.decode(tokens, states, rows._replace(counts=jnp.where(is_short, rows.counts, 0)))
        return self._in_blocks(tokens, outputs, states, rows._replace(counts=jnp.where(is_short, 0, rows.counts)))

    def _in_blocks(self, tokens: DeltaTokens, outputs: Array, states: Array, rows: StateRows) -> tuple[Array, Array]:
        count = len(outputs)
        size = min(BLOCK_TOKENS, count)
        at_once = min(cdiv(count, size), _GPU_BLOCKS_AT_ONCE) if self.on_gpu else 1
        blocks = _Blocks.of(rows, size, no_slot=len(states))

        def pass_state(carry: tuple[Array, Array], block: tuple[_Solved, _Blocks]) -> tuple[tuple[Array, Array], Array]:
            states, state = carry
            solved, own = block
            state = jnp.where(own.opens_row, states.at[own.reads].get(mode="fill", fill_value=0), state)
            updates = solved.values - _matmul(solved.keys, state)
            attended = _matmul(solved.queries, state) + _matmul(solved.scores, updates)
            state = solved.decay * state + _matmul(solved.last_keys.mT, updates)
            return (states.at[own.writes].set(state, mode="drop"), state), attended.swapaxes(0, 1)

        def take_blocks(iteration: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outputs, states, state = carry
            numbers = iteration * at_once + jnp.arange(at_once)
            own = jax.tree.map(lambda field: field.at[numbers].get(mode="clip"), blocks)
            indices = jnp.where(jnp.arange(size) < own.lengths[:, None], own.starts[:, None] + jnp.arange(size), count)
            solved = _solve(DeltaTokens(*(x.swapaxes(1, 2) for x in _gathered(tokens, indices))))
            (states, state), attended = lax.scan(pass_state, (states, state), (solved, own))
            return outputs.at[indices].set(attended, mode="drop"), states, state

        iterations = cdiv(jnp.count_nonzero(blocks.lengths), at_once)
        return lax.fori_loop(0, iterations, take_blocks, (outputs, states, jnp.zeros(states.shape[1:])))[:2]


class _Blocks(NamedTuple):
    """The blocks of a step, in order, and then empty ones. A block ends early where a state is to be written."""

    starts: Int[Array, " blocks"]
    lengths: Int[Array, " blocks"]
    opens_row: Array
    reads: Int[Array, " blocks"]
    writes: Int[Array, " blocks"]

    @classmethod
    def of(cls, rows: StateRows, size: int, no_slot: int) -> "_Blocks":
        count = len(rows.writes)
        numbers = jnp.arange(count)
        offsets = numbers[:, None] - rows.starts
        membership = (offsets >= 0) & (offsets < rows.counts)
        is_real = membership.any(axis=1)
        row = membership.argmax(axis=1)
        opens_row = numbers == rows.starts[row]
        last_cut = lax.cummax(jnp.where(opens_row | jnp.roll(rows.writes < no_slot, 1), numbers, 0))
        opens_block = is_real & ((numbers - last_cut) % size == 0)
        block = jnp.where(is_real, jnp.cumsum(opens_block) - 1, count + 1)
        starts = jnp.full(count + 1, count - 1).at[block].min(numbers, mode="drop")
        lengths = jnp.zeros(count + 1, jnp.int32).at[block].add(1, mode="drop")
        writes = jnp.where(lengths > 0, rows.writes[starts + lengths - 1], no_slot)
        return cls(starts, lengths, opens_row[starts] & (lengths > 0), rows.reads[row[starts]], writes)


class _Solved(NamedTuple):
    """What blocks add up to, apart from the state S that each starts with. Its updates are `values - keys @ S`."""

    values: Float[Array, "blocks heads tokens value_dim"]
    keys: Float[Array, "blocks heads tokens key_dim"]
    # Decayed from the block's start.
    queries: Float[Array, "blocks heads tokens key_dim"]
    # What each token's output takes of each update.
    scores: Float[Array, "blocks heads tokens tokens"]
    # Decayed to the block's end.
    last_keys: Float[Array, "blocks heads tokens key_dim"]
    decay: Float[Array, "blocks heads 1 1"]


def _solve(blocks: DeltaTokens) -> _Solved:
    """Takes arrays that start with [blocks, heads, tokens]."""
    queries, keys, values, log_decays, strengths = blocks
    so_far = jnp.cumsum(log_decays, axis=-1)[..., None]
    total = so_far[..., -1:, :]
    decays = jnp.exp(jnp.where(np.tri(keys.shape[-2], dtype=bool), so_far - so_far.mT, -jnp.inf))
    strengths = strengths[..., None]
    inverse = _unit_lower_inverse(strengths * decays * _matmul(keys, keys.mT))
    return _Solved(
        values=_matmul(inverse, strengths * values),
        keys=_matmul(inverse, strengths * jnp.exp(so_far) * keys),
        queries=jnp.exp(so_far) * queries,
        scores=decays * _matmul(queries, keys.mT),
        last_keys=jnp.exp(total - so_far) * keys,
        decay=jnp.exp(total),
    )


def _unit_lower_inverse(matrix: Float[Array, "*batch n n"]) -> Array:
    """Inverts the identity plus the part below the diagonal, by joining diagonal blocks in pairs.

    A series of its powers would take as few matmuls, but overflows when the keys are alike.
    """
    size = matrix.shape[-1]
    rows, columns = np.indices((size, size))
    inverse = jnp.eye(size) - jnp.where((rows > columns) & (rows ^ columns == 1), matrix, 0)
    for level in range(1, (size - 1).bit_length()):
        joins_pair = (rows > columns) & ((rows ^ columns) >> level == 1)
        inverse -= _matmul(inverse, _matmul(jnp.where(joins_pair, matrix, 0), inverse))
    return inverse


def _gathered(tokens: DeltaTokens, indices: Array) -> DeltaTokens:
    """These tokens, with a query and a key for every value head. One past the end changes no state."""
    queries, keys, *rest = (x.at[indices].get(mode="fill", fill_value=0) for x in tokens)
    group = tokens.values.shape[1] // tokens.keys.shape[1]
    return DeltaTokens(queries.repeat(group, axis=-2), keys.repeat(group, axis=-2), *rest)
