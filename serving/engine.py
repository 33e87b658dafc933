"""The engine: token ids in, token ids out, with the next step always planned while this one runs."""

from collections import defaultdict, deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from meshserve.serving.config import EngineConfig
from meshserve.serving.constraints.compiler import Compiled, GrammarCompiler
from meshserve.serving.constraints.deadline import make_masks
from meshserve.serving.constraints.masks import TokenMask
from meshserve.serving.execution.results import PendingStep
from meshserve.serving.execution.runner import Runner
from meshserve.serving.messages import (
    Abort,
    Command,
    EngineInfo,
    StepReport,
    Submit,
    TokenRequest,
    TokenUpdate,
    Vocabulary,
)
from meshserve.serving.progress import Progress
from meshserve.serving.scheduling.scheduler import Scheduler


class Engine:
    def __init__(self, runner: Runner, info: EngineInfo, config: EngineConfig, progress: Progress) -> None:
        self._runner, self._info, self._progress = runner, info, progress
        self._scheduler = Scheduler(runner.capacity, prefix_caching=config.enable_prefix_caching)
        # Oldest first.
        self._in_flight: deque[PendingStep] = deque()
        # Both by request id.
        self._masks: dict[int, TokenMask] = {}
        self._failures: dict[int, str] = {}

    def run(self, commands: SimpleQueue[Any], report: Callable[[StepReport], object]) -> None:
        """Serves until it is shut down. `commands` brings `Command`s."""
        self._compiler = GrammarCompiler(commands.put)
        while self._take_commands(commands):
            report(self._step())

    def _take_commands(self, commands: SimpleQueue[Command | Compiled]) -> bool:
        """Applies those that have arrived, waiting for one if there is nothing else to do. False means shut down."""
        idle = not (self._scheduler or self._in_flight)
        while idle or not commands.empty():
            self._progress.set_scheduling(not idle)
            command = commands.get()
            self._progress.set_scheduling(True)
            match command:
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
            self._masks[request.id] = TokenMask(request.constraints, matcher, self._info.vocab_size)
        self._scheduler.add(request)

    def _remove(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._compiler.held.pop(request_id, None)
        self._masks.pop(request_id, None)

    def _step(self) -> StepReport:
        plan, stages, updates = self._scheduler.plan(), self._runner.capacity.stages, []
        if plan.chunks:
            self._runner.forward(plan)
            masked = [c.sequence.request.id for c in plan.chunks if c.samples and c.sequence.request.id in self._masks]
            if masked and self._in_flight and stages == 1:
                # A mask depends on the token before. The model is running meanwhile, so the devices do not wait.
                updates = self._collect()
            self._in_flight.append(self._runner.read_out(plan, self._allowed_tokens(masked)))
        if len(self._in_flight) >= (max(stages, 2) if plan.chunks else 1):
            updates += self._collect()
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

    def _collect(self) -> list[TokenUpdate]:
        scored, sampled = self._in_flight.popleft().read()
        for sequence, _, scores in scored:
            assert scores is not None
            sequence.prompt_scores.append(scores)

        updates = []
        for sequence, token_id, scores in sampled:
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
