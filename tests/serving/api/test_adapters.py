"""Adapters chosen by `model`, over both protocols."""

import openai
import pytest

from meshserve import Client, SamplingParams
from tests.hosts import ONE_ROW, Job
from tests.references.compare import assert_matches, prompt_of, reference_cases
from tests.references.tuning import ADAPTERS
from tests.servers import Server, fetch, run_meshserve

FLAGS = "--enable-lora", "--max-lora-rank", 8, *ONE_ROW, "--served-model-name", "tiny", "--lora-modules"
MODULES = f"plain={ADAPTERS / 'plain'}", f'{{"name": "uneven", "path": "{ADAPTERS / "uneven"}"}}'
CASES = {name: reference_cases(f"adapters/{name}")[1] for name in ("plain", "uneven")}
CASES["tiny"] = reference_cases("llama3")[1]


def assert_each_matches(client):
    for name, case in CASES.items():
        params = SamplingParams(temperature=0, ignore_eos=True, logprobs=3, max_tokens=len(case["output"]))
        assert_matches([client.generate(prompt_of(case), params, model=name)], [case])


def assert_adapters_come_and_go(server, client):
    def load(name, folder, **fields):
        return fetch(f"{server.url}/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields})

    def logprob(name):
        return (
            client.generate("Hello", SamplingParams(temperature=0, logprobs=0), model=name)
            .outputs[0]
            .cumulative_logprob
        )

    assert load("new", ADAPTERS / "plain")[0] == 200
    assert logprob("new") == logprob("plain")
    for name, folder in [("new", "uneven"), ("tiny", "uneven"), ("other", "fused"), ("other", "missing")]:
        assert load(name, ADAPTERS / folder)[0] == 400
    assert load("new", ADAPTERS / "uneven", load_inplace=True)[0] == 200
    assert logprob("new") == logprob("uneven")

    stream = client.stream("Hello", SamplingParams(n=500, max_tokens=100, ignore_eos=True), model="plain")
    next(stream)
    assert (
        'max_lora="1",running_lora_adapters="plain",waiting_lora_adapters="plain"' in fetch(f"{server.url}/metrics")[1]
    )
    stream.close()
    assert [fetch(f"{server.url}/v1/unload_lora_adapter", {"lora_name": "new"})[0] for _ in range(2)] == [200, 404]
    assert client.model_info().adapters == ["plain", "uneven"]


def test_both_protocols(tiny_model):
    with (
        Server(
            tiny_model("llama3"),
            *FLAGS,
            *MODULES,
            env={"JAX_LOG_COMPILES": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"},
        ) as server,
        Client(server.address) as client,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as api,
    ):
        client.wait_until_ready(120)
        assert client.model_info().adapters == ["plain", "uneven"]
        assert [(m.id, m.parent) for m in api.models.list()] == [("tiny", None), ("plain", "tiny"), ("uneven", "tiny")]
        assert_each_matches(client)
        for name, case in CASES.items():
            more = {"ignore_eos": True, "return_token_ids": True}
            reply = api.completions.create(
                model=name, prompt=case["prompt"], temperature=0, max_tokens=9, extra_body=more
            )
            assert (reply.model, reply.choices[0].token_ids) == (name, case["output"][:9])

        with pytest.raises(ValueError, match="'other' does not exist; this server has tiny, plain, uneven"):
            client.generate("Hello", model="other")
        with pytest.raises(openai.NotFoundError):
            api.completions.create(model="other", prompt="Hello")
        assert_adapters_come_and_go(server, client)
        assert "Compiling" not in server.log.partition("Ready:")[2]


@pytest.mark.slow
def test_followers_get_adapters_from_the_leader(tiny_model):
    with Job(tiny_model("llama3"), "-tp", 2) as job:
        job.start(1, *FLAGS[:-1])
        job.start(0, *FLAGS, *MODULES)
        assert_each_matches(job.client())


def test_a_rank_that_is_too_high_is_refused_before_the_engine_starts(tiny_model):
    run = run_meshserve(
        "serve", tiny_model("llama3"), "--enable-lora", "--max-lora-rank", "1", "--lora-modules", MODULES[0]
    )
    (line,) = run.stderr.splitlines()
    assert "but max_lora_rank is 1" in line


@pytest.mark.slow
def test_an_adapter_that_does_not_fit_is_refused_before_the_weights_load(tiny_model):
    server = Server(tiny_model("llama3"), *FLAGS, f"fused={ADAPTERS / 'fused'}")
    with server:
        assert server.wait_for_exit() == 1
    assert "error: adapter 'fused' cannot be used" in server.log.splitlines()[-1]
    assert "Loaded" not in server.log
