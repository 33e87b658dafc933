"""The route /v1/completions."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response

from meshserve.serving.api.openai.bodies import CompletionBody
from meshserve.serving.api.openai.choices import ChoicesHandler
from meshserve.serving.api.openai.handler import Json
from meshserve.serving.api.openai.logprobs import LogprobWriter, as_prompt_logprobs
from meshserve.serving.api.service import Service
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.protocol.outputs import CompletionOutput, RequestOutput


async def completions(body: CompletionBody, request: Request) -> Response:
    return Completions(body, request.app.state.service)


class Completions(ChoicesHandler):
    """The handler of a text completion, which may have several prompts and may echo them."""

    id_prefix = "cmpl-"
    objects = ("text_completion", "text_completion")
    _request: CompletionBody

    def __init__(self, body: CompletionBody, service: Service) -> None:
        super().__init__(body, service)
        # By choice, once it has started, and by prompt.
        self._writers: dict[int, LogprobWriter] = {}
        self._prompt_fields: dict[int, Json] = {}

    def prepare(self, client: EngineClient) -> list[Generation]:
        body = self._request
        self._tokenizer = client.builder.tokenizer
        echoed = {"prompt_logprobs": body.logprobs} if body.echo and body.logprobs is not None else {}
        # Left out, it is 16. Null lifts the limit.
        defaults = {"max_tokens": None if "max_tokens" in body.model_fields_set else 16}
        params = self._params(client, {}, defaults, None, logprobs=body.logprobs, **echoed)
        self._sampling = params
        inputs = listed_prompts("prompt", body.prompt)
        with error_param("prompt", prefix=False):
            self.service.check_size(len(inputs) * params.n)
        with error_param("prompt"):
            special = body.add_special_tokens is not False
            keep_last = client.builder.keep_last(body.truncate_prompt_tokens, params.max_tokens)
            prompts = [client.builder.prompt(each, add_special_tokens=special, keep_last=keep_last) for each in inputs]
        return [self._generation(client, prompt, body.max_tokens) for prompt in prompts]

    def choices(self, number: int, result: RequestOutput, output: CompletionOutput) -> Iterator[Json]:
        body = self._request
        index = number * self._sampling.n + output.index
        choice: Json = {"index": index, "text": output.text, "logprobs": None}
        choice |= {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        if index not in self._writers:
            self._writers[index] = LogprobWriter(self._tokenizer, body.logprobs or 0, tokens_as_ids=self.tokens_as_ids)
            if number not in self._prompt_fields:
                self._prompt_fields[number] = self._fields_of_prompt(result)
            choice |= self._prompt_fields[number]
            if body.echo:
                self._writers[index].offset = len(choice["text"]) if choice["logprobs"] else 0
                choice["text"] += output.text
        if output.logprobs is not None:
            shown = not self._sampling.skip_special_tokens
            new = self._writers[index].for_completion(output.token_ids, output.logprobs, specials_shown=shown)
            choice["logprobs"] = {key: (choice["logprobs"] or {}).get(key, []) + new[key] for key in new}
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if (
            choice["text"]
            or output.finish_reason
            or choice["logprobs"]
            or body.return_token_ids
            or "prompt_logprobs" in choice
        ):
            yield choice

    def _fields_of_prompt(self, result: RequestOutput) -> Json:
        """What each of a prompt's choices begins with."""
        body = self._request
        token_ids = result.prompt_token_ids
        entries = result.prompt_logprobs
        fields: Json = {"prompt_token_ids": token_ids} if body.return_token_ids else {}
        if body.prompt_logprobs is not None and entries:
            fields["prompt_logprobs"] = as_prompt_logprobs(entries)
        if body.echo:
            fields["text"] = text = result.prompt or (self._tokenizer.decode(token_ids) if self._tokenizer else "")
            if body.logprobs is not None and entries:
                writer = LogprobWriter(self._tokenizer, body.logprobs, tokens_as_ids=self.tokens_as_ids)
                fields["logprobs"] = writer.for_completion(token_ids, entries, specials_shown=result.prompt is None)
                # A tokenizer may add to a text or change it, so that its tokens do not add up to it.
                fields["logprobs"]["text_offset"] = [min(at, len(text)) for at in fields["logprobs"]["text_offset"]]
        return fields


def listed_prompts(name: str, given: Any) -> list[Any]:
    """OpenAI's `prompt` or `input`, as a list of the prompts that `LLM` takes."""
    listed = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if not all(isinstance(each, str | list) for each in listed):
        raise RequestError(f"{name} must be a string, a list of token ids, or a list of either", name)
    return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in listed]
