"""The Python API: `LLM`, with vLLM's methods."""

import contextlib
import itertools
import logging
import os
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from meshserve.serving.api.python.beam_search import BeamSearchOutput, BeamSearchParams, beam_search
from meshserve.serving.api.python.llm_engine import LLMEngine, ReadPrompt
from meshserve.serving.api.python.overview import engine_summary
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.config.tuning import TuningSettings
from meshserve.serving.frontend.inputs.adapters import LoRARequest
from meshserve.serving.frontend.inputs.chat import ChatOptions
from meshserve.serving.frontend.inputs.requests import Prompt
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.frontend.pooling import PoolingCall, PoolingRequest
from meshserve.serving.protocol.engine_messages import NewWeights, Trace
from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.protocol.metrics import Metric
from meshserve.serving.protocol.outputs import RequestOutput
from meshserve.serving.protocol.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
)
from meshserve.serving.protocol.prompts import PromptType
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.serving.tuning.examples import Examples, read_examples
from meshserve.serving.util import checks
from meshserve.serving.util.console import progress_bar
from meshserve.serving.util.tables import ShownAsTable

logger = logging.getLogger(__name__)

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None


class LLM(ShownAsTable):
    """A model that generates or embeds in this process, as vLLM's `LLM` does. docs/python.md lists the arguments.

    The engine has a thread of its own, or processes, so an interrupt cannot leave a step half done.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_arguments: Any) -> None:
        self.llm_engine = LLMEngine(EngineConfig.from_arguments({"model": model, **engine_arguments}))
        self._client = self.llm_engine._client
        self._builder = self._client.builder
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        """Starts the model that an `EngineArgs` describes."""
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Completes the prompts as one batch, and returns their results in order."""
        read = self.llm_engine._read_prompt
        generations = self._prepare(_prompts(prompts), read, sampling_params, lora_request, priority)
        return self._run_to_end(generations, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
    ) -> list[RequestOutput]:
        """Answers one conversation, or several as one batch. The content's format always follows the template."""
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        generations = self._prepare(_conversations(messages), self._chat_reader(options), sampling_params, lora_request)
        return self._run_to_end(generations, use_tqdm)

    def stream(
        self,
        prompts: PromptType | Sequence[PromptType] | Conversation,
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yields output as it is generated, each result holding only what is new. Closing the stream aborts it.

        Takes what `generate` takes, or one conversation.
        """
        listed = _prompts(prompts)
        if listed and isinstance(listed[0], Mapping) and "role" in listed[0]:
            generations = self._prepare([listed], self._chat_reader({}), sampling_params, lora_request)
        else:
            generations = self._prepare(listed, self.llm_engine._read_prompt, sampling_params, lora_request)
        return self._client.generate(generations, streaming=True)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        """Finds each prompt's likeliest continuations. `use_tqdm` shows a bar for each token."""

        def generate(beams: list[Prompt], one_token: SamplingParams) -> list[RequestOutput]:
            generations = [self._client.prepare(next(self._request_ids), beam, one_token) for beam in beams]
            return self._run_to_end(generations, use_tqdm)

        checked = self._prepare(_prompts(prompts), self.llm_engine._read_prompt, SamplingParams(), lora_request)
        return beam_search([generation.prompt for generation in checked], params, self._builder, generate)

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Embeds the prompts as one batch. Each result has `outputs.embedding`."""
        request = self._pooling(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        return self._pool(request.embed(_prompts(prompts)), use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Classifies the prompts as one batch. Each result has `outputs.probs`."""
        request = self._pooling(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        return self._pool(request.classify(_prompts(prompts)), use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query against each document, or each against its own. Each result has `outputs.score`."""
        request = self._pooling(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        return self._pool(request.score(queries, documents, chat_template), use_tqdm)

    def tune(
        self,
        examples: Examples,
        *,
        output_dir: str | os.PathLike[str],
        optimizer: Any = None,
        use_tqdm: bool = True,
        **settings: Any,
    ) -> list[float]:
        """Trains a LoRA adapter, writes it to `output_dir` as PEFT does, and returns each step's loss.

        Examples are {"messages": [...]} or {"text": ...}, in a list or a JSON Lines file. `settings` are `steps`,
        `learning_rate`, `rank` and the others in docs/tuning.md. `optimizer` is any of optax's. Requests wait
        meanwhile. After an interrupt, the same call resumes.
        """
        from meshserve.serving.tuning.run import TuningRun

        self._builder.require_generating()
        self._builder.config.require_tunable()
        for name in settings:
            checks.one_of("a setting of tune", name, [field.name for field in fields(TuningSettings)])
        run = TuningRun(self._client, TuningSettings(**settings), optimizer)
        return run.run(read_examples(examples), Path(output_dir).expanduser().absolute(), use_tqdm=use_tqdm)

    def update_weights(self, path_or_arrays: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Replaces the model's weights with a checkpoint's, or with arrays by their names in one. Compiles nothing.

        If they do not match, it raises ValueError and the old weights go on serving.
        """
        done = self._client.call(NewWeights(source := _weights(path_or_arrays)))
        try:
            done.result()
        except KeyboardInterrupt:
            logger.warning("The update cannot be stopped. Later requests get the new weights, unless they are refused.")
            raise
        if isinstance(source, str):
            self._builder.config = replace(self._builder.config, model=source, revision=None)

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self.llm_engine.get_tokenizer()

    def get_metrics(self) -> list[Metric]:
        """The present values of the metrics that a server has."""
        return self.llm_engine.get_metrics()

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets every cached prefix."""
        return self.llm_engine.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        """Gives back all of the devices' memory, until `wake_up`. It needs `enable_sleep_mode=True`."""
        self.llm_engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Loads the model again, with the last of `update_weights`. Whatever the `tags`, all of it wakes."""
        self.llm_engine.wake_up(tags)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the defaults, changed by generation_config.json."""
        return SamplingParams(**self._builder.model_defaults)

    def profile(self, folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Records a JAX trace of all that the engine does inside the `with` block, for XProf or Perfetto."""

        @contextlib.contextmanager
        def recording() -> Iterator[None]:
            reminder.detach()
            self._client.call(Trace(str(Path(folder).expanduser().absolute()))).result()
            try:
                yield
            finally:
                self._client.call(Trace(None)).result()

        block = recording()
        reminder = weakref.finalize(block, logger.warning, "Nothing was recorded. Write `with llm.profile(folder):`.")
        return block

    def close(self) -> None:
        """Frees the devices. Calls that are still running raise EngineError."""
        self.llm_engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._builder.config.model!r})"

    def _rows(self) -> dict[str, str]:
        return engine_summary(self._builder.config, self._builder.info, self._client.load)

    def _prepare(
        self, inputs: list[Any], read: ReadPrompt, params: Params, lora_request: Adapters, priority: Priorities = None
    ) -> list[Generation]:
        each = _for_each(inputs, "sampling_params", self.get_default_sampling_params() if params is None else params)
        request_ids = list(itertools.islice(self._request_ids, len(inputs)))
        adapters = _for_each(inputs, "lora_request", lora_request)
        return self.llm_engine._prepare_all(
            request_ids, inputs, read, each, adapters, _for_each(inputs, "priority", priority)
        )

    def _chat_reader(self, template_options: Mapping[str, Any]) -> ReadPrompt:
        # As in vLLM, `text` is nothing but the structure that was asked for, unless a reasoning parser is named.
        is_named = bool(self._builder.config.reasoning_parser)
        options = ChatOptions(template_options=template_options, reasons_before_grammar=is_named)
        return lambda messages, keep_last: self._builder.chat(messages, options, keep_last)

    def _pooling(
        self, params: PoolingParams | None, truncate_prompt_tokens: int | None, tokenization: Mapping[str, Any] | None
    ) -> PoolingRequest:
        truncate_prompt_tokens = _truncation(tokenization) or truncate_prompt_tokens
        if truncate_prompt_tokens is not None and isinstance(params, PoolingParams | None):
            params = replace(params or PoolingParams(), truncate_prompt_tokens=truncate_prompt_tokens)
        return PoolingRequest(self._builder, params, self._request_ids.__next__)

    def _pool(self, call: PoolingCall[Output], use_tqdm: bool) -> list[PoolingRequestOutput[Output]]:
        with (
            progress_bar("Processing", len(call.generations), unit="input", disable=not use_tqdm) as bar,
            contextlib.closing(self._client.generate(call.generations, streaming=False)) as stream,
        ):
            for _ in stream:
                bar.update()
        return call.results()

    def _run_to_end(self, generations: list[Generation], use_tqdm: bool) -> list[RequestOutput]:
        results = {}
        with progress_bar("Generating", len(generations), unit="prompt", disable=not use_tqdm) as bar:
            tokens = 0
            stream = self._client.generate(generations, streaming=False)
            with contextlib.closing(stream):
                for result in stream:
                    results[result.request_id] = result
                    tokens += sum(len(output.token_ids) for output in result.outputs)
                    if elapsed := bar.format_dict["elapsed"]:
                        bar.set_postfix_str(f"{tokens / elapsed:.1f} output tokens/s", refresh=False)
                    bar.update()
        return [results[generation.request_id] for generation in generations]


def _for_each(inputs: list[Any], name: str, given: Any) -> Sequence[Any]:
    each = given if isinstance(given, Sequence) and not isinstance(given, str) else [given] * len(inputs)
    if len(each) != len(inputs):
        raise RequestError(f"there are {len(inputs)} prompts but {len(each)} {name}", name)
    return each


def _truncation(tokenization_kwargs: Mapping[str, Any] | None) -> int | None:
    """The `truncate_prompt_tokens` that vLLM's `tokenization_kwargs` ask for, under that name or transformers'."""
    given = tokenization_kwargs or {}
    with error_param("tokenization_kwargs", prefix=False):
        for key in given:
            checks.one_of("a key of tokenization_kwargs", key, ("truncate_prompt_tokens", "truncation", "max_length"))
    return given.get("max_length", -1) if given.get("truncation") else given.get("truncate_prompt_tokens")


def _weights(given: Any) -> str | dict[str, np.ndarray]:
    if isinstance(given, str | os.PathLike):
        # Workers keep the working directory that they started in.
        path = Path(given).expanduser()
        return str(path.absolute()) if path.exists() else os.fspath(given)
    if not isinstance(given, Mapping):
        raise ValueError(f"update_weights takes a folder, a hub name or a dict of arrays, not a {type(given).__name__}")
    for name, array in given.items():
        if not (isinstance(name, str) and hasattr(array, "__array__")):
            raise ValueError(f"{name!r} must name an array as a checkpoint does, such as model.norm.weight")
    # By way of the host, any sharding reaches any other with no program to compile.
    return {name: np.asarray(array) for name, array in given.items()}


def _prompts(prompts: Any) -> list[Any]:
    with error_param("prompts", prefix=False):
        return [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)


def _conversations(messages: Any) -> list[Any]:
    with error_param("messages", prefix=False):
        listed = checks.items("messages", messages)
    return listed if listed and isinstance(listed[0], list | tuple) else [listed]
