"""The engine: token ids in, token ids out, with the next step always planned while this one runs."""

import logging
from collections import defaultdict
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.config import EngineConfig
from meshserve.serving.constraints.compiler import Compiled, GrammarCompiler
from meshserve.serving.constraints.deadline import make_masks
from meshserve.serving.constraints.masks import TokenMask
from meshserve.serving.execution.results import PendingStep
from meshserve.serving.execution.startup import start_runner
from meshserve.serving.messages import (
    Abort,
    Command,
    EngineError,
    StepReport,
    Submit,
    TokenRequest,
    TokenUpdate,
    Vocabulary,
)
from meshserve.serving.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, config: EngineConfig, folder: ModelFolder) -> None:
        self.runner, self.info = start_runner(config, folder)
        self._scheduler = Scheduler(self.runner.capacity, prefix_caching=config.enable_prefix_caching)
        self._in_flight: PendingStep | None = None
        # Both by request id.
        self._masks: dict[int, TokenMask] = {}
        self._failures: dict[int, str] = {}

    def run(self, commands: SimpleQueue[Any], report: Callable[[StepReport | EngineError], None]) -> None:
        """Serves until it is shut down or fails, and then frees the devices. `commands` brings `Command`s."""
        self._compiler = GrammarCompiler(commands.put)
        try:
            while self._take_commands(commands):
                report(self._step())
        except Exception as error:
            logger.exception("The engine failed.")
            report(EngineError(f"the engine failed: {type(error).__name__}: {error}"))
        finally:
            self._in_flight = None
            self.runner.close()

    def _take_commands(self, commands: SimpleQueue[Command | Compiled]) -> bool:
        """Applies those that have arrived, waiting for one if there is nothing else to do. False means shut down."""
        idle = not self._scheduler and self._in_flight is None
        while idle or not commands.empty():
            match commands.get():
                case Submit(requests):
                    self._submit(requests)
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._remove(request_id)
                case Vocabulary() as vocabulary:
                    self._compiler.use(vocabulary)
                case Compiled(_, outcome) as compiled:
                    for request in self._compiler.release(compiled):
                        if isinstance(outcome, Exception):
                            self._failures[request.id] = str(outcome)
                        else:
                            self._add(request, outcome)
                case _:
                    return False
            idle = False
        return True

    def _submit(self, requests: list[TokenRequest]) -> None:
        by_grammar = defaultdict(list)
        for request in requests:
            if request.constraints and request.constraints.grammar:
                by_grammar[request.constraints.grammar].append(request)
            else:
                self._add(request)
        for grammar, sharing in by_grammar.items():
            self._compiler.hold(grammar, sharing)

    def _add(self, request: TokenRequest, matcher: Any = None) -> None:
        if request.constraints:
            self._masks[request.id] = TokenMask(request.constraints, matcher, self.info.vocab_size)
        self._scheduler.add(request)

    def _remove(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._compiler.held.pop(request_id, None)
        self._masks.pop(request_id, None)

    def _step(self) -> StepReport:
        plan, previous = self._scheduler.plan(), self._in_flight
        self._in_flight, updates = None, []
        if plan.chunks:
            finished = self.runner.forward(plan)
            masked = [c.sequence.request.id for c in plan.chunks if c.samples and c.sequence.request.id in self._masks]
            if masked and previous:
                # A mask depends on the token before. The model is running meanwhile, so the devices do not wait.
                updates, previous = self._collect(previous), None
            self._in_flight = self.runner.read_out(plan, finished, self._allowed_tokens(masked))
        updates += self._collect(previous) if previous else []
        failures, self._failures = self._failures, {}
        return StepReport(updates, self._scheduler.load, failures)

    def _allowed_tokens(self, request_ids: list[int]) -> dict[int, np.ndarray]:
        allowed = {}
        for request_id, outcome in make_masks({n: self._masks[n] for n in request_ids if n in self._masks}).items():
            if isinstance(outcome, ValueError):
                self._failures[request_id] = str(outcome)
                self._remove(request_id)
            else:
                allowed[request_id] = outcome
        return allowed

    def _collect(self, step: PendingStep) -> list[TokenUpdate]:
        step.finished.block_until_ready()
        for rows in step.prompt_rows:
            for sequence, _, scores in rows.read():
                assert scores is not None
                sequence.prompt_scores.append(scores)

        updates = []
        for sequence, token_id, scores in step.sampled_rows.read() if step.sampled_rows else ():
            request = sequence.request
            if request.id not in self._scheduler:
                # It was aborted, or stopped in the step before, after this one had been planned.
                continue
            first = sequence.generated == 0
            prompt_scores = sequence.prompt_scores if first and request.params.prompt_logprobs is not None else None
            finish_reason = self._scheduler.record(sequence, token_id)
            if (mask := self._masks.get(request.id)) and mask.advance(token_id):
                finish_reason = "stop"
            if finish_reason:
                self._remove(request.id)
            cached_tokens = sequence.cached_tokens or 0
            updates.append(TokenUpdate(request.id, token_id, finish_reason, scores, cached_tokens, prompt_scores))
        return updates
