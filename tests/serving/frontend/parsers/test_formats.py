"""Each format of reasoning and of calls, on text that is whole and that is cut anywhere."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshserve.serving.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from meshserve.serving.frontend.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from meshserve.serving.frontend.parsers.reply_format import OutputParser, ReplyFormat, Thinking
from meshserve.serving.protocol.events import Reasoning, Text, ToolCall, merged

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
TYPES = {"a": {"type": "string"}, "s": {"anyOf": [{"$ref": "#/$defs/s"}, {"type": "null"}]}, "b": {"type": "boolean"}}
FUNCTIONS = {"f": {"properties": TYPES, "$defs": {"s": {"type": "string"}}}, "g": None}
ARGUMENTS = {"a": 'é"\n}', "s": "12", "b": True, "n": [1.5, {"k": None}]}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
F = f'{{"name": "f", "arguments": {JSON}}}'
G = '{"name": "g", "arguments": {}}'
THINK = "<think>\nHm.\n</think>\n\n"
N = '[1.5, {"k": null}]'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# By the names of its parsers: a reply that thinks "Hm.", and calls f with ARGUMENTS and then g with none.
REPLIES = {
    ("qwen3", "hermes"): f"{THINK}<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n",
    ("qwen3", "qwen3_xml"): (
        f'{THINK}<tool_call>\n<function=f>\n<parameter=a>\né"\n}}\n</parameter>\n<parameter=s>\n12\n</parameter>\n'
        f"<parameter=b>\nTrue\n</parameter>\n<parameter=n>\n{N}\n</parameter>\n</function>\n</tool_call>\n"
        "<function=g>\n</function>\n</tool_call>"
    ),
    ("glm45", "glm45"): (
        f'\n{THINK}<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>é"\n}}</arg_value><arg_key>s</arg_key><arg_value>12'
        f"</arg_value><arg_key>b</arg_key><arg_value>true</arg_value><arg_key>n</arg_key><arg_value>{N}</arg_value>\n"
        "</tool_call><tool_call>g</tool_call>"
    ),
    ("deepseek_r1", "llama3_json"): f'{THINK}<|python_tag|>{F.replace("arguments", "parameters")}; {{"name": "g"}}',
    ("deepseek_r1", "pythonic"): f"""{THINK}[f(a='é"\\n}}', s="12", b=True, n={N}), g()]""",
    ("deepseek_r1", "phi4_mini_json"): f"{THINK}functools[{F}, {G}]",
    ("mistral", "mistral"): f"[THINK]Hm.[/THINK][TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{JSON}[TOOL_CALLS]g[ARGS]{{}}",
    ("deepseek_v3", "mistral"): f'{THINK}[TOOL_CALLS] [{F[:-1]}, "id": "a1b2c3d4e"}}, {G}]',
    ("deepseek_r1", "deepseek_v3"): THINK
    + deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{JSON}\n```<|tool_call_end|>\n"
        "<|tool_call_begin|>function<|tool_sep|>g\n```json\n{}\n```<|tool_call_end|><|tool_calls_end|>"
    ),
    ("deepseek_v3", "deepseek_v31"): THINK
    + deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{JSON}<|tool_call_end|>"
        "<|tool_call_begin|>g<|tool_sep|><|tool_call_end|><|tool_calls_end|>"
    ),
    ("kimi_k2", "kimi_k2"): (
        f"{THINK}<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    ("gemma4", "gemma4"): (
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:f{a:<|"|>é"\n}<|"|>,s:<|"|>12<|"|>,b:true,n:[1.5,{k:None}]}'
        "<tool_call|><|tool_call>call:g{}<tool_call|>"
    ),
    ("openai_gptoss", "openai"): (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        f"<|constrain|>json<|message|>{JSON}<|call|>"
        "<|start|>assistant to=functions.g<|channel|>commentary<|message|>{}"
    ),
}


def parse(parsers, text, cuts=(), **fields):
    formats = {"reasoning": REASONING_FORMATS[parsers[0]], "tools": TOOL_FORMATS[parsers[1]], "functions": FUNCTIONS}
    parser = OutputParser(ReplyFormat(**formats | fields), has_grammar=False)
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]
    return merged(event for n, piece in enumerate(pieces, 1) for event in parser.feed(piece, [0], n == len(pieces)))


def test_every_name_has_a_format():
    assert (sorted(REASONING_FORMATS), sorted(TOOL_FORMATS)) == (sorted(REASONING_PARSERS), sorted(TOOL_CALL_PARSERS))


@pytest.mark.parametrize(("parsers", "text"), REPLIES.items(), ids=map("+".join, REPLIES))
def test_a_reply_is_read_whole_and_a_character_at_a_time(parsers, text):
    for cuts in ((), range(len(text))):
        reasoning, *calls = parse(parsers, text, cuts)
        assert reasoning == Reasoning("Hm.")
        assert [(call.index, call.name, json.loads(call.arguments)) for call in calls] == [
            (0, "f", ARGUMENTS),
            (1, "g", {}),
        ]


@pytest.mark.parametrize(("parsers", "text"), REPLIES.items(), ids=map("+".join, REPLIES))
@quick
@given(data=st.data())
def test_a_damaged_reply_reads_the_same_however_it_is_cut(parsers, text, data):
    spans = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(
        lambda ends: text[min(ends) : max(ends)]
    )
    starts = st.integers(0, len(text)).map(lambda end: text[:end])
    damaged = data.draw(starts) + "".join(data.draw(st.lists(spans | st.text(' \n"\\<{}[]a'), max_size=3)))
    fields = {"thinking": data.draw(st.sampled_from(Thinking)), "splits_reasoning": data.draw(st.booleans())}
    whole = parse(parsers, damaged, **fields)
    assert parse(parsers, damaged, range(len(damaged)), **fields) == whole
    assert parse(parsers, damaged, data.draw(st.lists(st.integers(0, len(damaged)))), **fields) == whole


@pytest.mark.parametrize(("parsers", "text"), REPLIES.items(), ids=map("+".join, REPLIES))
def test_arguments_stream_and_are_not_closed_if_they_are_cut_off(parsers, text):
    start = text[: text.index("é") + 1]
    parser = OutputParser(
        ReplyFormat(reasoning=REASONING_FORMATS[parsers[0]], tools=TOOL_FORMATS[parsers[1]], functions=FUNCTIONS),
        has_grammar=False,
    )
    expected = [] if "pythonic" in parsers else [ToolCall(0, None, "f", '{"a": "é')]
    assert merged(parser.feed(start, [0], False))[1:] == expected
    assert not any(isinstance(event, ToolCall) for event in parser.feed("", [], True))


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", "a < b <tool \n"),
        ("hermes", 'a <tool_call>{"name": "f", "argu'),
        ("hermes", "<tool_call>[1]</tool_call>"),
        ("hermes", "a <think>b</think>"),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", '{"name": "Ada", "parameters": {"x": 1}, "age": 36}'),
        ("llama3_json", f"See {F}"),
        ("llama3_json", "[]"),
        ("llama3_json", " <|py"),
        ("pythonic", "[f(x)]"),
        ("glm45", "<tool_call> is a tag."),
        ("mistral", "[TOOL_CALLS] none"),
    ],
)
def test_what_is_no_call_stays_text(tools, text):
    assert parse(("qwen3", tools), text) == [Text(text)]


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>', '{"a": "</tool_call>"}'),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', '{"a": 1}'),
        ('{"arguments": {"a": 1}, "name": "f"}', '{"a": 1}'),
        ('{"name": "f", "arguments": {"a": "x\ny"}</tool_call>', '{"a": "x\\ny"}'),
        ('{"name": "f", "arguments": {"a": 1</tool_call>', '{"a": 1'),
    ],
)
def test_a_models_slips_in_json(text, arguments):
    assert parse(("qwen3", "hermes"), f"<tool_call>{text}") == [ToolCall(0, None, "f", arguments)]


def test_reasoning_that_the_prompt_began():
    assert parse(("qwen3", "hermes"), "Hm.</think>\n\nYes.", thinking=Thinking.STARTED) == [
        Reasoning("Hm."),
        Text("Yes."),
    ]


def test_harmonys_preamble_and_answer_are_text():
    text = "<|channel|>commentary<|message|>One. <|end|><|start|>assistant<|channel|>final<|message|>Two."
    assert parse(("openai_gptoss", "openai"), text, tools=None, functions={}) == [Text("One. Two.")]


def test_a_call_in_reasoning_that_is_never_closed_counts_unless_the_reply_was_cut_off():
    text = f"<think>Hm.<tool_call>{G}</tool_call>"
    assert parse(("qwen3", "hermes"), text)[1:] == [ToolCall(0, None, "g", "{}")]
    reply = ReplyFormat(reasoning=REASONING_FORMATS["qwen3"], tools=TOOL_FORMATS["hermes"], functions=FUNCTIONS)
    assert OutputParser(reply, has_grammar=False).feed(text, [0], True, is_cut_off=True) == [Reasoning(text[7:])]


def test_qwens_values_may_lack_their_closing_tags():
    text = "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\ntrue\n</function>\n</tool_call>"
    assert parse(("qwen3", "qwen3_xml"), text) == [ToolCall(0, None, "f", '{"a": "x", "b": true}')]
