"""The engine: token ids in, token ids out, with the next step always planned while this one runs."""

import logging
from collections.abc import Callable
from queue import SimpleQueue

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.config import EngineConfig
from meshserve.serving.execution.results import PendingStep
from meshserve.serving.execution.startup import start_runner
from meshserve.serving.messages import Abort, Command, EngineError, StepReport, Submit, TokenUpdate
from meshserve.serving.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, config: EngineConfig, folder: ModelFolder) -> None:
        self.runner, self.info = start_runner(config, folder)
        self._scheduler = Scheduler(self.runner.capacity, prefix_caching=config.enable_prefix_caching)
        self._in_flight: PendingStep | None = None

    def run(self, commands: SimpleQueue[Command], report: Callable[[StepReport | EngineError], None]) -> None:
        """Serves until it is shut down or fails, and then frees the devices."""
        try:
            while self._take_commands(commands):
                report(self._step())
        except Exception as error:
            logger.exception("The engine failed.")
            report(EngineError(f"the engine failed: {type(error).__name__}: {error}"))
        finally:
            self._in_flight = None
            self.runner.close()

    def _take_commands(self, commands: SimpleQueue[Command]) -> bool:
        """Applies those that have arrived, waiting for one if there is nothing else to do. False means shut down."""
        idle = not self._scheduler and self._in_flight is None
        while idle or not commands.empty():
            match commands.get():
                case Submit(requests):
                    for request in requests:
                        self._scheduler.add(request)
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._scheduler.remove(request_id)
                case _:
                    return False
            idle = False
        return True

    def _step(self) -> StepReport:
        plan, previous = self._scheduler.plan(), self._in_flight
        self._in_flight = self.runner.dispatch(plan) if plan.chunks else None
        updates = self._collect(previous) if previous else []
        return StepReport(updates, self._scheduler.load)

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
            cached_tokens = sequence.cached_tokens or 0
            updates.append(TokenUpdate(request.id, token_id, finish_reason, scores, cached_tokens, prompt_scores))
        return updates
