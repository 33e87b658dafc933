"""Renders a chat's prompt, and settles how its reply is to be read."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs import history
from meshserve.serving.frontend.inputs.conversation import Message, text_of
from meshserve.serving.frontend.inputs.template_traits import TemplateTraits
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.inputs.tools import ToolUse, function_of, read_tools
from meshserve.serving.frontend.parsers import registry
from meshserve.serving.frontend.parsers.formats import ReasoningFormat, ToolFormat
from meshserve.serving.frontend.parsers.json_calls import HERMES
from meshserve.serving.frontend.parsers.reply_format import ReplyFormat, Thinking
from meshserve.serving.protocol.errors import RequestError

logger = logging.getLogger(__name__)

# Chat Completions has always left these families' thinking in `content`, and their clients look for it there.
_THINK_IN_CONTENT = {
    *("gemma2", "idefics3", "llama", "llava", "llava_next", "mistral", "mixtral", "phi3", "phi3_v"),
    *("qwen2", "qwen3", "qwen3_moe"),
}
# These would reach transformers' own arguments, not the template.
_NOT_VARIABLES = {"chat_template", "conversation", "messages", "self", "return_assistant_tokens_mask", "tokenize"}
_CACHED_TEMPLATES = 16


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """All of a chat but its messages and sampling settings."""

    tools: Any = None
    # None is "auto", but leaves the calls in the text if their format is not known.
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    # Arguments of transformers' `apply_chat_template`, and the template's own variables.
    template_options: Mapping[str, Any] = field(default_factory=dict)
    splits_reasoning: bool = True
    reasons_before_grammar: bool = True


class ChatRenderer:
    """A model's chat template, with the formats of its reasoning and its tool calls."""

    def __init__(self, tokenizer: Tokenizer, config: EngineConfig, model_type: str, image_marker: str | None) -> None:
        self._tokenizer = tokenizer
        self._image_marker = image_marker
        self._named_reasoning = registry.REASONING_FORMATS.get(config.reasoning_parser or "")
        self._named_tools = registry.TOOL_FORMATS.get(config.tool_call_parser)
        self.thinks_in_content = model_type in _THINK_IN_CONTENT and not self._named_reasoning
        self._traits = functools.lru_cache(_CACHED_TEMPLATES)(self._new_traits)

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        tools = self._named_tools or registry.tool_format_in(self._template(None))
        return tools.stop_tokens if tools else ()

    def warn_of_unknown_tool_format(self) -> None:
        template = self._template(None)
        if not (self._named_tools or registry.tool_format_in(template)) and self._traits(None).shows_tools:
            outcome = "are read as Hermes' JSON" if self._tool_format(None) else "work only if tool_choice forces them"
            logger.warning(
                "The chat template's tool calls are in no known format, and %s; see --tool-call-parser.", outcome
            )

    def render(self, messages: list[Message], options: ChatOptions) -> tuple[str, ReplyFormat]:
        """The prompt's text, and the format of its reply."""
        variables: dict[str, Any] = {"add_generation_prompt": True} | {**options.template_options}
        own_template = variables.get("chat_template")
        template = self._template(own_template)
        traits = self._traits(own_template)
        use = read_tools(variables.pop("tools", None) or options.tools, options.tool_choice)
        tools = self._tool_format(own_template) if use.tools or any("tool_calls" in m for m in messages) else None
        if use.mode == "auto" and options.tool_choice and not tools:
            raise RequestError(
                "this model's chat template has no known format for tools; set tool_choice to required or to a "
                "function, or start the server with --chat-template or --tool-call-parser",
                "tools",
            )

        example = str((tools and tools.example) or HERMES.example)
        # Whoever names a parser for such a template describes the tools in their own words.
        if use.tools and not (self._named_tools or traits.shows_tools):
            messages = history.with_tools_described(messages, use.tools, example)
        messages = history.fitted(messages, template, traits, example, has_tools=bool(use.tools))
        text = self._tokenizer.render_chat(messages, self._image_marker, tools=_shown(use, traits), **variables)

        reasoning = self._named_reasoning or registry.reasoning_format_in(template)
        continued = messages[-1] if variables.get("continue_final_message") else None
        is_forced = use.mode in ("required", "named")
        return text, ReplyFormat(
            reasoning=reasoning,
            thinking=_thinking(reasoning, text, continued),
            splits_reasoning=options.splits_reasoning,
            reasons_before_grammar=options.reasons_before_grammar,
            functions=use.functions if tools or is_forced else {},
            tools=tools if use.mode == "auto" else None,
            requires_call=is_forced,
            names_function=use.mode == "named",
            parallel_calls=options.parallel_tool_calls,
            starts_message=bool(variables["add_generation_prompt"]),
        )

    def _template(self, own: str | None) -> str:
        """The text of a request's template or the model's, which may be several by name."""
        stored = self._tokenizer.pretrained.chat_template or ""
        return "".join(stored.values()) if isinstance(stored, dict) and own in (None, *stored) else str(own or stored)

    def _new_traits(self, template: str | None) -> TemplateTraits:
        def render(messages: list[Message], tools: list[Any] | None) -> str:
            return self._tokenizer.render_chat(messages, self._image_marker, chat_template=template, tools=tools)

        return TemplateTraits(render)

    def _tool_format(self, own_template: str | None) -> ToolFormat | None:
        template = self._template(own_template)
        if known := self._named_tools or registry.tool_format_in(template):
            return known
        return HERMES if "<tool_call>" in template or not self._traits(own_template).shows_tools else None


def template_variables(
    defaults: Mapping[str, Any] | None, reasoning_effort: str | None, own: Mapping[str, Any] | None
) -> dict[str, Any]:
    """A server's default variables for the chat template, changed by a request's effort and by its own."""
    if taken := _NOT_VARIABLES & (own or {}).keys():
        raise RequestError(f"chat_template_kwargs may not set {min(taken)}", "chat_template_kwargs")
    # Most templates have only a switch, under one of these names.
    switches = dict.fromkeys(("enable_thinking", "thinking"), reasoning_effort != "none")
    effort = {"reasoning_effort": reasoning_effort, **switches} if reasoning_effort else {}
    return {**(defaults or {}), **effort, **(own or {})}


def _shown(use: ToolUse, traits: TemplateTraits) -> list[Mapping[str, Any]] | None:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    if all(function_of(tool).keys() >= defaults.keys() for tool in use.tools) or traits.takes_bare_tools:
        return use.tools or None
    return [{"type": "function", "function": {**defaults, **function_of(tool)}} for tool in use.tools]


def _thinking(reasoning: ReasoningFormat | None, prompt: str, continued: Message | None) -> Thinking:
    if reasoning and continued:
        _, started, rest = text_of(continued).rpartition(reasoning.start)
        return Thinking.STARTED if started and reasoning.end not in rest else Thinking.ENDED
    tail = prompt[-100:].rstrip()
    if reasoning and tail.endswith(reasoning.start):
        return Thinking.STARTED
    return (
        Thinking.ENDED
        if reasoning and not reasoning.answer_start and tail.endswith(reasoning.end)
        else Thinking.MAY_START
    )
