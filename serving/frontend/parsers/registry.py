"""The formats by vLLM's names for their parsers, and by what gives each away in a chat template."""

from meshserve.serving.frontend.parsers import gemma, harmony, json_calls, python_calls, section_calls, xml_calls
from meshserve.serving.frontend.parsers.formats import ReasoningFormat, ToolFormat

THINK_TAGS = ReasoningFormat("<think>", "</think>", markers=("<think>", "</think>"))
_MISTRAL_TAGS = ReasoningFormat("[THINK]", "[/THINK]", markers=("[THINK]", "[/THINK]"))

REASONING_FORMATS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "qwen3"), THINK_TAGS),
    "gemma4": gemma.REASONING,
    "mistral": _MISTRAL_TAGS,
    "openai_gptoss": harmony.REASONING,
}
TOOL_FORMATS = {
    "deepseek_v3": section_calls.DEEPSEEK_V3,
    "deepseek_v31": section_calls.DEEPSEEK_V31,
    "gemma4": gemma.TOOLS,
    **dict.fromkeys(("glm45", "glm47"), xml_calls.GLM),
    **dict.fromkeys(("hermes", "qwen3_json"), json_calls.HERMES),
    "kimi_k2": section_calls.KIMI,
    **dict.fromkeys(("llama3_json", "llama4_json"), json_calls.LLAMA),
    "mistral": json_calls.MISTRAL,
    "openai": harmony.TOOLS,
    "phi4_mini_json": json_calls.PHI4_MINI,
    "pythonic": python_calls.PYTHONIC,
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), xml_calls.QWEN),
}

_DEEPSEEK_SEPARATOR = section_calls.DEEPSEEK_V3.markers[2]
# The first whose texts are all in the template is taken.
_TOOL_SIGNS = [
    (("<|channel|>", "<|call|>"), harmony.TOOLS),
    (("<|tool_call>",), gemma.TOOLS),
    (("<function=", "<parameter="), xml_calls.QWEN),
    (("<tool_call>", "<arg_key>"), xml_calls.GLM),
    ((_DEEPSEEK_SEPARATOR, "```json"), section_calls.DEEPSEEK_V3),
    ((_DEEPSEEK_SEPARATOR,), section_calls.DEEPSEEK_V31),
    (("<|tool_call_begin|>",), section_calls.KIMI),
    (("[TOOL_CALLS]",), json_calls.MISTRAL),
    (("<tool_call>", '"name'), json_calls.HERMES),
    (("functools[",), json_calls.PHI4_MINI),
    (("func_name1(",), python_calls.PYTHONIC),
    (("ipython",), json_calls.LLAMA),
]


def reasoning_format_in(template: str) -> ReasoningFormat | None:
    formats = harmony.REASONING, gemma.REASONING, _MISTRAL_TAGS, THINK_TAGS
    return next((each for each in formats if each.markers[1] in template), None)


def tool_format_in(template: str) -> ToolFormat | None:
    return next((each for signs, each in _TOOL_SIGNS if all(sign in template for sign in signs)), None)
