"""One request's results as they come, for the server's event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sized
from concurrent.futures import Executor
from typing import Any, TypeVar

from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.outputs import RequestOutput

Result = TypeVar("Result")

# A chunk costs several times what a token does, so with many streams open, each waits to send a few tokens at once.
_CHUNKS_A_SECOND = 2000
_SHORTEST_PAUSE = 0.01
# Formatting this many tokens and logprobs takes some tens of milliseconds.
_HEAVY_BACKLOG = 8000


class ResultStream:
    """Iterating gives each new result, with the number of its prompt."""

    def __init__(
        self, on_result: Callable[[Generation, RequestOutput], None], open_streams: Sized, threads: Executor
    ) -> None:
        self._open_streams = open_streams
        self._threads = threads
        self.generations: list[Generation] = []
        self.output_tokens = 0
        self.task = asyncio.current_task()
        # Set while a result is with the client.
        self.sending_since: float | None = None
        self._on_result = on_result
        self._has_results = asyncio.Event()
        self._pending: dict[int, None] = {}
        self._streaming = False
        self._has_prompt_logprobs = False
        # Of the last result in a stream, and otherwise of all.
        self._backlog = 0

    def listen(self, generations: list[Generation], *, streaming: bool) -> None:
        self.generations = generations
        self._streaming = streaming
        self._has_prompt_logprobs = any(each.params.prompt_logprobs is not None for each in generations)
        numbers = {generation: number for number, generation in enumerate(generations)}

        def wake(generation: Generation) -> None:
            self._pending[numbers[generation]] = None
            self._has_results.set()

        for generation in generations:
            generation.listen(wake, streaming=streaming)

    @property
    def is_heavy(self) -> bool:
        """Whether formatting the results would hold up other requests."""
        return self._has_prompt_logprobs or self._backlog > _HEAVY_BACKLOG

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Does some work on the results: on a thread if they are heavy, and otherwise at once."""
        if not self.is_heavy:
            return work(*arguments)
        sending = self.sending_since
        self.sending_since = None
        result = await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        self.sending_since = sending and time.monotonic()
        return result

    async def __aiter__(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        unfinished = len(self.generations)
        while unfinished:
            await self._has_results.wait()
            self._has_results.clear()
            pending = self._pending
            self._pending = {}
            for number in pending:
                generation = self.generations[number]
                self._backlog = generation.backlog + (0 if self._streaming else self._backlog)
                if result := await self.run(generation.take):
                    unfinished -= result.finished
                    self.output_tokens += sum(len(output.token_ids) for output in result.outputs)
                    self._on_result(generation, result)
                    self.sending_since = time.monotonic()
                    yield number, result
                    self.sending_since = None
            if unfinished and (pause := len(self._open_streams) / _CHUNKS_A_SECOND) > _SHORTEST_PAUSE:
                await asyncio.sleep(pause)
