"""What the HTTP and gRPC servers share: admitting a request, streaming its results, and cleaning up after it."""

import asyncio
import contextlib
import logging
import operator
import os
import reprlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from meshserve.model.adapters.adapter import Adapter
from meshserve.serving.api.context import current_request
from meshserve.serving.api.keys import ApiKeys
from meshserve.serving.api.prometheus import Exporter
from meshserve.serving.api.request_log import RequestLog
from meshserve.serving.api.result_stream import ResultStream
from meshserve.serving.config.server import ServerConfig
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.conversation import ImageUrl, images_in, read_conversation
from meshserve.serving.frontend.inputs.image_urls import is_inline
from meshserve.serving.frontend.inputs.requests import RequestBuilder
from meshserve.serving.frontend.metrics import Metrics
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.frontend.pooling import PoolingCall
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.protocol.errors import NotFound, RequestError
from meshserve.serving.protocol.pooling import Output, PoolingRequestOutput

logger = logging.getLogger(__name__)

STARTING = "starting"
READY = "ready"
STOPPING = "stopping"
FAILED = "failed"
# Thread pools. Preparing a request that has one of these can be slow, so each holds up only its own kind.
SCHEMAS = "schemas"
IMAGES = "images"
URLS = "urls"
# For the same work on a long body.
_LONG = {None: "long-prompts", SCHEMAS: "long-prompts-with-schemas"}
_REPLIES = "replies"
# A long prompt takes a core and much memory. A heavy reply holds the GIL, which the event loop needs.
_LONG_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)
_THREADS = {SCHEMAS: 64, IMAGES: 32, URLS: 256, _REPLIES: 2} | dict.fromkeys(_LONG.values(), _LONG_THREADS)
_LONG_BODY_BYTES = 1 << 17


def pool_for_messages(messages: list[Any]) -> str | None:
    """The thread pool for a conversation that has images, or None. One that is malformed gets its error later."""
    with contextlib.suppress(ValueError):
        if images := images_in(read_conversation([each for each in messages if isinstance(each.get("content"), list)])):
            return URLS if any(isinstance(image, ImageUrl) and not is_inline(image.url) for image in images) else IMAGES
    return None


class QueueFull(Exception):
    """There is no room in the queue. The request is valid, and may be sent again later."""


class QueueUsage(NamedTuple):
    """How much of each of the queue's limits some requests take up."""

    samples: int
    prompt_tokens: int = 0
    image_bytes: int = 0

    @classmethod
    def of(cls, generations: list[Generation]) -> "QueueUsage":
        return cls(
            sum(len(generation.requests) for generation in generations),
            sum(len(generation.prompt.token_ids) for generation in generations),
            sum(tile.nbytes for each in generations for image in each.prompt.images for tile in image.tiles),
        )


class Service:
    """A server's state behind both protocols: its phase, models, keys, metrics and bounded queue.

    It is changed only on the event loop's thread.
    """

    def __init__(self, config: ServerConfig, model: str, adapters: dict[str, Adapter]) -> None:
        self.config = config
        self.model = model
        # Both by name.
        self.adapters = adapters
        self.adapter_paths = config.adapter_paths(model)
        self.model_names = config.served_model_name or (model,)
        self.keys = ApiKeys(config.api_key)
        self.metrics = Metrics(self.model_names[0])
        self.exporter = Exporter(self.metrics, adapters)
        self.log = RequestLog(config)
        self._tracer = None
        if config.otlp_traces_endpoint:
            from meshserve.serving.api.tracing import Tracer

            self._tracer = Tracer(config.otlp_traces_endpoint, self.model_names[0])
        self.phase = STARTING
        self.client: EngineClient | None = None
        self.streams: set[ResultStream] = set()
        self._usage = QueueUsage(0)
        self._limits = QueueUsage(
            config.max_num_queued_reqs, config.max_num_queued_tokens, config.max_num_queued_image_bytes
        )
        self._pools = {pool: ThreadPoolExecutor(count, f"meshserve-{pool}") for pool, count in _THREADS.items()}

    async def in_a_thread(self, pool: str | None, work: Callable[..., Any], *arguments: Any) -> Any:
        if current_request.get().body_bytes > _LONG_BODY_BYTES:
            pool = _LONG.get(pool, pool)
        return await asyncio.get_running_loop().run_in_executor(self._pools.get(pool or ""), work, *arguments)

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()

    def adapter_for(self, model: str | None) -> Adapter | None:
        """The adapter that a request's `model` names, or None for the base model. Raises NotFound."""
        if model and model not in (names := (*self.model_names, *self.adapters)):
            message = f"model {reprlib.repr(model)} does not exist; this server has {', '.join(names)}"
            raise NotFound(message, "model", "model_not_found")
        return self.adapters.get(model or "")

    def ready(self) -> EngineClient:
        """The engine's client. Raises EngineError while the model is loading, and once the server is stopping."""
        if self.phase in (STOPPING, FAILED):
            raise EngineError("the server is stopping")
        if self.client is None:
            raise EngineError(f"the model is still loading ({self.phase})")
        return self.client

    @contextlib.asynccontextmanager
    async def generate(
        self, prepare: Callable[[EngineClient], list[Generation]], *, streaming: bool, pool: str | None
    ) -> AsyncIterator[ResultStream]:
        """Prepares a request on a thread of `pool`, admits it to the queue and submits it.

        Raises RequestError, QueueFull or EngineError. Leaving the block, as a disconnect does, aborts what is left.
        """
        client = self.ready()
        arrived = time.monotonic()
        stream = ResultStream(self.log.output, self.streams, self._pools[_REPLIES])
        self.streams.add(stream)
        error = None
        try:
            with self._queued(QueueUsage(samples=1)):
                generations = await self.in_a_thread(pool, prepare, client)
            with self._queued(QueueUsage.of(generations)):
                stream.listen(generations, streaming=streaming)
                client.submit(generations, arrived)
                self.log.requests(generations)
                yield stream
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.streams.remove(stream)
            client.abort(stream.generations)
            if self._tracer:
                seconds = time.monotonic() - arrived
                self._tracer.record(current_request.get(), stream.generations, stream.output_tokens, seconds, error)

    async def pool(
        self, inputs: int, prepare: Callable[[RequestBuilder], PoolingCall[Output]]
    ) -> tuple[list[PoolingRequestOutput[Output]], int]:
        """Runs a request to a pooling model as `generate` does. Returns its results and its prompts' tokens."""
        self.check_size(inputs)
        calls = []

        def generations(client: EngineClient) -> list[Generation]:
            calls.append(prepare(client.builder))
            return calls[0].generations

        async with self.generate(generations, streaming=False, pool=None) as stream:
            async for _ in stream:
                pass
        return await self.in_a_thread(None, calls[0].results), calls[0].prompt_tokens

    def check_size(self, samples: int, prompt_tokens: int = 0, image_bytes: int = 0) -> None:
        """Raises RequestError for a request that even an empty queue could not take."""
        if samples > (most := self.config.max_num_queued_reqs):
            counted = "inputs" if self.ready().builder.pooling else "prompts times n"
            raise RequestError(f"the number of {counted} is {samples:,}, but the limit is {most:,}")
        if prompt_tokens > (most := self.config.max_num_queued_tokens):
            raise RequestError(f"the prompt tokens add up to {prompt_tokens:,}, but the limit is {most:,}")
        if image_bytes > (most := self.config.max_num_queued_image_bytes):
            raise RequestError(f"the images take {image_bytes:,} bytes as tiles, but the limit is {most:,}")

    def checked_token_count(self, count: int) -> int:
        """For the routes that only tokenize."""
        if count > (self.config.max_tokenize_tokens or count):
            raise RequestError(f"there are {count:,} tokens, but the limit is {self.config.max_tokenize_tokens:,}")
        return count

    def abort(self, request_id: str) -> bool:
        """Ends the requests with this id, which return what they have. Returns whether there were any."""
        named = [each for stream in self.streams for each in stream.generations if each.request_id == request_id]
        if self.client:
            self.client.abort(named)
        for generation in named:
            generation.abort()
        return bool(named)

    async def drop_stalled_readers(self) -> None:
        """Cancels the requests of clients that have stopped reading, whose output would pile up. It never returns."""
        while True:
            await asyncio.sleep(min(1, self.config.stream_timeout))
            for stream in self.streams:
                since = stream.sending_since
                if stream.task and since and time.monotonic() - since > self.config.stream_timeout:
                    logger.warning("Dropping a client that has not read for %g s.", self.config.stream_timeout)
                    stream.sending_since = None
                    stream.task.cancel()

    @contextlib.contextmanager
    def _queued(self, usage: QueueUsage) -> Iterator[None]:
        self.check_size(*usage)
        if any(map(operator.gt, map(operator.add, self._usage, usage), self._limits)):
            self.metrics.counts["admission_rejections"] += 1
            samples, prompt_tokens, image_bytes = self._usage
            images = f" ({image_bytes:,} bytes of images)" if image_bytes else ""
            raise QueueFull(
                f"the queue is full, with {samples:,} samples and {prompt_tokens:,} prompt tokens{images}; "
                "try again shortly"
            )
        self._usage = QueueUsage(*map(operator.add, self._usage, usage))
        try:
            yield
        finally:
            self._usage = QueueUsage(*map(operator.sub, self._usage, usage))
