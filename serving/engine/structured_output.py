"""The engine's side of structured output: grammars that are being compiled, and each request's token mask."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from meshserve.serving.constraints.compiler import Compiled, GrammarCompiler
from meshserve.serving.constraints.deadline import make_masks
from meshserve.serving.constraints.masks import TokenMask
from meshserve.serving.engine.interface import Masks
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.protocol.engine_messages import TokenRequest, Vocabulary


class StructuredOutputManager:
    """Holds requests back until their grammars are compiled, and then makes their masks for each step.

    `on_compiled` is called from another thread, and must bring its argument to `release` on the engine's.
    `fail` is given the id of a request that cannot go on, and the reason.
    """

    def __init__(
        self, vocab_size: int, on_compiled: Callable[[Compiled], None], fail: Callable[[int, str], None]
    ) -> None:
        self._vocab_size = vocab_size
        self._compiler = GrammarCompiler(on_compiled)
        self._fail = fail
        # By request id.
        self._masks: dict[int, TokenMask] = {}

    def use(self, vocabulary: Vocabulary) -> None:
        self._compiler.use(vocabulary)

    def add(self, requests: list[TokenRequest]) -> list[TokenRequest]:
        """Returns the requests that can be scheduled now. The others come from `release`."""
        ready = []
        by_grammar = defaultdict(list)
        for request in requests:
            if request.constraints and request.constraints.grammar:
                by_grammar[request.constraints.grammar].append(request)
            else:
                ready.append(request)
        for grammar, sharing in by_grammar.items():
            self._compiler.hold(grammar, sharing)
        return self._with_masks(ready, None)

    def release(self, compiled: Compiled) -> list[TokenRequest]:
        """Returns the requests that were waiting for this grammar, or fails them if it did not compile."""
        requests = self._compiler.release(compiled)
        if not isinstance(compiled.outcome, Exception):
            return self._with_masks(requests, compiled.outcome)
        for request in requests:
            self._fail(request.id, str(compiled.outcome))
        return []

    def remove(self, request_id: int) -> None:
        self._compiler.held.pop(request_id, None)
        self._masks.pop(request_id, None)

    def constrains(self, batch: SchedulerOutput) -> bool:
        """Whether some request in the batch samples under a mask."""
        return bool(self._drafts(batch))

    def masks_for(self, batch: SchedulerOutput) -> Masks:
        """The masks of the batch's constrained requests. The host must have all their earlier tokens."""
        drafts = self._drafts(batch)
        masks: dict[int, list[np.ndarray]] = {}
        for request_id, outcome in make_masks({number: self._masks[number] for number in drafts}, drafts).items():
            if isinstance(outcome, ValueError):
                self._fail(request_id, str(outcome))
            else:
                masks[request_id] = outcome
        return masks

    def advance(self, request_id: int, token_id: int) -> bool:
        """Takes in a sampled token, and returns whether it completes the request's structure."""
        return self._masks[request_id].advance(token_id)

    def _with_masks(self, requests: list[TokenRequest], matcher: Any) -> list[TokenRequest]:
        for request in requests:
            if request.constraints:
                self._masks[request.id] = TokenMask(
                    request.constraints, matcher, self._vocab_size, request.generated or ()
                )
        return requests

    def _drafts(self, batch: SchedulerOutput) -> dict[int, tuple[int, ...]]:
        """By request id, the draft tokens of those that sample under a mask."""
        if not self._masks:
            return {}
        sampling = {chunk.sequence.request.id: chunk.draft for chunk in batch.chunks if chunk.samples}
        return {request_id: draft for request_id, draft in sampling.items() if request_id in self._masks}
