"""/v1/messages through Anthropic's own client."""

import anthropic
import pytest

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>'
TOOLS = [{"name": "tide", "input_schema": {"type": "object", "properties": {"port": {"type": "string"}}}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def api(scripted):
    with anthropic.Anthropic(
        base_url=scripted.url, api_key="key", max_retries=0, _strict_response_validation=True
    ) as api:
        yield api


@pytest.fixture(params=["whole", "streamed"])
def answer(api, request):
    def answer(script, *later, **fields):
        fields = {
            "model": "tiny",
            "max_tokens": 8000,
            "messages": [{"role": "user", "content": script}, *later],
            **fields,
        }
        if request.param == "whole":
            return api.messages.create(**fields)
        with api.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return answer


def test_a_tool_loop_with_thinking(answer):
    script = f"[[<think>Ask.</think>Wait.{CALL}]][[PROMPT]]"
    first = answer(script, tools=TOOLS, thinking=THINKING)
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, call.name, call.input) == ("Ask.", "Wait.", "tide", {"port": "Oslo"})
    assert (first.stop_reason, bool(thinking.signature)) == ("tool_use", True)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Low."}]}
    turns = (
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    )
    second = answer(script, *turns, thinking=THINKING, system=[{"type": "text", "text": "Be brief."}])
    assert second.stop_reason == "end_turn"
    assert second.content[0].text == (
        'system:Be brief.(eot)user:(eot)assistant:(think)Ask.(/think)Wait.(tool_call){"name": "tide", "arguments": '
        f'{{"port": "Oslo"}}}}(/tool_call)(eot)tool:Low. ({call.id})(eot)user:So?(eot)assistant:'
    )


def test_the_model_thinks_only_when_it_is_asked_to(answer):
    assert answer("[[PROMPT]]").content[0].text.endswith("assistant:(think)(/think)")


def test_a_named_tool_is_forced(answer):
    message = answer('[[{"port": "A"}]]', tools=TOOLS, tool_choice={"type": "tool", "name": "tide"})
    assert (message.content[0].input, message.stop_reason) == ({"port": "A"}, "tool_use")


def test_each_way_to_stop(answer):
    stopped = answer("[[abcdef]]", stop_sequences=["de"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("abc", "stop_sequence", "de")
    cut = answer("[[abcdef]]", max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("ab", "max_tokens", 2)
    assert answer("[[]]").content[0].text == ""


def test_a_last_message_of_the_assistants_is_continued(answer):
    assert answer("[[PROMPT]]", {"role": "assistant", "content": "Well"}).content[0].text == "user:(eot)assistant:Well"


def test_the_count_is_the_prompts_with_what_was_cached(api):
    fields = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "tools": TOOLS}
    _, usage = (api.messages.create(**fields, max_tokens=1).usage for _ in range(2))
    assert api.messages.count_tokens(**fields).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.cache_read_input_tokens > 0


@pytest.mark.parametrize(
    ("key", "fields", "kind", "message"),
    [
        ("wrong", {}, "authentication_error", "API key"),
        ("key", {"model": "other"}, "not_found_error", "does not exist"),
        ("key", {"messages": []}, "invalid_request_error", "messages"),
        ("key", {"system": "a" * 5000}, "invalid_request_error", "prompt is too long"),
        ("key", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "invalid_request_error", "input_schema"),
    ],
)
def test_errors_have_anthropics_shape(api, key, fields, kind, message):
    fields = {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}], **fields}
    with pytest.raises(anthropic.APIStatusError, match=message) as raised:
        api.with_options(api_key=key).messages.create(**fields)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
