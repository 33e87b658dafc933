"""Reasoning and tool calls over Chat Completions and gRPC, from a model that follows a script."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from meshserve import Client, SamplingParams
from meshserve.serving.protocol.events import merged
from tests.scripted_server import MAX_MODEL_LEN, PROGRAM
from tests.servers import Server, fetch

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PORT}},
    {"type": "function", "function": {"name": "clock"}},
]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>'
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}}


def saying(*turns):
    return [{"role": "user", "content": "".join(f"[[{turn}]]" for turn in turns)}]


@pytest.fixture(params=["whole", "streamed"])
def answer(scripted, request):
    def answer(messages, **fields):
        fields = {"model": "tiny", "messages": messages, "max_tokens": 900, **fields}
        if request.param == "whole":
            return scripted.api.chat.completions.create(**fields).choices[0]
        state = ChatCompletionStreamState()
        for chunk in scripted.api.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return answer


def parts_of(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or "", calls


def test_a_call_that_is_only_thought_of_is_not_made(answer):
    thought = CALL.replace("Oslo", "Lima") + " No."
    choice = answer(saying(f"<think>{thought}</think>\n{CALL}"), tools=TOOLS)
    assert parts_of(choice) == (thought, "", [("tide", '{"port": "Oslo"}')])
    assert choice.finish_reason == "tool_calls"


def test_a_call_to_an_unlisted_tool_is_a_call(answer):
    choice = answer(saying("Now. " + CALL.replace("tide", "moon")), tools=TOOLS)
    assert parts_of(choice) == (None, "Now.", [("moon", '{"port": "Oslo"}')])


def test_a_call_that_was_cut_off_can_be_sent_back(answer):
    history = saying(CALL, "PROMPT")
    first = answer(history, tools=TOOLS, max_tokens=43)
    assert (parts_of(first)[2], first.finish_reason) == ([("tide", '{"port": "Os')], "length")
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "Not JSON."}
    second = answer([*history, first.message.model_dump(), result], tools=TOOLS)
    assert json.dumps({"unparsed_arguments": '{"port": "Os'}) in second.message.content


@pytest.mark.parametrize(
    ("script", "fields", "parts"),
    [
        ('<think>Hm, {no}.</think>\n{"port": "A"}', {}, ("Hm, {no}.", '{"port": "A"}', [])),
        ('{"port": "A"}', {"tools": TOOLS}, (None, '{"port": "A"}', [])),
        (f"<think>Ask.</think>{CALL}", {"tools": TOOLS}, ("Ask.", "", [("tide", '{"port": "Oslo"}')])),
        (
            '<think>Which?</think>[{"name": "clock", "arguments": {}}]',
            {"tools": TOOLS, "tool_choice": "required"},
            ("Which?", "", [("clock", "{}")]),
        ),
    ],
)
def test_a_grammar_leaves_room_for_reasoning_and_for_calls(answer, script, fields, parts):
    assert parts_of(answer(saying(script), response_format=JSON_FORMAT, **fields)) == parts


def test_a_grammar_holds_after_the_reasoning(answer):
    choice = answer(saying("<think>Hm.</think>Nope"), extra_body={"guided_choice": ["Yes"]})
    assert parts_of(choice) == ("Hm.", "Yes", [])


def test_allowed_tools_narrow_the_choice(answer):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    script = '[{"name": "tide", "arguments": {}}]'
    ((name, _),) = parts_of(answer(saying(script), tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False))[2]
    assert name == "clock"


def test_the_effort_and_the_variables_reach_the_template(answer):
    assert "effort: high" in answer(saying("PROMPT"), reasoning_effort="high").message.content
    for fields in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        assert answer(saying("PROMPT"), **fields).message.content.endswith("assistant:(think)(/think)")


def test_an_overflow_says_the_words_that_agents_look_for(scripted):
    for fields in ({"messages": saying("a" * 5000)}, {"messages": saying("a"), "max_tokens": 5000}):
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {MAX_MODEL_LEN} tokens"):
            scripted.api.chat.completions.create(model="tiny", **fields)


def test_grpc_has_reasoning_and_calls_beside_the_text(scripted):
    history = saying(f"<think>Ask.</think>Wait.{CALL}", "PROMPT")
    params = SamplingParams(max_tokens=900)
    (output,) = scripted.client.generate(history, params, tools=TOOLS).outputs
    (call,) = output.tool_calls
    assert (output.reasoning, output.content, call.name, call.arguments) == (
        "Ask.",
        "Wait.",
        "tide",
        '{"port": "Oslo"}',
    )
    assert output.text == 'Ask.Wait.{"name": "tide", "arguments": {"port": "Oslo"}}'
    pieces = scripted.client.stream(history, params, tools=TOOLS)
    assert merged(event for piece in pieces for event in piece.outputs[0].events) == output.events

    made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    history += [
        {"role": "assistant", "reasoning": "Ask.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.id, "content": "Low."},
    ]
    prompt = scripted.client.generate(history, params, reasoning_effort="low").outputs[0].content
    for text in ("effort: low", "(think)Ask.(/think)", '{"port": "Oslo"}', f"tool:Low. ({call.id})"):
        assert text in prompt


def test_without_a_named_parser_a_released_family_thinks_in_its_content_and_private_flags_hold(scripted_model):
    flags = "--max-log-len", 0, "--enable-log-requests", "--enable-log-outputs", "--disable-fastapi-docs"
    with Server(scripted_model, *flags, "--enable-force-include-usage", program=PROGRAM) as server:
        with Client(server.address) as client:
            client.wait_until_ready(120)

        def post(route, **body):
            return fetch(f"{server.url}/v1/{route}", body)[1]

        messages = saying(f"<think>{CALL} Secret.</think>{CALL}")
        message = json.loads(post("chat/completions", messages=messages, tools=TOOLS))["choices"][0]["message"]
        assert (message["content"], len(message["tool_calls"])) == (f"<think>{CALL} Secret.</think>", 1)
        output = json.loads(post("responses", input=messages))["output"]
        assert output[0]["type"] == "reasoning"
        assert '"usage":{"prompt_tokens"' in post("completions", prompt="[[Secret]]", stop="Secrets", stream=True)
        assert [fetch(server.url + path)[0] for path in ("/docs", "/openapi.json")] == [404, 404]
    assert "Output 0 of request" in server.log
    assert "Secret" not in server.log
