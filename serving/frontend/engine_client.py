"""The client through which every API starts an engine, sends it requests and closes it. It imports no JAX."""

import asyncio
import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from queue import SimpleQueue

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.cluster.coordinator import Coordinator, Message
from meshserve.serving.cluster.engine_thread import EngineThread
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.requests import Prompt, RequestBuilder, Settings
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.kv_transfer_params import kv_transfer_params_for
from meshserve.serving.frontend.metrics import Metrics
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.cluster_messages import SERVE, SERVE_WARM
from meshserve.serving.protocol.engine_messages import (
    Abort,
    EngineError,
    EngineInfo,
    EngineLoad,
    ForgetAdapter,
    RequestsLost,
    ResetPrefixCache,
    Sleep,
    StepReport,
    Submit,
    Task,
    TokenRequest,
    TokenUpdate,
    UtilityCall,
)
from meshserve.serving.protocol.errors import RequestError
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.util import checks

logger = logging.getLogger(__name__)

_ASLEEP = "the model is asleep; call wake_up first"


class EngineClient:
    """Starts an engine, on a thread or in processes, submits requests to it and routes its tokens to their outputs.

    Making one starts the engine, and `wait_until_ready` must return before the first request. Any thread may call
    the other methods: the state that they share changes only by single dict operations.
    """

    # Set by `wait_until_ready`.
    builder: RequestBuilder

    def __init__(
        self,
        config: EngineConfig,
        folder: ModelFolder,
        *,
        warm: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
        on_message: Callable[[Message | Exception], object] = lambda _: None,
        metrics: Metrics | None = None,
    ) -> None:
        """A `warm` engine compiles every program before it is ready, and never runs in this process.

        The engine's messages are handled on `loop`, or else on the thread that brings them. `on_message` sees each
        one first.
        """
        self._config = config
        self._folder = folder
        self._on_message = on_message
        self.metrics = metrics or Metrics(config.model)
        self._startup: SimpleQueue[EngineInfo | Exception] = SimpleQueue()
        self._error: EngineError | None = None
        # By the ids of their unfinished samples.
        self._generations: dict[int, Generation] = {}
        self._utility_calls: dict[int, Future[None]] = {}
        self._call_numbers = itertools.count()
        self._vocabulary_sent = False
        self.is_asleep = False
        self._sleep_lock = threading.Lock()
        # The digests of those that the engine has, least recently used first.
        self._adapters: OrderedDict[bytes, None] = OrderedDict()
        self._adapters_lock = threading.Lock()

        self._loop = loop
        receive = partial(self._on_loop, self._receive)
        self.engine: EngineThread | Coordinator
        # JAX aborts a process whose peer fails, so a rank that has peers never runs in the caller's.
        if warm or len(config.layout.ranks) > 1 or config.uses_ray or config.enable_sleep_mode:
            self.engine = Coordinator(config, folder, receive, SERVE_WARM if warm else SERVE)
        else:
            # Read first, so that a bad tokenizer fails before JAX has taken this process's devices.
            _ = self._tokenizer
            self.engine = EngineThread(config, folder, receive)

    @property
    def load(self) -> EngineLoad:
        return self.metrics.load

    def wait_until_ready(self) -> None:
        """Reads the tokenizer and waits for the model to load. If either fails, it stops the engine and raises."""
        try:
            tokenizer = self._tokenizer
            if isinstance(info := self._startup.get(), Exception):
                raise info
            self.builder = RequestBuilder(self._config, self._folder, tokenizer, info)
            self.metrics.num_pages = info.num_pages
        except BaseException:
            self.engine.abandon()
            raise

    def prepare(self, request_id: str, prompt: Prompt, params: SamplingParams | Settings) -> Generation:
        """Checks a request, and makes the generation that `submit` or `generate` runs."""
        settings = params if isinstance(params, Settings) else self.builder.settings(params, prompt.reply)
        requests = self.builder.requests(prompt, settings)
        generation = Generation(request_id, prompt, requests, self.builder.tokenizer, settings.params)
        generation.returns_kv_source = settings.returns_kv_source
        return generation

    def generate(self, generations: list[Generation], *, streaming: bool) -> Generator[RequestOutput, None, None]:
        """Submits the generations, and blocks for each result in turn. Closing the stream aborts what is left."""
        ready: SimpleQueue[Generation] = SimpleQueue()
        for generation in generations:
            generation.listen(ready.put, streaming=streaming)
        try:
            self.submit(generations)
            unfinished = len(generations)
            while unfinished:
                if result := ready.get().take():
                    unfinished -= result.finished
                    yield result
        finally:
            self.abort(generations)

    def submit(self, generations: Iterable[Generation], arrived: float | None = None) -> None:
        """Sends the generations to the engine, without waiting. Their listeners are told of their results."""
        requests = []
        for generation in generations:
            self.metrics.start(generation, arrived)
            self._generations.update({request.id: generation for request in generation.requests})
            requests += generation.requests
        # Checked after they are registered, so that a failure at any moment reaches every generation.
        self.require_running()
        if self.is_asleep:
            raise EngineError(_ASLEEP)
        if any(request.params.structured_outputs for request in requests):
            self.send_vocabulary()
        if any(request.adapter for request in requests):
            self._submit_with_adapters(requests)
        else:
            self.engine.send(Submit(requests))

    def abort(self, generations: Iterable[Generation]) -> None:
        """Frees whatever the generations still hold in the engine."""
        ids = (request.id for generation in generations for request in generation.requests)
        if unfinished := [request_id for request_id in ids if self._generations.pop(request_id, None)]:
            self.engine.send(Abort(unfinished))
        for request_id in unfinished:
            self.metrics.finish(request_id, "abort")

    def call(self, task: Task) -> Future[None]:
        """Has every rank run a task between two steps. The future raises ValueError if the task fails."""
        if self.is_asleep and not isinstance(task, Sleep):
            raise EngineError(_ASLEEP)
        number = next(self._call_numbers)
        done = Future[None]()
        self._utility_calls[number] = done
        self.require_running()
        self.engine.send(UtilityCall(number, task))
        return done

    def reset_prefix_cache(self) -> None:
        if not self.is_asleep:
            self.call(ResetPrefixCache()).result()

    def sleep(self, level: int) -> None:
        """Aborts the open requests, and returns when the engine's processes have ended. Every level does that."""
        if not self._config.enable_sleep_mode:
            raise ValueError("sleep needs an engine that was started with enable_sleep_mode")
        checks.integer("level", level, 0, 2)
        with self._sleep_lock:
            self.is_asleep = True
            self._on_loop(self._abort_all)
            self.call(Sleep(is_asleep=True)).result()

    def wake_up(self) -> None:
        """Returns when the model serves again. If it cannot start, this raises ValueError, and it stays asleep."""
        with self._sleep_lock:
            if self.is_asleep:
                self.call(Sleep(is_asleep=False)).result()
                self.is_asleep = False

    def refuse_start(self, error: Exception) -> None:
        """Has `wait_until_ready` stop the engine, and raise this."""
        self._startup.put(error)

    def send_vocabulary(self) -> None:
        """Gives the engine what it needs to compile grammars, unless it has it already."""
        if not self._vocabulary_sent:
            self.engine.send(self.builder.grammars.vocabulary)
            self._vocabulary_sent = True

    def start_draining(self) -> None:
        """Tells the other hosts that a signal is expected, so that they stay until open requests have finished."""
        if isinstance(self.engine, Coordinator):
            self.engine.draining = True

    def dump_stacks(self) -> None:
        """Logs the stacks of the engine's processes."""
        if isinstance(self.engine, Coordinator):
            self.engine.dump_stacks()

    def fail_all(self, error: EngineError) -> None:
        """Ends every open request and call with an error, which later ones get too. The first error is kept."""
        self._error = self._error or error
        self._startup.put(error)
        for generation in set(self._generations.copy().values()):
            generation.fail(self._error)
        for number in self._utility_calls.copy():
            self._finish_call(number, EngineError(str(self._error)))

    def close(self, reason: str = "the engine has been closed") -> None:
        """Fails whatever is still open with `reason`, and frees the devices."""
        self.fail_all(EngineError(reason))
        self.engine.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.open(self._config, self._folder)

    def require_running(self) -> None:
        if self._error:
            raise EngineError(str(self._error))

    def _on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(function, *arguments)
        else:
            function(*arguments)

    def _abort_all(self) -> None:
        generations = set(self._generations.copy().values())
        self.abort(generations)
        for generation in generations:
            generation.abort()

    def _submit_with_adapters(self, requests: list[TokenRequest]) -> None:
        """Sends an adapter's weights once, and after that only its digest."""
        send = self.engine.send
        with self._adapters_lock:
            for adapter in filter(None, (request.adapter for request in requests)):
                if adapter.digest not in self._adapters:
                    send(adapter)
                self._adapters[adapter.digest] = self._adapters.pop(adapter.digest, None)
            send(Submit([replace(r, adapter=r.adapter and r.adapter._replace(layers={})) for r in requests]))
            while len(self._adapters) > self._config.host_adapters:
                send(ForgetAdapter(self._adapters.popitem(last=False)[0]))

    def _receive(self, message: Message | Exception) -> None:
        self._on_message(message)
        match message:
            case StepReport():
                self._update(message)
            case RequestsLost(request_ids, reason):
                for request_id in request_ids:
                    self._fail(request_id, EngineError(reason))
            case EngineError():
                self.fail_all(message)
            case EngineInfo() | Exception():
                self._startup.put(message)

    def _update(self, report: StepReport) -> None:
        updates = report.all_updates()
        self.metrics.step(report, updates)
        stopped_by_text = []
        for update in updates:
            generation = self._generations.get(update.request_id)
            if generation and generation.returns_kv_source and report.kv_source:
                generation.kv_transfer_params = kv_transfer_params_for(report.kv_source)
            if generation and self._deliver(generation, update) and update.finish_reason is None:
                stopped_by_text.append(update.request_id)
        if stopped_by_text:
            self.engine.send(Abort(stopped_by_text))
        for request_id, reason in report.failures.items():
            self._fail(request_id, RequestError(reason))
        for number, error in report.utility_results:
            self._finish_call(number, ValueError(error) if error else None)

    def _deliver(self, generation: Generation, update: TokenUpdate) -> bool:
        """Returns whether the sample has finished. A fault in making one request's output ends only that request."""
        try:
            return generation.add(update, self._finish_sample)
        except Exception as error:
            logger.exception("Making a request's output failed.")
            self.abort([generation])
            generation.fail(EngineError(f"making this request's output failed: {type(error).__name__}: {error}"))
            return False

    def _finish_sample(self, request_id: int, reason: str) -> None:
        self._generations.pop(request_id, None)
        self.metrics.finish(request_id, reason)

    def _fail(self, request_id: int, error: Exception) -> None:
        if generation := self._generations.get(request_id):
            self.abort([generation])
            generation.fail(error)

    def _finish_call(self, number: int, error: Exception | None) -> None:
        if done := self._utility_calls.pop(number, None):
            done.set_exception(error) if error else done.set_result(None)
