"""Images over HTTP and gRPC, on a mesh of two devices."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest

from meshserve import Client, SamplingParams
from tests.image_host import PICTURE, image_host
from tests.pictures import as_file, data_url, image_chat, picture
from tests.references.compare import assert_matches, prompt_of, reference_cases
from tests.servers import Server, fetch, wait_until_idle
from tests.waiting import wait_for

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "round": {"type": "boolean"}},
    "required": ["colour", "round"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "-tp", 2, "--allowed-media-domains", "127.0.0.1", "--max-num-queued-image-bytes", 300_000
    with (
        Server(tiny_model("llava_next"), *flags, env={"JAX_LOG_COMPILES": "1"}) as server,
        Client(server.address) as client,
    ):
        client.wait_until_ready(120)
        yield server


def ask(api, messages, **options):
    return api.chat.completions.create(model="", messages=messages, **{"temperature": 0, "max_tokens": 5} | options)


def test_sixteen_threads_all_get_valid_json_and_no_size_compiles_anything(server, api, client):
    def describe(number):
        messages = image_chat(data_url(as_file(picture(5 + 13 * number, 150 - 9 * number))))
        options = {"extra_body": {"guided_json": SCHEMA}, "temperature": 1, "max_tokens": 200}
        return json.loads(ask(api, messages, **options).choices[0].message.content)

    compiles = server.log.count("Compiling jit")
    with ThreadPoolExecutor(16) as threads:
        for answer in threads.map(describe, range(16)):
            jsonschema.validate(answer, SCHEMA)
    assert server.log.count("Compiling jit") == compiles > 0
    wait_until_idle(client)


def test_the_responses_and_messages_apis_take_images(server, api):
    url = data_url(as_file(picture(20, 30)))
    text = {"type": "text", "text": "What?"}
    expected = ask(api, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}])

    content = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
    response = api.responses.create(input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=5)
    assert (response.output_text, response.usage.input_tokens) == (
        expected.choices[0].message.content,
        expected.usage.prompt_tokens,
    )

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as other:
        message = other.messages.create(
            model="", messages=[{"role": "user", "content": [image, text]}], max_tokens=5, extra_body={"temperature": 0}
        )
    assert message.content[0].text == response.output_text


def test_grpc_takes_images_as_bytes(client):
    cases = reference_cases("llava_next")
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=3, ignore_eos=True)
    assert_matches([client.generate(prompt_of(case), params) for case in cases], cases)


def test_a_url_and_its_bytes_give_one_answer_on_both_protocols(server, api, client):
    params = SamplingParams(temperature=0, max_tokens=5)
    with image_host() as host:
        chats = [image_chat(url) for url in (data_url(PICTURE), f"{host.url}/redirect?/picture")]
        replies = [ask(api, messages, extra_body={"return_token_ids": True}) for messages in chats]
        chats.append([{"role": "user", "content": [{"type": "image", "image": PICTURE}, "What is it?"]}])
        results = [client.generate(messages, params) for messages in chats]
    answers = [reply.choices[0].token_ids for reply in replies] + [result.outputs[0].token_ids for result in results]
    assert answers == [answers[0]] * 5
    _, counted = fetch(f"{server.url}/tokenize", {"messages": chats[0]})
    assert json.loads(counted)["tokens"] == results[0].prompt_token_ids
    assert replies[0].usage.prompt_tokens == len(results[0].prompt_token_ids)


def test_a_single_pixel_gets_an_answer(api):
    assert ask(api, image_chat(data_url(as_file(picture(1, 1))))).usage.completion_tokens


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (image_chat(data_url(PICTURE[:200])), "image 1: it cannot be read"),
        (image_chat(data_url(as_file(picture(499, 1)))), "image 1: it is 499 x 1"),
        (image_chat("data:image/png;base64,A"), "not valid base64"),
        (image_chat("file:///picture.png"), "must start with data:"),
        (image_chat(data_url(PICTURE), text="<image>"), r"2 placeholder\(s\) for 1 image"),
        (image_chat(None), "nor an image_url with a url"),
    ],
)
def test_a_bad_image_fails_its_request_alone(api, client, messages, message):
    running = client.stream("Hello", SamplingParams(max_tokens=40, ignore_eos=True))
    pieces = [next(running)]
    with pytest.raises(openai.BadRequestError, match=message) as refused:
        ask(api, messages)
    assert refused.value.param == "messages"
    with pytest.raises(ValueError, match=message):
        client.generate(messages)
    assert sum(len(piece.outputs[0].token_ids) for piece in [*pieces, *running]) == 40


def test_the_queues_images_are_bounded(api):
    # Each takes four tiles, but few tokens.
    with pytest.raises(openai.BadRequestError, match="the images take 307,200 bytes as tiles"):
        ask(api, image_chat(*[data_url(as_file(picture(96, 1)))] * 25))


def test_a_prompt_with_images_is_not_truncated(api):
    with pytest.raises(openai.BadRequestError, match="cannot be truncated"):
        ask(api, image_chat(data_url(PICTURE)), extra_body={"truncate_prompt_tokens": 20})


def test_slow_urls_hold_up_no_other_request(api):
    with ThreadPoolExecutor(40) as threads, image_host() as host:
        waiting = [threads.submit(ask, api, image_chat(f"{host.url}/drip?body")) for _ in range(40)]
        wait_for(lambda: len(host.requested) == 40)
        for messages in (image_chat(), image_chat(data_url(PICTURE))):
            assert ask(api, messages).usage.completion_tokens
        assert not any(request.done() for request in waiting)
    assert all(isinstance(request.exception(), openai.BadRequestError) for request in waiting)
