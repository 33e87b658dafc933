"""Histories that OpenAI's API takes, through chat templates that are as strict as the families' own."""

import json

import pytest

from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.frontend.inputs.chat import ChatOptions, ChatRenderer
from meshserve.serving.frontend.inputs.conversation import read_conversation
from meshserve.serving.frontend.inputs.tokenizer import Tokenizer
from meshserve.serving.frontend.parsers.registry import TOOL_FORMATS
from meshserve.serving.frontend.parsers.reply_format import Thinking

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALLS = [
    {"id": "call_0123456789abcdef", "type": "function", "function": {"name": "tide", "arguments": '{"at": "ARG1"}'}},
    {"id": "toolu_b", "type": "function", "function": {"name": "tide", "arguments": '{"at": "ARG2'}},
]
HISTORY = [
    {"role": "system", "content": "SYSTEM"},
    {"role": "developer", "content": [{"type": "text", "text": "DEVELOPER"}]},
    {"role": "assistant", "content": "GREETING"},
    {"role": "user", "content": "USER1"},
    {"role": "user", "content": "USER2"},
    {"role": "assistant", "content": None, "refusal": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "toolu_b", "content": "RESULT2"},
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "content": "RESULT1"},
    {"role": "user", "content": "USER3"},
    {"role": "assistant", "content": None, "refusal": "REFUSAL"},
    {"role": "system", "content": "REMINDER"},
    {"role": "user", "content": "USER4"},
]
WORDS = "SYSTEM DEVELOPER GREETING USER1 USER2 ARG1 ARG2 RESULT1 RESULT2 USER3 REFUSAL REMINDER USER4"
CALL = "{{ call.id }} {{ call.function | tojson }}"
TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('turns') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)


def template(start="{{ tools | tojson }}", check="", call=CALL):
    return (
        start
        + "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
        + check
        + "|{{ m.role }} {{ m.tool_call_id }} {{ m.content }}{% for call in m.tool_calls %}"
        + call
        + "{% endfor %}{% endfor %}"
    )


TEMPLATES = {
    "short ids": template(
        TURNS + "[TOOL_CALLS]{{ tools }}", call="{{ raise_exception('id') if call.id | length != 9 }}" + CALL
    ),
    "one call": template(check="{{ raise_exception('one') if m.tool_calls and m.tool_calls[1] }}"),
    "system first": template(check="{{ raise_exception('late') if m.role == 'system' and not loop.first }}"),
    "no system, no tools": template(TURNS, "{{ raise_exception('role') if m.role in ('system', 'tool') }}", ""),
    "last system": template(
        "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}"
    ).replace("'system', 'user'", "'user'"),
    "text arguments": template("", call="{{ call.function.name + ' ' + call.function.arguments }}"),
    "whole tools": template(
        "{% for tool in tools or () %}{{ tool.function.name + tool.function.description }}{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def renderer_for(tiny_model):
    tokenizer = Tokenizer(ModelFolder(str(tiny_model("llama3"))))

    def renderer_for(text):
        tokenizer.pretrained.chat_template = text
        return ChatRenderer(tokenizer, EngineConfig(model="any"), "llama", None)

    return renderer_for


def render(renderer, messages=HISTORY, **options):
    return renderer.render(read_conversation(messages), ChatOptions(**{"tools": TOOLS} | options))


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_of_a_history_is_lost(renderer_for, name):
    text, _ = render(renderer_for(TEMPLATES[name]))
    assert [word for word in WORDS.split() if text.count(word) != 1] == []
    assert "tide" in text[: text.index("GREETING")]


def test_each_result_stays_with_its_call(renderer_for):
    text, _ = render(renderer_for(TEMPLATES["one call"]))
    assert sorted(["ARG1", "RESULT1", "ARG2", "RESULT2"], key=text.index) == ["ARG1", "RESULT1", "ARG2", "RESULT2"]
    text, _ = render(renderer_for(TEMPLATES["short ids"]))
    assert text[: text.index(" RESULT1")][-9:] + ' {"name": "tide", "arguments": {"at": "ARG1"}}' in text


def test_a_template_that_takes_everything_gets_the_history_as_it_is(renderer_for):
    messages = [HISTORY[0], *HISTORY[2:5], *HISTORY[-2:]]
    assert (
        json.loads(render(renderer_for("{{ messages | tojson }}{{ tools or '' }}"), messages, tools=None)[0])
        == messages
    )


def test_a_template_without_tools_gets_hermes_format(renderer_for):
    text, reply = render(renderer_for(TEMPLATES["no system, no tools"]), tool_choice="auto")
    assert '<tool_call>\n{"name": "tide", "arguments": {"at": "ARG1"}}\n</tool_call>' in text
    assert reply.tools is TOOL_FORMATS["hermes"]


def test_an_unknown_format_is_warned_of(renderer_for, caplog):
    renderer_for(template(call='<tool_call>{"name": ')).warn_of_unknown_tool_format()
    assert caplog.messages == []
    renderer_for(template(call="<tool_call><invoke>")).warn_of_unknown_tool_format()
    assert "in no known format, and are read as Hermes' JSON" in caplog.text
    with pytest.raises(ValueError, match="no known format for tools"):
        render(renderer_for(template()), tool_choice="auto")


@pytest.mark.parametrize(
    ("ending", "thinking"),
    [("", Thinking.MAY_START), ("<think>\n", Thinking.STARTED), ("<think>\n</think>\n", Thinking.ENDED)],
)
def test_the_prompts_end_says_whether_the_model_is_thinking(renderer_for, ending, thinking):
    renderer = renderer_for(template("{# </think> #}") + "|assistant" + ending)
    assert render(renderer, [{"role": "user", "content": "<think>"}])[1].thinking is thinking


@pytest.mark.parametrize(
    ("check", "turn"),
    [
        ("m.thinking and m.content and m.tool_calls", {"content": "a", "reasoning": "b", "tool_calls": CALLS[:1]}),
        ("not (m.content or m.tool_calls)", {"content": None, "reasoning": "Cut o"}),
        ("false", {"tool_calls": [{"id": "a", "function": {"name": "tide", "arguments": '{"at": "\\ud83d"}'}}]}),
    ],
    ids=["text between reasoning and a call", "only reasoning", "half a character"],
)
def test_a_turn_of_our_own_comes_back(renderer_for, check, turn):
    renderer = renderer_for(template(check=f"{{{{ raise_exception('refused') if {check} }}}}"))
    text, _ = render(renderer, [HISTORY[3], {"role": "assistant"} | turn, HISTORY[-1]])
    assert text.encode().endswith(b"USER4")


def test_a_system_message_may_stand_alone(renderer_for):
    renderer = renderer_for(template("{{ raise_exception('user') if messages[-1].role != 'user' }}{{ tools }}"))
    assert render(renderer, HISTORY[:1])[0].endswith("SYSTEM|user  ...")
