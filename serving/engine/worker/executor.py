"""Runs each step on every rank and pipeline stage of a replica."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from meshserve.serving.engine.worker.buckets import Buckets
from meshserve.serving.engine.worker.pipeline_transfer import PipelineTransfer
from meshserve.serving.engine.worker.runtime import trace
from meshserve.serving.engine.worker.updates import WeightUpdates
from meshserve.serving.engine.worker.worker import Worker
from meshserve.serving.protocol.engine_messages import NewWeights, PauseAndRun, Task, Trace
from meshserve.serving.protocol.step_inputs import DraftInput, ForwardInput, PageCopy, SampleInput, SamplerOutput
from meshserve.serving.transport.process_group import ProcessGroup
from meshserve.serving.util.progress import COMPILING, TUNING

# Waits for a step. Steps must be waited for in order.
Pending = Callable[[], list[SamplerOutput]]


class Executor:
    """Broadcasts the first rank's inputs, and passes them through this process's workers, one for each stage."""

    def __init__(
        self,
        workers: list[Worker | None],
        transfers: list[PipelineTransfer],
        buckets: Buckets,
        process_group: ProcessGroup,
        reporter: int,
        updates: WeightUpdates,
    ) -> None:
        """A stage that is on other hosts has None for a worker. `reporter` is the first rank that has the last one."""
        self.workers = [worker for worker in workers if worker]
        self._by_stage = workers
        self._transfers = transfers
        self._buckets = buckets
        self._updates = updates
        self._process_group = process_group
        self._reporter = reporter
        self._progress = process_group.progress
        # The draft model's executor, and whether this is one.
        self.draft: Executor | None = None
        self.is_draft = False
        self._last_forward: ForwardInput | None = None
        self._finished: Array | None = None

    def forward(self, inputs: ForwardInput) -> None:
        with self._progress.dispatch(f"{'draft ' * self.is_draft}{inputs.step} step {inputs.number}"):
            self._process_group.broadcast(inputs)
            expected = self._last_forward.number + 1 if self._last_forward else 1
            if inputs.number != expected:
                raise RuntimeError(f"step {expected} was skipped")
            self._last_forward = inputs
            x = None
            for worker, transfer in zip(self._by_stage, [*self._transfers, None], strict=True):
                x = worker.forward(inputs, x) if worker else x
                x = transfer(x, inputs.size) if transfer else x
            self._finished = x

    def sample(self, inputs: SampleInput) -> Pending:
        last = self._by_stage[-1]
        with self._progress.dispatch():
            self._process_group.broadcast(inputs)
            outputs = [last.sample(rows) for rows in inputs.batches] if last else []
            if last and inputs.pooled_rows is not None:
                outputs = [last.pool(inputs.size, inputs.pooled_rows)]
            if last and self._last_forward and inputs.next_token_ids is not None:
                has_sampled = inputs.batches and inputs.batches[-1].token_ids is None
                sampled = (inputs.batches[-1], outputs[-1]) if has_sampled else None
                last.run_draft_head(self._last_forward, inputs.next_token_ids, sampled)
        return self._pending(outputs)

    def draft_with_head(self, inputs: DraftInput) -> Pending:
        with self._progress.dispatch("drafting"):
            self._process_group.broadcast(inputs)
            return self._pending([self.workers[0].draft(inputs)])

    def read_pages(self, pages: np.ndarray) -> Callable[[], list[np.ndarray]]:
        self._process_group.broadcast(PageCopy(pages))
        contents = self.workers[0].read_pages(pages)
        for array in () if self._process_group.index else contents:
            array.copy_to_host_async()
        return lambda: list(map(np.asarray, contents))

    def stage_pages(self, contents: list[np.ndarray]) -> Any:
        # With other processes, the contents reach each one's devices only with the order to write them.
        return (
            contents if self._process_group.size > 1 else jax.block_until_ready(self.workers[0].stage_pages(contents))
        )

    def write_pages(self, pages: np.ndarray, staged: Any) -> None:
        if self._process_group.size > 1:
            self._process_group.broadcast(PageCopy(pages, staged))
            staged = self.workers[0].stage_pages(staged)
        self.workers[0].write_pages(pages, staged)

    def _pending(self, outputs: list[SamplerOutput]) -> Pending:
        finished = self._finished
        # Started now, the copies do not queue behind the next step.
        for output in outputs:
            for array in (output.token_ids, *output.logprobs, output.pooled):
                if isinstance(array, jax.Array):
                    array.copy_to_host_async()

        def wait() -> list[SamplerOutput]:
            if not outputs:
                # Or a long prompt would be queued whole.
                jax.block_until_ready(finished)
            read = jax.tree.map(np.asarray, outputs)
            if self._reporter:
                read = self._process_group.send_to_leader(read, self._reporter)
            self._progress.finish_step()
            return read

        return wait

    def follow(self) -> None:
        """Runs whatever the first rank broadcasts, for good. Every other rank calls it."""
        pending: SimpleQueue[Pending] = SimpleQueue()

        def wait_for_steps() -> None:
            while True:
                pending.get()()

        threading.Thread(target=wait_for_steps, name="meshserve-results", daemon=True).start()
        while True:
            if isinstance(inputs := self._process_group.receive_broadcast(), ForwardInput):
                executor = self.draft if self.draft and inputs.drafts else self
                executor.forward(inputs)
            elif isinstance(inputs, SampleInput):
                pending.put(executor.sample(inputs))
            elif isinstance(inputs, DraftInput):
                pending.put(self.draft_with_head(inputs))
            elif isinstance(inputs, PageCopy) and inputs.contents is None:
                self.read_pages(inputs.pages)
            elif isinstance(inputs, PageCopy):
                self.write_pages(*inputs)
            else:
                self.run_task(inputs)

    def run_task(self, task: Task) -> str | None:
        """Runs a utility call's task, and returns the first error on any rank. No step may be in flight."""
        self._process_group.broadcast(task)
        match task:
            case Trace(folder):
                with self._progress.during("recording a profile"):
                    return self._attempt(lambda: trace(folder), "the profile cannot be recorded")[1]
            case NewWeights():
                with self._progress.during("updating the weights"):
                    return self._update_weights(task)
            case PauseAndRun(function):
                with self._progress.during(TUNING):
                    self.workers[0].run_with_model(function)
        return None

    def prepare(self, *, warm: bool) -> None:
        """Allocates the KV caches, before the first step. After a warm start, no request causes a compile."""
        executors = [self, self.draft] if self.draft else [self]
        # XLA autotunes on copies of the weights, several at once, in the memory that the KV caches will take.
        for executor in executors if warm else ():
            executor._warm_up()
        for executor in executors:
            for worker in executor.workers:
                worker.allocate_cache()

    def _warm_up(self) -> None:
        with self._progress.during(COMPILING):
            for worker in self.workers:
                worker.warm_up(self._buckets)
            for transfer in self._transfers:
                transfer.compile({*self._buckets.decode_rows, *self._buckets.tokens})
        # A collective gives up on a peer that comes to its first use late.
        self._process_group.all_gather(None)
        with self._progress.during("connecting the pipeline's stages"):
            for transfer in self._transfers:
                transfer.open()
        self._process_group.all_gather(None)

    def _update_weights(self, task: NewWeights) -> str | None:
        read, error = self._attempt(lambda: self._updates.read(task, self._progress), "the old weights stay")
        for worker, weights in () if error else zip(self.workers, read, strict=True):
            worker.replace_weights(weights)
        return error

    def _attempt(self, work: Callable[[], Any], consequence: str) -> tuple[Any, str | None]:
        """Runs `work`, and returns its result and the first error on any rank."""
        result = None
        error = None
        try:
            result = work()
        except (ValueError, OSError, RuntimeError, MemoryError) as cause:
            error = f"{consequence}: {cause}"
        return result, next(filter(None, self._process_group.all_gather(error)), None)

    def close(self) -> None:
        self._finished = None
        for worker in self.workers:
            worker.close()
        if self.draft:
            self.draft.close()
