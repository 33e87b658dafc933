"""Everything that needs a GPU, in under 8 minutes, from a bare checkout with no network.

    python scripts/gpu_check.py [CHECK ...]

It ends by saying which of the speed targets were met. `sweep` takes as long again, so it runs only when it is named.
Each check runs in a process of its own under a time limit, so a hung kernel costs only that check. `--tiny` runs all
of them on the CPU, with the kernels in the interpreter: it shows that the script works, and measures nothing.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from gpu_checks.targets import Figures, verdicts

TOTAL_SECONDS = 470


class Check(NamedTuple):
    # Of `gpu_checks`. Imported only by the process that runs the check.
    module: str
    limit_seconds: int


# Those that the targets need come first, in case time runs out.
CHECKS = {
    "kernels": Check("attention", 100),
    "kernel_speed": Check("attention", 60),
    "first_start": Check("engine", 180),
    "ready": Check("engine", 70),
    "streams": Check("engine", 150),
    "answers": Check("engine", 70),
    "fp8": Check("products", 80),
    "experts": Check("products", 80),
    "sweep": Check("sweep", TOTAL_SECONDS),
}


def run_here(name: str, tiny: bool) -> Figures:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    os.environ["JAX_PLATFORMS"] = "cpu" if tiny else "cuda"
    if tiny:
        # XLA gives a CPU a thread for each core or device. With only two, the interpreter's warpgroups can deadlock.
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    from meshserve.serving.execution.runtime import configure_jax

    configure_jax(devices=1, gpu_memory_utilization=0.9)
    check = getattr(importlib.import_module(f"gpu_checks.{CHECKS[name].module}"), name)
    print(check.__doc__)
    return check(tiny) or {}


def run_apart(name: str, tiny: bool, seconds: float) -> Figures:
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-u", __file__, name, "--here", "--figures", figures.name, *["--tiny"] * tiny]
        subprocess.run(command, check=True, timeout=seconds)
        return json.load(figures)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--tiny", action="store_true", help="run on the CPU, at sizes that measure nothing")
    parser.add_argument("--here", action="store_true", help="run in this process, with no time limit")
    parser.add_argument("--figures", type=Path, metavar="FILE", help="write the targets' figures there, as JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"there is no check named {', '.join(unknown)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    names, tiny = arguments.checks or [name for name in CHECKS if name != "sweep" or arguments.tiny], arguments.tiny
    figures: Figures = {}
    failures = []
    if arguments.here:
        for name in names:
            figures |= run_here(name, tiny)
    else:
        print(f"JAX {importlib.metadata.version('jax')}" + ", on the CPU: none of these figures is a GPU's" * tiny)
        deadline = time.monotonic() + TOTAL_SECONDS
        for name in names:
            print(f"\n== {name}", flush=True)
            started, limit = time.monotonic(), TOTAL_SECONDS if tiny else CHECKS[name].limit_seconds
            try:
                figures |= run_apart(name, tiny, min(limit, deadline - started))
            except subprocess.TimeoutExpired:
                failures.append(f"{name} (timed out)")
            except subprocess.CalledProcessError:
                failures.append(f"{name} (see above)")
            print(f"== {name} took {time.monotonic() - started:.0f} s", flush=True)
        caveat = ", beside a tiny model's figures on a CPU, which settle none of them" * tiny
        print(f"\n== The targets for Llama-3.1-8B on one H100{caveat}")
        print(verdicts(figures, prefix="(CPU) " * tiny))
        print(f"\nFailed: {', '.join(failures)}" if failures else "\nEvery check ran without a fault.")
    if arguments.figures:
        arguments.figures.write_text(json.dumps(figures))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
