"""Random problems for the delta rule, and how far an implementation's answer is from the rule as it is written."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from meshserve.kernels_pallas.delta.interface import DeltaTokens, StateRows


class DeltaCase(NamedTuple):
    """The arguments of `decode` or `prefill`, on the host."""

    tokens: DeltaTokens
    states: np.ndarray
    rows: StateRows

    def expected(self) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the pool, worked out a token at a time."""
        queries, keys, values, log_decays, strengths = map(np.asarray, self.tokens)
        group = values.shape[1] // keys.shape[1]
        outputs = np.zeros_like(values)
        states = self.states.copy()
        for start, count, read in zip(*map(np.asarray, self.rows[:3]), strict=True):
            if not count:
                continue
            state = self.states[read].copy() if read < len(states) else np.zeros_like(states[0])
            for token in range(start, start + count):
                query, key = (x[token].repeat(group, axis=0)[:, None] for x in (queries, keys))
                state *= np.exp(log_decays[token])[:, None, None]
                state += key.mT * (strengths[token][:, None, None] * (values[token][:, None] - key @ state))
                outputs[token] = (query @ state)[:, 0]
                if (write := self.rows.writes[token]) < len(states):
                    states[write] = state
        return outputs, states


def random_delta_case(
    counts: Sequence[int], *, heads: int, key_heads: int, key_dim: int, value_dim: int, tokens: int | None = None
) -> DeltaCase:
    """Rows of these lengths, which in turn update a slot in place, start from zeros, and go on from a snapshot.

    A row of several tokens also writes its state partway. `tokens` pads the step.
    """
    rng = np.random.default_rng(0)
    total = tokens or sum(counts)
    real = np.flatnonzero(counts)
    slots = rng.permutation(3 * len(real)).astype(np.int32).reshape(3, -1)
    starts = np.cumsum([0, *counts[:-1]], dtype=np.int32)
    reads = np.zeros(len(counts), np.int32)
    reads[real] = np.choose(np.arange(len(real)) % 3, [slots[0], slots.size, slots[1]])
    writes = np.full(total, slots.size, np.int32)
    for number, row in enumerate(real.tolist()):
        writes[starts[row] + counts[row] // 4] = slots[2, number]
        writes[starts[row] + counts[row] - 1] = slots[0, number]

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    # Keys that are alike, as a repeated token's are, make the blocks' systems hard.
    queries, keys = (normal(total, key_heads, key_dim) + 2 * normal(key_heads, key_dim) for _ in range(2))
    queries, keys = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, keys))
    log_decays = -np.exp(2 * normal(total, heads) - 4)
    inputs = queries, keys, normal(total, heads, value_dim), log_decays, 1 / (1 + np.exp(normal(total, heads) - 2))
    return DeltaCase(
        DeltaTokens._make(inputs),
        normal(slots.size, heads, key_dim, value_dim),
        StateRows._make([starts, np.array(counts, np.int32), reads, writes]),
    )


def delta_error(case: DeltaCase, result: tuple[ArrayLike, ArrayLike]) -> float:
    """The largest difference in the outputs and the pool, including the slots that must not change."""
    errors = (np.abs(np.asarray(got) - expected) for got, expected in zip(result, case.expected(), strict=True))
    return max(float(np.nan_to_num(error, nan=np.inf).max()) for error in errors)
