"""/v1/responses through OpenAI's own client and Agents SDK."""

import asyncio

import agents
import openai
import pydantic
import pytest

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Oslo"}}</tool_call>'
TIDE = {"type": "function", "name": "tide", "strict": False, "parameters": {"type": "object"}}


class Port(pydantic.BaseModel):
    port: str


@pytest.fixture
def api(scripted):
    """It checks every body and event against OpenAI's schemas."""
    return scripted.api.with_options(_extra_kwargs={"_strict_response_validation": True})


@pytest.fixture(params=["whole", "streamed"])
def respond(api, request):
    def respond(**fields):
        if request.param == "whole":
            return api.responses.create(model="tiny", **fields)
        with api.responses.stream(model="tiny", **fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        return response

    return respond


def test_a_reply_is_an_item_for_each_part(respond):
    response = respond(input=f"[[<think>Ask.</think>Wait.{CALL}{CALL}]]", tools=[TIDE])
    reasoning, _, *calls = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Ask.", "Wait.")
    assert [(call.name, call.arguments) for call in calls] == [("tide", '{"port": "Oslo"}')] * 2
    assert response.usage.output_tokens > response.usage.output_tokens_details.reasoning_tokens == 5


def test_a_conversation_goes_on_by_id_by_reference_or_in_full(respond, api):
    question = {"role": "user", "content": f"[[<think>Ask.</think>{CALL}]][[PROMPT]]"}
    first = respond(input=[question], tools=[TIDE], instructions="Only now.")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Low."}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    in_full = [
        item.model_dump(include={"type", "content", "summary", *result, "name", "arguments"}) for item in first.output
    ]
    (prompt,) = {
        respond(input=[result], previous_response_id=first.id).output_text,
        respond(input=[question, *references, result]).output_text,
        respond(input=[question, *in_full, result], store=False).output_text,
    }
    assert prompt.startswith("user:(eot)assistant:(think)Ask.(/think)(tool_call)")
    assert f"tool:Low. ({result['call_id']})" in prompt
    assert api.responses.retrieve(first.id).output[1].call_id == result["call_id"]


def test_the_store_is_bounded_and_keeps_only_what_it_may(api):
    oldest, *_, deleted, newest = (api.responses.create(model="tiny", input="a" * 3000) for _ in range(8))
    unstored = api.responses.create(model="tiny", input="a", store=False)
    api.responses.delete(deleted.id)
    assert api.responses.retrieve(newest.id) == newest
    for gone in (oldest, deleted, unstored):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            api.responses.create(model="tiny", input="b", previous_response_id=gone.id)


def test_structured_output_follows_the_reasoning(api):
    response = api.responses.parse(model="tiny", input='[[<think>Hm.</think>{"port": "A"}]]', text_format=Port)
    assert response.output_parsed == Port(port="A")


def test_a_reply_that_is_cut_off_is_incomplete(respond):
    response = respond(input="[[abcdef]]", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("abc", "incomplete")


def test_input_tokens_are_counted(api):
    fields = {"model": "tiny", "input": "a", "tools": [TIDE]}
    assert api.responses.input_tokens.count(**fields).input_tokens == api.responses.create(**fields).usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ({"tools": [{"type": "function"}]}, "tools.0.function.name"),
        ({"background": True}, "background is not supported"),
        ({"input": [{"type": "computer_call"}]}, "input item 0 is not a message"),
        ({"input": []}, "input is empty"),
        ({"input": "a" * 5000}, "maximum context length is 4096 tokens"),
    ],
)
def test_a_bad_request_is_told_why(api, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.responses.create(**{"model": "tiny", "input": "a"} | fields)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_finishes_a_tool_loop(scripted, streamed):
    @agents.function_tool
    def tide(port: str) -> str:
        """The tide at a port."""
        return f"Low at {port}."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="key") as client:
            agent = agents.Agent("Pilot", tools=[tide], model=agents.OpenAIResponsesModel("tiny", client))
            arguments = agent, f"[[<think>Ask.</think>{CALL}]][[PROMPT]]"
            if not streamed:
                return await agents.Runner.run(*arguments)
            result = agents.Runner.run_streamed(*arguments)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert "tool:Low at Oslo." in asyncio.run(run()).final_output


def test_truncation_cuts_only_what_does_not_fit_and_leaves_room_to_answer(api):
    def prompt_length(text, **fields):
        return api.responses.create(model="tiny", input=text, max_output_tokens=9000, **fields).usage.input_tokens

    assert prompt_length("a" * 3500, truncation="auto") == prompt_length("a" * 3500)
    assert prompt_length("a" * 9000, truncation="auto") == 4096 * 3 // 4


def test_an_assistants_null_content_may_precede_its_call(api):
    call = {"type": "function_call", "call_id": "1", "name": "tide", "arguments": "{}"}
    items = [{"role": "user", "content": "[[a]][[PROMPT]]"}, {"role": "assistant", "content": None}, call]
    assert '"name": "tide"' in api.responses.create(model="tiny", input=items).output_text
