"""`LLMEngine`: a model that is given requests one by one, and is asked for their results."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self

from meshserve.serving.api.python.output_kinds import OutputCollector
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.adapters import AdapterCache, LoRARequest
from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.engine_messages import EngineError
from meshserve.serving.protocol.errors import RequestError
from meshserve.serving.protocol.metrics import Metric
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.prompts import PromptType
from meshserve.serving.protocol.sampling_params import SamplingParams, checked_copy
from meshserve.serving.util.console import show_logs

# From an input, and how many of its last tokens to keep, to its prompt.
ReadPrompt = Callable[[Any, int | None], Prompt]


@dataclass(frozen=True)
class ModelConfig:
    """What scripts read of vLLM's class of this name."""

    model: str
    tokenizer: str
    dtype: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


class LLMEngine:
    """vLLM's `LLMEngine`. The model runs on by itself, so `step` only collects, and may return several tokens."""

    def __init__(self, config: EngineConfig) -> None:
        show_logs()
        if config.node_rank:
            raise ValueError("an LLM is always rank 0; on the other hosts, run `meshserve serve` with --node-rank")
        self._client = EngineClient(config, config.open_folder())
        self._client.wait_until_ready()
        self._builder = self._client.builder
        self._adapters = AdapterCache(config, self._builder.info)
        # By request id.
        self._unfinished: dict[str, OutputCollector] = {}
        self._ready: SimpleQueue[Generation] = SimpleQueue()
        # Also runs when the engine is collected or the interpreter exits.
        self._close = weakref.finalize(self, self._client.close, "this LLM has been closed")

    @classmethod
    def from_engine_args(cls, engine_args: Any, usage_context: Any = None) -> Self:
        """Starts the engine that an `EngineArgs` describes."""
        return cls(EngineConfig.from_arguments(vars(engine_args)))

    @property
    def model_config(self) -> ModelConfig:
        config = self._builder.config
        info = self._builder.info
        return ModelConfig(
            config.model, config.tokenizer or config.model, info.dtype, info.max_model_len, info.vocab_size
        )

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        """Checks a request, and starts it. Its id must differ from those of the unfinished ones."""
        self._start(self._prepare(request_id, prompt, params, lora_request, priority), self._ready.put)

    def step(self) -> list[RequestOutput]:
        """Waits for new tokens, and returns a result for each request that has some, as its `output_kind` asks.

        If a request has failed, it raises that error, and the next call goes on with the others.
        """
        ready = [self._ready.get()] if self._unfinished else []
        with contextlib.suppress(Empty):
            while True:
                ready.append(self._ready.get_nowait())
        ready = list(dict.fromkeys(ready))
        if failed := next((generation for generation in ready if generation.has_failed), None):
            for generation in (generation for generation in ready if generation is not failed):
                self._ready.put(generation)
            ready = [failed]
        return [result for generation in ready if (result := self._collect(generation))]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Ends requests, which give no further result. An unknown id is ignored."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if collector := self._unfinished.pop(request_id, None):
                self._client.abort([collector.generation])

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._builder.require_tokenizer().pretrained

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets every cached prefix. Requests that are running are computed again, so it always returns True."""
        self._client.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1) -> None:
        """Aborts the open requests, and gives back all of the devices' memory. It needs `enable_sleep_mode`."""
        self._client.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Loads the model again, with the last of `update_weights`. Whatever the `tags`, all of it wakes."""
        self._client.wake_up()

    def is_sleeping(self) -> bool:
        return self._client.is_asleep

    def get_metrics(self) -> list[Metric]:
        """The present values of the metrics that a server has."""
        return self._client.metrics.read()

    def shutdown(self) -> None:
        """Frees the devices. Requests that are still running raise EngineError."""
        self._close()

    def _prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> Generation:
        return self._prepare_all([request_id], [prompt], self._read_prompt, [params], [lora_request], [priority])[0]

    def _read_prompt(self, prompt: Any, keep_last: int | None) -> Prompt:
        return self._builder.prompt(prompt, keep_last=keep_last)

    def _prepare_all(
        self,
        request_ids: Sequence[str],
        inputs: Sequence[Any],
        read: ReadPrompt,
        params: Sequence[SamplingParams],
        lora_requests: Sequence[LoRARequest | None],
        priorities: Sequence[int | None],
    ) -> list[Generation]:
        """Makes a generation for each input, so that all are checked before any runs."""
        generations = []
        for number, adapter in enumerate(self._adapters.get_all(lora_requests)):
            try:
                own = params[number] if isinstance(params[number], SamplingParams) else checked_copy(params[number])
                keep_last = own.truncate_prompt_tokens and checked_copy(own).truncate_prompt_tokens
                prompt = read(inputs[number], self._builder.keep_last(keep_last, own.max_tokens))
                prompt = prompt._replace(adapter=adapter, priority=priorities[number] or 0)
                generations.append(self._client.prepare(request_ids[number], prompt, own))
            except ValueError as error:
                cause = RequestError.of(error)
                message = f"prompt {number}: {cause}" if len(inputs) > 1 else str(cause)
                raise RequestError(message, cause.param, cause.code) from None
            generations[-1].lora_request = lora_requests[number]
        return generations

    def _start(self, generation: Generation, wake: Callable[[Generation], object]) -> None:
        collector = OutputCollector(generation, wake)
        if self._unfinished.setdefault(generation.request_id, collector) is not collector:
            raise RequestError(f"request {generation.request_id!r} is still running", "request_id")
        try:
            self._client.submit([generation])
        except EngineError:
            self.abort_request([generation.request_id])
            raise

    def _collect(self, generation: Generation) -> RequestOutput | None:
        collector = self._unfinished.get(generation.request_id)
        if not collector or collector.generation is not generation:
            return None
        try:
            return collector.take()
        finally:
            if collector.is_done:
                del self._unfinished[generation.request_id]
