"""Bitmasks of the tokens that a sample may take next."""

import contextlib
import copy
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from meshserve.helpers import cdiv
from meshserve.serving.constraints.grammars import failure_of
from meshserve.serving.protocol.engine_messages import Constraints
from meshserve.serving.protocol.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

TOO_COMPLEX = "the output's structure is too complex to follow at speed; simplify it"
# A sample may spend this much on masks, and more for each token. An ordinary mask takes under a millisecond.
_SECONDS = 1.0
_SECONDS_A_TOKEN = 0.02


def mask_words(vocab_size: int) -> int:
    return cdiv(vocab_size, 32)


def allowing_all(rows: int, vocab_size: int) -> np.ndarray:
    return np.full((rows, mask_words(vocab_size)), 0xFFFFFFFF, np.uint32)


class TokenMask:
    """One sample's state under its grammar, allowed tokens and bad words, from which each step's mask is made."""

    def __init__(
        self, constraints: Constraints, compiled: "LLMatcher | None", vocab_size: int, generated: Sequence[int] = ()
    ) -> None:
        self._constraints = constraints
        self.compiled = compiled
        self._vocab_size = vocab_size
        self._generated = list(generated)
        # Those that it had when it came from another replica.
        self._earlier = generated
        self._seconds = 0.0

    def allowed(self) -> np.ndarray:
        """The mask for the next token. Raises RequestError if the sample cannot go on."""
        words = self._always.copy()
        if self._matcher:
            started = time.thread_time()
            words &= np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(words)]
            self._seconds += time.thread_time() - started
            if self._seconds > _SECONDS + _SECONDS_A_TOKEN * len(self._generated):
                raise RequestError(TOO_COMPLEX)
            if self._matcher.is_error():
                raise RequestError(f"the output cannot go on in its structure: {failure_of(self._matcher)}")
        for *start, last in self._constraints.banned_sequences:
            if not start or self._generated[-len(start) :] == start:
                words[last // 32] &= ~np.uint32(1 << last % 32)
        if not words.any():
            raise RequestError("allowed_token_ids, bad_words and the output's structure leave no token to choose")
        return words

    def allowed_with_draft(self, draft: Sequence[int]) -> list[np.ndarray]:
        """The mask for the next token, and the one after each draft token, up to the first that is not allowed."""
        masks = [self.allowed()]
        ahead = self._fork() if draft else self
        # A dead end is the sample's fault only if it gets there.
        with contextlib.suppress(RequestError):
            for token_id in draft:
                if not int(masks[-1][token_id // 32]) >> token_id % 32 & 1 or ahead.advance(token_id):
                    break
                masks.append(ahead.allowed())
        return masks

    def advance(self, token_id: int) -> bool:
        """Takes in a sampled token, and returns whether the output is complete, with nothing that could follow."""
        self._generated.append(token_id)
        return bool(self._matcher and self._matcher.consume_token(token_id) and self._matcher.is_stopped())

    def _fork(self) -> "TokenMask":
        fork = copy.copy(self)
        fork._generated = [*self._generated]
        fork._matcher = self._matcher and self._matcher.deep_copy()
        return fork

    # These two are made late, so that samples which are still waiting hold nothing.
    @cached_property
    def _matcher(self) -> "LLMatcher | None":
        matcher = self.compiled and self.compiled.deep_copy()
        if matcher and self._earlier:
            matcher.consume_tokens(list(self._earlier))
        return matcher

    @cached_property
    def _always(self) -> np.ndarray:
        bits = np.zeros(32 * mask_words(self._vocab_size), bool)
        bits[self._constraints.allowed_token_ids or slice(self._vocab_size)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)
