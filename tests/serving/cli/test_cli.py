import json

import numpy as np
import pytest

from meshserve import SamplingParams
from meshserve.model.checkpoints.folder import ModelFolder
from meshserve.model.layers.weight import Placement
from meshserve.model.loader.architecture import read_architecture
from meshserve.serving.cli.bench.work import Load, least_work
from meshserve.serving.cli.commands.generate import print_answer
from meshserve.serving.cli.parser import parse
from meshserve.sharding.mesh import abstract_mesh
from tests.servers import run_meshserve
from tests.tiny_models import CONFIGS, random_tensors

GREEDY = SamplingParams(temperature=0, max_tokens=12)
# Those of the `llm` fixture, so that compiled programs are shared.
SHARED_SIZES = "--max-num-seqs", 4, "--max-num-batched-tokens", 32


def run_in_process(*words):
    arguments = parse(list(map(str, words)))
    arguments.run(arguments)


def test_help_imports_neither_jax_nor_a_server_library():
    done = run_meshserve("--help", prelude="import atexit, sys; atexit.register(lambda: print(*sys.modules))")
    assert "Answer one prompt" in done.stdout
    assert not {"jax", "transformers", "fastapi", "grpc", "aiohttp"} & set(done.stdout.split())


def test_generate_answers_as_a_chat(llm, capsys):
    print_answer(llm, "hello", GREEDY, raw=False)
    printed = capsys.readouterr().out
    assert printed == llm.chat([{"role": "user", "content": "hello"}], GREEDY)[0].outputs[0].text + "\n"


def test_generate_continues_standard_input_on_a_mesh_of_its_own_making(tiny_model, llm, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    flags = "--raw", "--max-tokens", 12, "-tp", 2, *SHARED_SIZES
    done = run_meshserve("generate", tiny_model("llama3"), "-", *flags, input="hello")
    assert done.stdout == llm.generate("hello", GREEDY)[0].outputs[0].text + "\n"
    assert "on 2 x cpu" in done.stderr
    assert "Attention: native" in done.stderr


def test_an_error_gets_one_line():
    done = run_meshserve("generate", "./no/such/folder", "hello")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("meshserve: error: ./no/such/folder is not a folder")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "./any/model", "hello", "--temperature", "nan"], "temperature must be"),
        (["generate", "./any/model", ""], "the prompt is empty"),
        (["serve", "./any/model", "--grpc-port", "70000"], "--grpc-port must be"),
        (["bench", "./any/model", "--num-iters", "0"], "--num-iters must be"),
    ],
)
def test_a_bad_value_is_refused_before_the_model_is_opened(words, message):
    with pytest.raises(ValueError, match=message):
        run_in_process(*words)


def test_bench_reports_both_loads(tiny_model, capsys):
    flags = "--input-len", 8, "--output-len", 4, "--num-iters", 1, "--json", *SHARED_SIZES
    run_in_process("bench", tiny_model("llama3"), *flags)
    report = json.loads(capsys.readouterr().out)
    assert [(result["name"], result["num_prompts"]) for result in report["results"]] == [
        ("throughput", 32),
        ("latency", 1),
    ]
    for result in report["results"]:
        assert result["output_tokens_per_second"] == pytest.approx(result["num_prompts"] * 4 / result["seconds"])
        assert min(result["bandwidth_share"], result["arithmetic_share"]) > 0


def test_the_work_of_one_token_is_one_pass_over_the_matrices(tiny_model):
    architecture = read_architecture(ModelFolder(str(tiny_model("llama3"))))
    model = architecture.declare(Placement(abstract_mesh(1), np.dtype("float32")))
    tensors = random_tensors(CONFIGS["llama3"])
    parameters = sum(tensor.size for tensor in tensors.values() if tensor.ndim == 2)
    norms = sum(tensor.size for name, tensor in tensors.items() if "norm" in name)
    attention_to_itself = 2 * 2 * 72
    assert least_work(model, Load(1, 1, 1), 1) == (4 * (parameters + norms), 2 * (parameters + attention_to_itself))
