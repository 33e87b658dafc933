"""A replica that dies is started again, and its requests go on elsewhere."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file

from meshserve import Client, EngineError, SamplingParams, StructuredOutputsParams
from tests.hosts import Job, worker_pids
from tests.scripted_server import PROGRAM, write_scripted_model
from tests.servers import Server, fetch
from tests.waiting import wait_for

TEXT = " ".join(f"word{number}" for number in range(15))
GREEDY = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def fleet(model):
    flags = "-dp", 2, "--enable-sleep-mode"
    with (
        Server(model, *flags, program=PROGRAM, env={"VLLM_SERVER_DEV_MODE": "1"}) as server,
        Client(server.address) as server.client,
    ):
        server.client.wait_until_ready(120)
        yield server


def wait_for_replicas(server, count):
    wait_for(lambda: re.search(rf"replicas_serving{{.*}} {count}", fetch(f"{server.url}/metrics")[1]), seconds=120)


def started_streams(client, prompts, params):
    """Returns a function that reads them to their ends."""
    streams = [client.stream(prompt, own) for prompt, own in zip(prompts, params, strict=True)]
    firsts = list(map(next, streams))
    return lambda: [[first, *stream] for first, stream in zip(firsts, streams, strict=True)]


def text_of(results):
    return "".join(result.outputs[0].text for result in results)


def test_streams_neither_break_nor_repeat_and_their_grammars_hold(fleet):
    wait_for_replicas(fleet, 2)
    digits = StructuredOutputsParams(regex="0{30}1{30}")
    params = [SamplingParams(max_tokens=500, structured_outputs=it) for it in (None, None, digits, digits)]
    finish = started_streams(fleet.client, [f"{number} SLOWLY [[{TEXT}]]" for number in range(4)], params)
    os.kill(worker_pids(fleet)[0], signal.SIGKILL)
    assert list(map(text_of, finish())) == [TEXT, TEXT, *["0" * 30 + "1" * 30] * 2]
    wait_for(lambda: "is serving again" in fleet.log)
    assert re.search(r"was killed by SIGKILL.*started again in 1 s; 1 replica\(s\) go on", fleet.log)


def test_a_request_that_kills_two_replicas_fails_alone(fleet):
    wait_for_replicas(fleet, 2)
    params = SamplingParams(max_tokens=500)
    finish = started_streams(fleet.client, [f"{number} SLOWLY [[{TEXT}]]" for number in range(4)], [params] * 4)
    with pytest.raises(grpc.RpcError, match="two replicas have failed while running this request"):
        fleet.client.generate(f"CRASH [[{TEXT}]]", params)
    assert list(map(text_of, finish())) == [TEXT] * 4
    assert fleet.log.count("exited with status 3") == 2


def test_a_server_sleeps_and_wakes(fleet):
    wait_for_replicas(fleet, 2)
    finish = started_streams(fleet.client, [f"SLOWLY [[{TEXT * 9}]]"], [SamplingParams(max_tokens=2000)])
    assert fetch(f"{fleet.url}/sleep?level=2", b"")[0] == 200
    assert (worker_pids(fleet), finish()[0][-1].outputs[0].finish_reason) == ([], "abort")
    assert json.loads(fetch(f"{fleet.url}/is_sleeping")[1]) == {"is_sleeping": True}
    assert fetch(f"{fleet.url}/health") == (503, '{"phase":"asleep"}')
    status, body = fetch(f"{fleet.url}/v1/completions", {"prompt": "a"})
    assert (status, "call wake_up first" in body) == (503, True)
    assert fetch(f"{fleet.url}/wake_up?tags=weights", b"")[0] == 200
    assert fleet.client.generate("[[Awake]]").outputs[0].text == "Awake"


def test_a_host_that_was_lost_joins_again(model):
    with Job(model, "-dp", 2, program=PROGRAM) as job:
        leader, follower = job.start(0), job.start(1)
        client = job.client()
        follower.process.kill()
        wait_for_replicas(leader, 1)
        job.start(1, "--block-size", 32)
        job.assert_all_fail_with(".*refused while joining: block_size is 32", ranks=[1])
        job.start(1)
        wait_for_replicas(leader, 2)
        with ThreadPoolExecutor(4) as threads:
            assert {it.outputs[0].text for it in threads.map(client.generate, ["SLOWLY [[Back]]"] * 4)} == {"Back"}


@pytest.mark.slow
def test_a_frozen_replicas_samples_end_as_they_would_have(tiny_model, llm):
    params = [GREEDY, SamplingParams(seed=1, max_tokens=200, ignore_eos=True, repetition_penalty=1.3)] * 2
    prompts = ["One", "Two", "Three", "Four"]
    with Server(tiny_model("llama3"), "-dp", 2, "--step-timeout", 4) as server, Client(server.address) as client:
        client.wait_until_ready(120)
        first = server.engine_pid
        finish = started_streams(client, prompts, params)
        os.kill(first, signal.SIGSTOP)
        tokens = [[token for result in results for token in result.outputs[0].token_ids] for results in finish()]
        assert tokens == [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
        wait_for(lambda: "is serving again" in server.log, seconds=120)
        assert first not in worker_pids(server)


@pytest.mark.slow
def test_an_llm_wakes_with_its_updated_weights_or_stays_asleep(open_llm, folder):
    with open_llm(folder, enable_sleep_mode=True, max_num_seqs=1) as llm:
        params = SamplingParams(temperature=0, max_tokens=8)
        before = llm.generate("Hello", params)[0].outputs
        file = folder / "model.safetensors"
        llm.update_weights({name: np.roll(tensor, 1, 0) for name, tensor in load_file(file).items()})
        updated = llm.generate("Hello", params)[0].outputs
        llm.sleep()
        with pytest.raises(EngineError, match="asleep"):
            llm.generate("Hello")
        away = file.rename(folder.parent / "away")
        with pytest.raises(ValueError, match="the model stays asleep"):
            llm.wake_up()
        away.rename(file)
        llm.wake_up()
        assert llm.generate("Hello", params)[0].outputs == updated != before


def test_sleep_needs_its_argument(llm):
    with pytest.raises(ValueError, match="enable_sleep_mode"):
        llm.sleep()
