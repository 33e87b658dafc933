"""The whole engine: its answers, its start and its speed."""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np

from gpu_checks import ROOT, STARTED
from gpu_checks.task import TaskRun
from meshserve import LLM, SamplingParams
from meshserve.serving.cli.bench.offline import run_trial
from meshserve.serving.cli.bench.work import Load
from meshserve.serving.engine import startup
from tests.references.compare import assert_matches, largest_logprob_error, reference_cases, run_cases, shortened
from tests.tiny_models import write_model

_FLOAT16_LOGPROB_ERROR = 0.05
_AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}}
_TINY_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}


def llama_arguments(tiny: bool, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Llama-3.1-8B with random weights."""
    arguments = {"model": ROOT / "scripts" / "llama-3.1-8b", "load_format": "dummy", "skip_tokenizer_init": True}
    if not tiny:
        return arguments | {"max_model_len": 8192, "hf_overrides": overrides}
    small = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 32}
    return arguments | small | {"hf_overrides": _TINY_LLAMA}


def answers(run: TaskRun, backend: str) -> None:
    """Compares a tiny model's outputs with transformers': through XLA in float32, or the kernels in float16."""
    cases = reference_cases("wide_heads")
    cases = [shortened(cases[1], 2)] if run.tiny else cases
    dtype = "float32" if backend == "xla" else "float16"
    small = {"max_num_seqs": 1 if run.tiny else 2, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 32}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(write_model("wide_heads", folder), dtype=dtype, attention_backend=backend, **small) as llm,
    ):
        results = run_cases(llm, cases, prompt_logprobs=0)
        attention = llm._builder.info.attention
    error = max(map(largest_logprob_error, results, cases))
    run.record(remark=f"{dtype} through {attention}, logprobs within {error:.1e}")
    if backend == "xla":
        assert_matches(results, cases)
    elif not error < _FLOAT16_LOGPROB_ERROR:
        raise AssertionError(f"logprobs differ by {error:.3g}")


def start(run: TaskRun) -> None:
    """Starts Llama-3.1-8B. The first start fills the compilation cache for the tasks that follow."""
    with _warm_llama(run):
        pass


def streams(run: TaskRun) -> None:
    """Measures the output rate of one request, and then of a thousand at once."""
    many = Load(2, 4, 2) if run.tiny else Load(1000, 256, 256)
    with _warm_llama(run) as llm:
        rng = np.random.default_rng(0)
        rate = functools.partial(_rate, llm, rng)
        run.record(one_stream=_one_stream_rate(run, llm, rng))
        rate(Load(many.num_prompts * 3 // 5, many.input_len // 4, many.output_len // 8 + 1), range_ratio=0.5, top_p=0.9)
        run.record(many_streams=rate(many, range_ratio=0.5))
        run.record(many_streams_top_p=rate(many, range_ratio=0.5, top_p=0.9))


def awq_stream(run: TaskRun) -> None:
    """Measures the output rate of one request with 4-bit weights, against what `streams` has measured."""
    arguments = llama_arguments(run.tiny)
    arguments["hf_overrides"] = (arguments["hf_overrides"] or {}) | _AWQ
    # A kernel that fails its self-check is then a fault, and not a slow result.
    with LLM(**arguments, four_bit_backend="xla" if run.tiny else "pallas") as llm:
        rate = _one_stream_rate(run, llm, np.random.default_rng(0))
    run.record(remark=f"{rate:,.1f} tokens/s")
    if baseline := run.figures_of("streams").get("one_stream"):
        run.record(awq_stream=rate / baseline)
    else:
        run.record(baseline_remark="not compared with bfloat16, since `streams` has not run")


def _one_stream_rate(run: TaskRun, llm: LLM, rng: np.random.Generator) -> float:
    load = Load(1, 4, 2) if run.tiny else Load(1, 32, 256)
    # A program builds its CUDA graph when it first runs.
    _rate(llm, rng, load._replace(output_len=2))
    return statistics.median(_rate(llm, rng, load) for _ in range(3))


def _rate(llm: LLM, rng: np.random.Generator, load: Load, **options: Any) -> float:
    trial = run_trial(llm, load, rng, **options)
    return trial.output_tokens / trial.seconds


@contextlib.contextmanager
def _warm_llama(run: TaskRun) -> Iterator[LLM]:
    """Started as a server starts it. Records the seconds from the first import to the first token."""
    events: list[str] = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    warm_start = functools.partial(startup.start_runner, warm=True)
    with mock.patch.object(startup, "start_runner", warm_start), LLM(**llama_arguments(run.tiny)) as llm:
        llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        seconds = time.monotonic() - STARTED
        compiled = events.count("/jax/compilation_cache/cache_misses")
        attention = llm._builder.info.attention
        run.record(remark=f"ready in {seconds:.1f} s, with {compiled} programs to compile and {attention} attention")
        if not compiled:
            run.record(ready=seconds)
        yield llm
