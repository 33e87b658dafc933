"""Compares one stream's speed in int4 with the model's in 16 bits, and with llama.cpp's in Q4_0.

    scripts/run python scripts/compare_four_bit.py MODEL --llama-bench PATH --gguf MODEL-Q4_0.gguf

They take turns. Ours is timed through `LLM.generate`, with sampling and text, and llama.cpp's without either.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from meshserve import LLM, SamplingParams
from meshserve.serving.cli.conversion import convert
from meshserve.serving.config.engine import EngineConfig

TOKENS = 128
OURS = "meshserve, int4"


def our_rate(llm: LLM) -> float:
    started = time.perf_counter()
    llm.generate(
        {"prompt_token_ids": [1]}, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True), use_tqdm=False
    )
    return TOKENS / (time.perf_counter() - started)


def their_rate(program: str, gguf: str) -> float:
    threads = len(os.sched_getaffinity(0))
    command = [program, "-m", gguf, *f"-p 0 -n {TOKENS} -t {threads} -r 1 -o json".split()]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-bench", required=True, metavar="PATH")
    parser.add_argument("--gguf", required=True, metavar="FILE")
    parser.add_argument("--trials", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        convert(EngineConfig(model=arguments.model), Path(folder, "int4"), overwrite=False, quantize="int4")
        measures = {
            OURS: functools.partial(our_rate, LLM(Path(folder, "int4"))),
            "meshserve, 16 bits": functools.partial(our_rate, LLM(arguments.model)),
            "llama.cpp, Q4_0": functools.partial(their_rate, arguments.llama_bench, arguments.gguf),
        }
    _, *trials = ({name: measure() for name, measure in measures.items()} for _ in range(1 + arguments.trials))
    for name in measures:
        rate = statistics.median(trial[name] for trial in trials)
        ratios = [trial[OURS] / trial[name] for trial in trials]
        ours = f"; int4 is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:20}{rate:6.1f} tokens/s{ours * (name != OURS)}")


if __name__ == "__main__":
    main()
