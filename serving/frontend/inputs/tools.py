"""Checks a chat's `tools` and `tool_choice`, in the shapes of OpenAI's Chat Completions."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshserve.serving.protocol.errors import RequestError, error_param
from meshserve.serving.util import checks

MAX_TOOLS = 1024


class ToolUse(NamedTuple):
    """The tools that the model sees, and what it is to do with them."""

    tools: list[Mapping[str, Any]]
    # "none", "auto", "required" or "named".
    mode: str
    # By name, the schemas of those that it may call.
    functions: dict[str, Any]


def read_tools(given: Any, choice: Any) -> ToolUse:
    with error_param("tools", prefix=False):
        tools = list(map(_tool, checks.items("tools", given or (), MAX_TOOLS)))
    functions = {function_of(tool)["name"]: function_of(tool).get("parameters") for tool in tools}
    match choice:
        case None | "auto" | "none" if choice == "none" or not tools:
            return ToolUse(tools, "none", {})
        case None | "auto" | "required" if tools:
            return ToolUse(tools, choice or "auto", functions)
        case {"function": {"name": str(name)}} if name in functions:
            return ToolUse(tools, "named", {name: functions[name]})
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            with error_param("tool_choice"):
                names = [function_of(_tool(tool))["name"] for tool in allowed]
                for name in names:
                    checks.one_of("each of allowed_tools", name, functions)
            shown = [tool for tool in tools if function_of(tool)["name"] in names]
            return ToolUse(shown, mode, {name: functions[name] for name in names})
    raise RequestError(
        "tool_choice must be none or auto, or with tools also required or one of them by name", "tool_choice"
    )


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool.get("function", tool)


def _tool(tool: Any) -> Mapping[str, Any]:
    if callable(tool):
        # As in transformers, a function's signature and docstring describe it.
        from transformers.utils.chat_template_utils import get_json_schema

        return get_json_schema(tool)
    match function_of(tool) if isinstance(tool, Mapping) else {}:
        case {"name": str()} as function if isinstance(function.get("parameters"), dict | None):
            return tool
    raise ValueError(f"a tool must be a function with a name and a schema of parameters, not {reprlib.repr(tool)}")
