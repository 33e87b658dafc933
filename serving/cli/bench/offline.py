"""Measures the throughput and latency of `LLM` on random prompts."""

import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from meshserve.model.loader.architecture import read_architecture
from meshserve.serving.api.python.llm import LLM
from meshserve.serving.cli.bench.work import Load, least_work
from meshserve.serving.config.engine import EngineConfig
from meshserve.serving.engine.memory.local_devices import describe
from meshserve.serving.engine.memory.plan import choose_placements
from meshserve.serving.engine.worker.hardware import arithmetic_rate, read_bandwidth
from meshserve.serving.protocol.sampling_params import SamplingParams
from meshserve.sharding.mesh import abstract_mesh


class Trial(NamedTuple):
    """The timings of one run of a load."""

    seconds: float
    steps: int
    # Medians over the requests.
    first_token_seconds: float
    seconds_per_token: float
    output_tokens: int


@dataclass(frozen=True)
class Result:
    """One load's median trial. A share is the load's least work a second, over the hardware's measured limit."""

    name: str
    num_prompts: int
    input_len: int
    output_len: int
    seconds: float
    output_tokens_per_second: float
    first_token_ms: float
    ms_per_output_token: float
    bandwidth_share: float
    arithmetic_share: float


@dataclass(frozen=True)
class Report:
    """What `bench` measured. Its fields are the keys of `--json`."""

    model: str
    setup: str
    gigabytes_per_second: float
    gigaflops: float
    peak_resident_gigabytes: float
    results: list[Result]

    def __str__(self) -> str:
        lines = [
            f"{self.model}: {self.setup}",
            f"Measured limits: {self.gigabytes_per_second:,.1f} GB/s, {self.gigaflops:,.0f} GFLOP/s. "
            f"Peak resident memory: {self.peak_resident_gigabytes:.2f} GB.",
            "",
            f"{'':10} {'prompts':>7} {'in':>6} {'out':>6} {'out tok/s':>10} {'first token':>12} {'each token':>11} "
            f"{'bandwidth':>10} {'arithmetic':>11}",
        ]
        lines += [
            f"{r.name:10} {r.num_prompts:7} {r.input_len:6} {r.output_len:6} {r.output_tokens_per_second:10,.1f} "
            f"{r.first_token_ms:9,.0f} ms {r.ms_per_output_token:8.1f} ms "
            f"{r.bandwidth_share:10.0%} {r.arithmetic_share:11.0%}"
            for r in self.results
        ]
        return "\n".join(lines)


def benchmark(engine_arguments: Mapping[str, Any], loads: Mapping[str, Load], trials: int) -> Report:
    """Runs each load once to compile it, and reports the median of the trials after that."""
    rng = np.random.default_rng(0)
    with LLM(**engine_arguments) as llm:
        info = llm._builder.info
        if (longest := max(load.input_len + load.output_len for load in loads.values())) > info.max_model_len:
            raise ValueError(
                f"input and output add up to {longest:,} tokens, over max_model_len of {info.max_model_len:,}"
            )
        medians = {}
        for name, load in loads.items():
            _, *timed = (run_trial(llm, load, rng) for _ in range(1 + trials))
            medians[name] = sorted(timed)[trials // 2]
    peak_resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    # The devices of a CPU mesh share one processor.
    config = EngineConfig.from_arguments(engine_arguments)
    devices = config.nnodes if info.device_kind == "cpu" else config.layout.devices
    folder = config.open_folder(config_only=True)
    architecture = read_architecture(folder, config.quantization)
    (placement,) = choose_placements(
        [abstract_mesh(1)], config, architecture, folder.config, describe(jax.local_devices()[:1])
    )
    declared = architecture.declare(placement)
    bandwidth = devices * read_bandwidth()
    arithmetic = devices * arithmetic_rate(info.dtype)
    results = []
    for name, load in loads.items():
        trial = medians[name]
        work = least_work(declared, load, trial.steps)
        results.append(
            Result(
                name,
                *load,
                seconds=trial.seconds,
                output_tokens_per_second=load.num_prompts * load.output_len / trial.seconds,
                first_token_ms=1000 * trial.first_token_seconds,
                ms_per_output_token=1000 * trial.seconds_per_token,
                bandwidth_share=work.bytes_read / trial.seconds / bandwidth,
                arithmetic_share=work.operations / trial.seconds / arithmetic,
            )
        )
    setup = f"{info.dtype} on {config.layout.devices} x {info.device_kind}, {info.attention} attention"
    return Report(
        str(engine_arguments["model"]), setup, bandwidth / 1e9, arithmetic / 1e9, peak_resident / 1e9, results
    )


def run_trial(
    llm: LLM, load: Load, rng: np.random.Generator, *, range_ratio: float = 0, top_p: float | None = None
) -> Trial:
    """Times one load, on fresh prompts so that the prefix cache cannot help.

    It is greedy unless there is a `top_p`. Lengths vary evenly by up to `range_ratio` either way.
    """

    def varied(length: int) -> list[int]:
        shares = rng.uniform(1 - range_ratio, 1 + range_ratio, load.num_prompts)
        return np.maximum(np.rint(length * shares), 1).astype(int).tolist()

    vocab_size = llm._builder.info.vocab_size
    prompts = [{"prompt_token_ids": rng.integers(vocab_size, size=size).tolist()} for size in varied(load.input_len)]
    sampling: dict[str, Any] = {"temperature": 0} if top_p is None else {"temperature": 1, "top_p": top_p}
    params = [SamplingParams(max_tokens=length, ignore_eos=True, **sampling) for length in varied(load.output_len)]
    tokens: Counter[str] = Counter()
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    steps_before = llm._client.load.steps
    started = time.perf_counter()
    for result in llm.stream(prompts, params):
        last[result.request_id] = time.perf_counter() - started
        first.setdefault(result.request_id, last[result.request_id])
        tokens[result.request_id] += len(result.outputs[0].token_ids)
    return Trial(
        seconds=time.perf_counter() - started,
        steps=llm._client.load.steps - steps_before,
        first_token_seconds=statistics.median(first.values()),
        seconds_per_token=statistics.median((last[key] - first[key]) / max(tokens[key] - 1, 1) for key in first),
        output_tokens=tokens.total(),
    )
