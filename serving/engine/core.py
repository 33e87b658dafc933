"""The engine's loop: token ids in, token ids out. It schedules a step while the last one runs, and imports no JAX."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.constraints.compiler import Compiled
from meshserve.serving.engine.interface import Runner, StepFuture
from meshserve.serving.engine.kv_connector import BetweenSteps, HostConnector
from meshserve.serving.engine.scheduler.output import SchedulerOutput
from meshserve.serving.engine.scheduler.scheduler import Scheduler
from meshserve.serving.engine.scheduler.sequence import Sequence
from meshserve.serving.engine.spec_decode.speculator import make_speculator
from meshserve.serving.engine.structured_output import StructuredOutputManager
from meshserve.serving.protocol.engine_messages import (
    Abort,
    Command,
    ForgetAdapter,
    NewWeights,
    ResetPrefixCache,
    StepReport,
    Submit,
    TokenRequest,
    TokenUpdate,
    Trace,
    UtilityCall,
    UtilityResult,
    Vocabulary,
)
from meshserve.serving.util.progress import Progress

# Names a span of the host's time in a profile, as `jax.profiler.TraceAnnotation` does.
Span = Callable[..., contextlib.AbstractContextManager[Any]]


class Engine:
    """Takes `Command`s from a queue, and runs their requests in continuous batches."""

    def __init__(
        self,
        runner: Runner,
        config: EngineConfig,
        commands: SimpleQueue[Any],
        span: Span = lambda *_, **__: contextlib.nullcontext(),
        connector: HostConnector | None = None,
    ) -> None:
        self._connector = connector
        # Whether the last step had nothing to run or to wait for.
        self._is_blocked = False
        self._runner = runner
        self._commands = commands
        self._span = span
        # In a pipeline, and after a draft, a sequence's next token has to come from the host.
        fast_path = runner.capacity.stages == 1 and not config.speculation
        prefix_caching = config.enable_prefix_caching and not runner.capacity.computes_every_token
        self._scheduler = Scheduler(
            runner.capacity,
            prefix_caching=prefix_caching,
            fast_path=fast_path,
            policy=config.scheduling_policy,
            connector=connector,
        )
        self._speculator = make_speculator(runner, self._scheduler, config)
        self._structured = StructuredOutputManager(runner.vocab_size, commands.put, self._fail)
        # Both oldest first.
        self._in_flight: deque[tuple[SchedulerOutput, StepFuture]] = deque()
        self._utility_calls: deque[UtilityCall] = deque()
        # By request id, since the last report.
        self._failures: dict[int, str] = {}
        self._fast_path_tokens: dict[int, int] = {}
        self._adapters: dict[bytes, Adapter] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler or self._in_flight or self._utility_calls)

    def run(self, report: Callable[[StepReport], object], progress: Progress) -> None:
        """Serves until it is shut down."""
        while self.take_commands(progress):
            report(self.step())

    def step(self) -> StepReport:
        """Schedules, executes and samples one batch, and then updates the requests from an earlier one."""
        draft_counts = self._speculator.draft_counts() if self._speculator else {}
        if self._in_flight and (draft_counts or self._utility_calls or self._in_flight[-1][0].draft_tokens):
            # Each of these needs the host to have every token.
            return self._report(self._update())
        if self._utility_calls:
            return self._report([], self._run_utility_call(self._utility_calls.popleft()))

        stages = self._runner.capacity.stages
        updates = []
        with self._span("schedule"):
            batch = self._scheduler.schedule(self._speculator.propose(draft_counts) if self._speculator else {})
        if batch.tokens:
            with self._span("execute", tokens=batch.tokens, sequences=batch.sequences):
                self._runner.execute(batch)
            if self._in_flight and stages == 1 and self._structured.constrains(batch):
                # A mask depends on the token before. The model is running meanwhile, so the devices do not wait.
                updates = self._update()
            with self._span("sample"):
                self._in_flight.append((batch, self._runner.sample(batch, self._structured.masks_for(batch))))
            if self._runner.capacity.pools:
                # They need no further step, so the next one can have their slots and pages.
                for chunk in (chunk for chunk in batch.chunks if chunk.samples):
                    self._scheduler.remove(chunk.sequence.request.id)
        self._is_blocked = not (batch.tokens or self._in_flight)
        if len(self._in_flight) >= (max(stages, 2) if batch.tokens else 1):
            updates += self._update()
        return self._report(updates)._replace(admitted=tuple(chunk.sequence.request.id for chunk in batch.admitted))

    def take_commands(self, progress: Progress) -> bool:
        """Applies those that have arrived, waiting for one if there is nothing else to do. False means shut down."""
        # The end of a load comes as a command.
        awaits_pages = self._is_blocked and not self._utility_calls and self._connector and self._connector.loads
        idle = bool(awaits_pages) or not self.has_work
        while idle or not self._commands.empty():
            progress.set_scheduling(not idle)
            command = self._commands.get()
            progress.set_scheduling(True)
            if not self._apply(command):
                return False
            idle = False
        return True

    def _apply(self, command: Command | Compiled | BetweenSteps) -> bool:
        match command:
            case Submit(requests):
                self._add(self._structured.add(list(map(self._with_adapter, requests))))
            case Compiled():
                self._add(self._structured.release(command))
            case BetweenSteps(function):
                function(self._scheduler.pool)
            case Abort(request_ids):
                for request_id in request_ids:
                    self._remove(request_id)
            case Adapter(digest):
                self._adapters[digest] = command
            case ForgetAdapter(digest):
                del self._adapters[digest]
            case UtilityCall():
                self._utility_calls.append(command)
            case Vocabulary():
                self._structured.use(command)
            case _:
                return False
        return True

    def _update(self) -> list[TokenUpdate]:
        """Waits for the oldest step in flight, and records its tokens."""
        batch, future = self._in_flight.popleft()
        with self._span("wait for tokens"):
            output = future.result()
        for sequence, _, logprobs in output.prompt_tokens:
            assert logprobs is not None
            sequence.prompt_logprobs.append(logprobs)

        updates = [
            TokenUpdate(sequence.request.id, sequence.token_ids[-1], reason, None, 0, None)
            for sequence, reason in self._scheduler.record_decodes(
                batch.decodes, output.decoded_ids, self._fast_path_tokens
            )
        ]
        for sequence, vector in output.pooled:
            updates.append(TokenUpdate(sequence.request.id, 0, "stop", None, sequence.cached_tokens or 0, None, vector))
        for sequence, token_id, logprobs in output.sampled_tokens:
            if sequence.ended:
                # It was aborted, or stopped at an earlier token, after this one had been scheduled.
                continue
            request = sequence.request
            is_due = request.params.prompt_logprobs is not None and not sequence.generated
            prompt_logprobs = sequence.prompt_logprobs if is_due else None
            reason = self._record(sequence, token_id)
            updates.append(
                TokenUpdate(request.id, token_id, reason, logprobs, sequence.cached_tokens or 0, prompt_logprobs)
            )
        if self._speculator:
            self._speculator.observe(batch)
        return updates

    def _record(self, sequence: Sequence, token_id: int) -> str | None:
        """Returns the finish reason, if this token ends the request."""
        request = sequence.request
        reason = self._scheduler.record(sequence, token_id)
        if request.constraints and self._structured.advance(request.id, token_id):
            reason = "stop"
        if reason:
            self._remove(request.id)
        return reason

    def _run_utility_call(self, call: UtilityCall) -> UtilityResult:
        error = None if isinstance(call.task, ResetPrefixCache) else self._runner.run_task(call.task)
        if not (error or isinstance(call.task, Trace)):
            self._scheduler.reset_caches()
        if self._connector and isinstance(call.task, NewWeights) and not error:
            self._connector.mark_weights_updated()
        return UtilityResult(call.number, error)

    def _report(self, updates: list[TokenUpdate], *utility_results: UtilityResult) -> StepReport:
        report = StepReport(updates, self._scheduler.load, self._failures, utility_results, self._fast_path_tokens)
        self._failures = {}
        self._fast_path_tokens = {}
        return report._replace(kv_source=self._connector.source) if self._connector else report

    def _with_adapter(self, request: TokenRequest) -> TokenRequest:
        """A request only names its adapter, whose weights were sent once."""
        return replace(request, adapter=self._adapters[request.adapter.digest]) if request.adapter else request

    def _add(self, requests: list[TokenRequest]) -> None:
        for request in requests:
            self._scheduler.add(request, group=requests[0].id if request.group is None else request.group)

    def _remove(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._structured.remove(request_id)

    def _fail(self, request_id: int, reason: str) -> None:
        self._failures[request_id] = reason
        self._remove(request_id)
