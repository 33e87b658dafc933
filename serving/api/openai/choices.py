"""What completions and chat completions have in common: a response of `choices`, and its usage."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from meshserve.serving.api.openai.bodies import GenerationBody, StreamOptions
from meshserve.serving.api.openai.errors import ErrorResponse
from meshserve.serving.api.openai.handler import Json, RequestHandler
from meshserve.serving.api.service import Service
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput


class ChoicesHandler(RequestHandler):
    """A handler whose response has an entry of `choices` for each sample."""

    # The `object` of a full response, and of a chunk.
    objects: ClassVar[tuple[str, str]]
    takes_request_id = True

    def __init__(self, body: GenerationBody, service: Service) -> None:
        super().__init__(body, service)
        config = service.config
        self.tokens_as_ids = bool(body.return_tokens_as_token_ids or config.return_tokens_as_token_ids)
        forced = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._stream_options = forced if config.enable_force_include_usage else body.stream_options or StreamOptions()
        kind = self.objects[self.streaming]
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time()), "model": self.model}

    @abstractmethod
    def choices(self, number: int, result: RequestOutput, output: CompletionOutput) -> Iterator[Json]:
        """The entries of `choices` for new output of one sample of the prompt with this number."""

    def chunks(self, number: int, result: RequestOutput) -> Iterator[Json]:
        options = self._stream_options
        for choice in self._counted_choices(number, result):
            chunk = {**self._envelope, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = self._usage if options.continuous_usage_stats else None
            yield chunk

    def full_response(self, results: dict[int, RequestOutput]) -> Json:
        choices = [choice for number in sorted(results) for choice in self._counted_choices(number, results[number])]
        transfer = {"kv_transfer_params": given} if (given := results[0].kv_transfer_params) else {}
        return {**self._envelope, "choices": choices, "usage": self._usage, **transfer}

    def end_of_stream(self, error: ErrorResponse | None) -> bytes:
        usage = [{**self._envelope, "choices": [], "usage": self._usage}] if self._stream_options.include_usage else []
        return self.events([error.body] if error else usage) + b"data: [DONE]\n\n"

    def _counted_choices(self, number: int, result: RequestOutput) -> Iterator[Json]:
        self._count_cached(number, result)
        for output in result.outputs:
            self._completion_tokens += len(output.token_ids)
            yield from self.choices(number, result, output)

    @property
    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }
