"""Runs `meshserve bench` and then transformers' batched `generate` on the same loads, in float32 on the CPU.

    python scripts/compare_transformers.py --torch-python PATH

PATH is the interpreter of a separate environment that has torch and transformers. Keep the machine otherwise idle.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

TRIALS = 3


def transformers_seconds(model_name: str, loads: list[list[int]]) -> list[float]:
    """The median time of each load, after one run to warm up. Runs in the torch environment."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

    def trial(num_prompts: int, input_len: int, output_len: int) -> float:
        prompts = torch.randint(model.config.vocab_size, (num_prompts, input_len))
        started = time.perf_counter()
        with torch.inference_mode():
            tokens = model.generate(
                prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=output_len,
                do_sample=False, eos_token_id=None, pad_token_id=0,
            )  # fmt: skip
        assert tokens.shape == (num_prompts, input_len + output_len)
        return time.perf_counter() - started

    return [statistics.median([trial(*load) for _ in range(1 + TRIALS)][1:]) for load in loads]


def json_from(*command: str) -> dict:
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--torch-python", metavar="PATH")
    role.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        print(json.dumps({"seconds": transformers_seconds(arguments.model, arguments.as_peer)}))
        return

    bench = "-m", "meshserve.serving.cli", "bench", arguments.model, "--dtype", "float32", "--num-iters", str(TRIALS)
    ours = json_from(sys.executable, *bench, "--json")
    loads = [[result[key] for key in ("num_prompts", "input_len", "output_len")] for result in ours["results"]]
    peer = json_from(arguments.torch_python, __file__, "--model", arguments.model, "--as-peer", json.dumps(loads))

    print(f"\n{ours['setup']}; measured {ours['gigabytes_per_second']:.1f} GB/s and {ours['gigaflops']:.0f} GFLOP/s")
    print(f"meshserve's peak resident memory: {ours['peak_resident_gigabytes']:.2f} GB\n")
    print("| Load | meshserve | transformers | Ratio | Share of bandwidth | Share of arithmetic |\n" + "|---" * 6 + "|")
    for (prompts, input_len, output_len), result, seconds in zip(loads, ours["results"], peer["seconds"], strict=True):
        print(
            f"| {prompts} x ({input_len} in, {output_len} out) | {result['output_tokens_per_second']:.1f} "
            f"| {prompts * output_len / seconds:.1f} | {seconds / result['seconds']:.2f}x "
            f"| {result['bandwidth_share']:.0%} | {result['arithmetic_share']:.0%} |"
        )


if __name__ == "__main__":
    main()
