"""From a conversation to a generation, for Chat Completions and for the APIs that are translated into it."""

from typing import Any, ClassVar

from meshserve.serving.api.openai.bodies import ChatBody, ConversationFields
from meshserve.serving.api.openai.handler import RequestHandler
from meshserve.serving.api.service import SCHEMAS, Service, pool_for_messages
from meshserve.serving.config.server import ServerConfig
from meshserve.serving.frontend.engine_client import EngineClient
from meshserve.serving.frontend.inputs.chat import ChatOptions, template_variables
from meshserve.serving.frontend.inputs.requests import Prompt, RawPrompt, RequestBuilder
from meshserve.serving.frontend.outputs.generation import Generation
from meshserve.serving.protocol.errors import RequestError, error_param


class ConversationHandler(RequestHandler):
    """A handler that answers a conversation."""

    # This API's name for the conversation.
    messages_field: ClassVar[str] = "messages"
    _request: ChatBody

    def __init__(self, body: ChatBody, service: Service) -> None:
        super().__init__(body, service)
        self._image_pool = pool_for_messages(body.messages)
        self._pool = self._image_pool or self._pool or (SCHEMAS if body.tools else None)

    def splits_reasoning(self, builder: RequestBuilder) -> bool:
        return True

    def prepare(self, client: EngineClient) -> list[Generation]:
        body = self._request
        builder = client.builder
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self._image_pool and (body.model_extra or {}).get("mm_processor_kwargs"):
            raise RequestError(
                "mm_processor_kwargs is a flag of the server, not a field of a request", "mm_processor_kwargs"
            )
        splits = self.splits_reasoning(builder)
        rendered = render(body, body.messages, builder, self.service.config, self.messages_field, splits=splits)
        limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        overrides = {
            "max_tokens": getattr(body, limit),
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }
        field_names = {"max_tokens": limit, "logprobs": "top_logprobs", "prompt": self.messages_field}
        if rendered.reply and rendered.reply.requires_call:
            # A forced call leaves no text for response_format to shape.
            self._structured_outputs = {}
            field_names["structured_outputs"] = "tools"
        params = self._params(client, field_names, {"max_tokens": None}, rendered.reply, **overrides)
        with error_param(self.messages_field):
            prompt = self._prompt(builder, rendered, params.max_tokens)
        return [self._generation(client, prompt, overrides["max_tokens"])]

    def _prompt(self, builder: RequestBuilder, rendered: RawPrompt, max_tokens: int | None) -> Prompt:
        special = bool(self._request.add_special_tokens)
        cut = self._request.truncate_prompt_tokens
        if self.max_tokens_must_fit or cut != -1:
            return builder.prompt(rendered, add_special_tokens=special, keep_last=builder.keep_last(cut, max_tokens))
        # The limit may well be more than the whole context. So only a prompt that does not fit is cut.
        longest = builder.info.max_model_len
        prompt = builder.prompt(rendered, add_special_tokens=special, keep_last=longest)
        if len(prompt.token_ids) < longest:
            return prompt
        return builder.checked(prompt, longest - min(max_tokens or longest, max(longest // 4, 1)))


def render(
    body: ConversationFields,
    messages: list[Any],
    builder: RequestBuilder,
    config: ServerConfig,
    messages_field: str = "messages",
    *,
    splits: bool = True,
) -> RawPrompt:
    """Applies the chat template to a request's messages, tools and template variables."""
    if body.chat_template and not config.trust_request_chat_template:
        raise RequestError(
            "chat_template is taken only by a server with --trust-request-chat-template", "chat_template"
        )
    if body.add_generation_prompt and body.continue_final_message:
        raise RequestError("set only one of add_generation_prompt and continue_final_message", "continue_final_message")
    arguments = {
        "chat_template": body.chat_template,
        "add_generation_prompt": body.add_generation_prompt is not False and not body.continue_final_message,
        "continue_final_message": bool(body.continue_final_message),
        "documents": body.documents,
    }
    variables = template_variables(
        config.default_chat_template_kwargs, body.reasoning_effort, body.chat_template_kwargs
    )
    is_chat = isinstance(body, ChatBody)
    tools = () if body.tool_choice == "none" and config.exclude_tools_when_tool_choice_none else body.tools or ()
    options = ChatOptions(
        tools=[{"type": "function", "function": tool.function.model_dump(exclude_none=True)} for tool in tools],
        tool_choice=body.tool_choice or ("auto" if is_chat else None),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        template_options=arguments | variables,
        splits_reasoning=splits,
        reasons_before_grammar=splits,
    )
    with error_param(messages_field, unless=("tools", "tool_choice")):
        return builder.render_chat(messages, options)
