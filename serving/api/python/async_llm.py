"""`AsyncLLM`: a model whose requests are asynchronous generators."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from meshserve.serving.api.python.llm_engine import LLMEngine, ModelConfig
from meshserve.serving.frontend.inputs.adapters import LoRARequest
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.prompts import PromptType
from meshserve.serving.protocol.sampling_params import SamplingParams


class AsyncLLM:
    """vLLM's `AsyncLLM`. Its requests share batches, and none blocks the event loop."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    @classmethod
    def from_engine_args(cls, engine_args: Any, start_engine_loop: bool = True, usage_context: Any = None) -> Self:
        """Starts the engine that an `AsyncEngineArgs` describes, and blocks until the model has loaded."""
        return cls(LLMEngine.from_engine_args(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields results as `sampling_params.output_kind` asks. Cancelling or closing it aborts the request."""
        engine = self._engine
        loop = asyncio.get_running_loop()
        has_output = asyncio.Event()

        def wake(_: Generation) -> None:
            # The loop may have closed, with this request left open.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(has_output.set)

        generation = await asyncio.to_thread(
            engine._prepare, request_id, prompt, sampling_params, lora_request, priority
        )
        engine._start(generation, wake)
        is_finished = False
        try:
            while not is_finished:
                await has_output.wait()
                has_output.clear()
                if result := engine._collect(generation):
                    is_finished = result.finished
                    yield result
        finally:
            if not (is_finished or generation.has_failed):
                engine.abort_request([request_id])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends requests. Their last results have the finish reason "abort"."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if collector := self._engine._unfinished.get(each):
                self._engine._client.abort([collector.generation])
                collector.generation.abort()

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    @property
    def tokenizer(self) -> Any:
        return self._engine.get_tokenizer()

    def get_tokenizer(self) -> Any:
        return self._engine.get_tokenizer()

    def get_num_unfinished_requests(self) -> int:
        return self._engine.get_num_unfinished_requests()

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return await asyncio.to_thread(self._engine.reset_prefix_cache)

    async def sleep(self, level: int = 1) -> None:
        await asyncio.to_thread(self._engine.sleep, level)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await asyncio.to_thread(self._engine.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    async def check_health(self) -> None:
        """Raises EngineError if the engine has failed or been shut down."""
        self._engine._client.require_running()

    def shutdown(self) -> None:
        self._engine.shutdown()


# vLLM's older name.
AsyncLLMEngine = AsyncLLM
