"""The gRPC service, through real servers and sockets."""

import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from meshserve import Client, SamplingParams
from meshserve.proto import generate_pb2 as pb
from meshserve.proto.generate_pb2_grpc import GenerateServiceStub
from tests.references.compare import assert_matches, reference_cases
from tests.servers import ROOT, Server, run_meshserve, wait_until_idle
from tests.waiting import wait_for

CASES = reference_cases("llama3")
CHAT = [{"role": "user", "content": "hello"}]
# Minutes of work, so it is over in time only if it has been aborted.
ENDLESS = SamplingParams(n=1024, max_tokens=None, ignore_eos=True)
SERVICE = "meshserve.v1.GenerateService"


def test_concurrent_requests_match_transformers(client):
    def run(case):
        params = SamplingParams(
            temperature=0, max_tokens=24, ignore_eos=True, logprobs=3, prompt_logprobs=0, **case["sampling"]
        )
        return client.generate({"prompt_token_ids": case["prompt"]}, params)

    with ThreadPoolExecutor(8) as threads:
        assert_matches(list(threads.map(run, CASES)), CASES)


def test_it_answers_as_the_python_api_does_streamed_or_not(client, llm):
    params = SamplingParams(n=3, seed=5, max_tokens=40, top_k=50, stop=[" "], logprobs=2, logit_bias={9: 1.5})
    (local,) = llm.chat(CHAT, params)
    remote = client.generate(CHAT, params)
    pieces = list(client.stream(CHAT, params))
    assert local.prompt_token_ids == remote.prompt_token_ids == pieces[-1].prompt_token_ids
    for ours, theirs in zip(local.outputs, remote.outputs, strict=True):
        for field in ("index", "text", "token_ids", "finish_reason", "stop_reason"):
            assert getattr(ours, field) == getattr(theirs, field)
        assert [list(entry) for entry in ours.logprobs] == [list(entry) for entry in theirs.logprobs]
        streamed = [part for piece in pieces for part in piece.outputs if part.index == ours.index]
        assert "".join(part.text for part in streamed) == ours.text
        assert streamed[-1].finish_reason == ours.finish_reason


def test_zero_differs_from_unset_and_usage_is_counted(channel):
    stub = GenerateServiceStub(channel)
    case = CASES[4]
    sampling = pb.SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
    request = pb.GenerateRequest(prompt_token_ids=case["prompt"], sampling=sampling)
    first = stub.Generate(request)
    second = list(stub.GenerateStream(request))[-1]
    assert first.outputs[0].token_ids[:24] == case["output"]
    assert [len(entry.top) for entry in first.outputs[0].logprobs] == [0] * 156
    assert second.usage == pb.Usage(prompt_tokens=100, completion_tokens=156, cached_tokens=96)
    assert not stub.Generate(pb.GenerateRequest(prompt="a")).outputs[0].logprobs


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "the prompt is empty"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "set only one of prompt and prompt_token_ids"),
        ({"prompt_token_ids": [5] * 300}, "300 tokens"),
        ({"prompt_token_ids": [301]}, "token id 301"),
        ({"prompt": "a", "sampling": {"temperature": math.nan}}, "temperature must be"),
        ({"prompt": "a", "sampling": {"max_tokens": -1}}, "max_tokens must be"),
        ({"prompt": "a", "sampling": {"logit_bias": {9999999: 1}}}, "logit_bias has token id"),
        ({"prompt": "a", "request_id": "x" * 300}, "request_id is longer"),
        ({"messages": [{"content": "a"}]}, "must have a role"),
    ],
)
def test_a_bad_request_is_named_and_the_next_is_served(channel, fields, message):
    stub = GenerateServiceStub(channel)
    for call in (stub.Generate, lambda request: list(stub.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as raised:
            call(pb.GenerateRequest(**fields))
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert message in raised.value.details()
    assert stub.Generate(pb.GenerateRequest(prompt="a", sampling={"max_tokens": 1})).finished


def test_a_cancel_frees_the_pages(client):
    stream = client.stream("hello", ENDLESS)
    next(stream)
    wait_for(lambda: client.model_info().used_pages)
    stream.close()
    wait_until_idle(client)


def test_a_deadline_frees_the_pages(client):
    with pytest.raises(TimeoutError):
        client.generate("hello", ENDLESS, timeout=0.5)
    wait_until_idle(client)


def test_abort_ends_a_call_with_what_it_has(client):
    stream = client.stream("hello", ENDLESS, request_id="mine")
    next(stream)
    assert client.abort("mine")
    *_, last = stream
    assert (last.finished, last.request_id, last.outputs[-1].finish_reason) == (True, "mine", "abort")
    wait_until_idle(client)
    assert not client.abort("mine")


def test_health_reflection_and_model_info(server, channel, client):
    for service in ("", SERVICE):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    reflected = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel)).FindServiceByName(SERVICE)
    assert set(reflected.methods_by_name) >= {"Generate", "GenerateStream", "Embed", "Abort", "GetModelInfo"}
    info = client.model_info()
    assert (info.max_model_len, info.vocab_size, info.eos_token_ids, info.dtype) == (256, 301, [2, 3], "float32")
    assert server.address.startswith("127.0.0.1:")


def test_nothing_compiles_after_the_warm_up(server, client):
    everything = {"top_k": 3, "top_p": 0.5, "min_tokens": 1, "presence_penalty": 1, "logprobs": 1, "prompt_logprobs": 1}
    for options in ({"temperature": 0}, {"n": 3}, {"n": 3, **everything}):
        for length in (1, 20, 70):
            client.generate({"prompt_token_ids": [7] * length}, SamplingParams(max_tokens=3, **options))
    warming, serving = server.log.split("Ready:")
    assert "Compiling jit(decode)" in warming
    assert "Compiling" not in serving


def test_neither_the_client_nor_the_front_end_loads_jax(server):
    script = f"import sys, meshserve; meshserve.Client({server.address!r}).generate('a'); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
    if sys.platform == "linux":
        assert "jaxlib" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "jaxlib" in Path(f"/proc/{server.engine_pid}/maps").read_text()


def test_a_port_in_use_is_named(server, tiny_model):
    second = run_meshserve("serve", tiny_model("llama3"), "--port", 0, "--grpc-port", server.address.split(":")[1])
    assert second.returncode == 1
    assert f"cannot listen on {server.address}" in second.stderr


def test_a_model_that_cannot_start_ends_the_server_with_its_reason(tiny_model):
    failed = run_meshserve("serve", tiny_model("llama3"), "--port", 0, "--grpc-port", 0, "--max-model-len", 999)
    assert failed.returncode == 1
    assert failed.stderr.endswith("while starting: max_model_len is 999, but the model's context is 256 tokens\n")


def test_one_signal_lets_open_requests_finish_and_a_second_ends_them(tiny_model):
    with Server(tiny_model("llama3")) as server, Client(server.address) as client:
        client.wait_until_ready(120)
        stream = client.stream("hello", SamplingParams(n=8, max_tokens=200, ignore_eos=True))
        pieces = [next(stream)]
        endless = client.stream("hello", ENDLESS)
        next(endless)
        server.process.terminate()
        assert sum(len(output.token_ids) for piece in [*pieces, *stream] for output in piece.outputs) == 1600
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(grpc.RpcError, match="the server is stopping"):
            list(endless)
        assert server.wait_for_exit() == 0
    assert "Traceback" not in server.log
    assert "leaked" not in server.log


def test_a_killed_front_end_leaves_no_engine_behind(tiny_model):
    with Server(tiny_model("llama3")) as server:
        server.process.kill()
        assert server.wait_for_exit() == -signal.SIGKILL
