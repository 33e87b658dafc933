"""Everything that needs a GPU, in under 8 minutes, from a bare checkout with no network.

    python scripts/gpu_check.py [CHECK ...]

Each check runs in a process of its own under a time limit, so a hung kernel costs only that check. `--tiny` runs the
same code on the CPU, with the kernels in the interpreter: it shows that the script works, and measures nothing.
"""

import argparse
import dataclasses
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
if "--tiny" in sys.argv:
    # XLA gives a CPU a thread for each core or device, and with only two, the interpreter's warpgroups can deadlock.
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"

import jax
import jax.numpy as jnp
import numpy as np

from meshserve import LLM
from meshserve.kernels_pallas.cases import random_case
from meshserve.kernels_pallas.choice import largest_error, mosaic_kernels
from meshserve.kernels_pallas.fp8.cases import largest_fp8_error, random_fp8_case
from meshserve.kernels_pallas.fp8.product import FP8, Activations
from meshserve.kernels_pallas.fp8.reference import has_fp8_arithmetic
from meshserve.kernels_pallas.grouped.cases import largest_grouped_error, random_grouped_case
from meshserve.kernels_pallas.grouped.reference import XlaGroupedProduct
from meshserve.kernels_pallas.paged import ScoreRule
from meshserve.kernels_pallas.trial import TOLERANCE
from meshserve.serving.bench.offline import benchmark
from meshserve.serving.bench.work import Load
from meshserve.serving.execution.hardware import best_seconds, read_bandwidth
from meshserve.serving.execution.runtime import configure_jax
from tests.references.compare import assert_matches, largest_logprob_error, reference_cases, run_cases, shortened
from tests.tiny_models import write_model

TOTAL_SECONDS = 470
LLAMA_8B_HEADS = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": jnp.bfloat16}
TINY_HEADS = {"heads": 2, "kv_heads": 1, "head_dim": 64, "dtype": jnp.bfloat16}


def kernels(tiny: bool) -> None:
    """The kernels against the reference."""
    own = mosaic_kernels(jax.devices()[0])
    variants = [own]
    if own.card.has_wgmma:
        # Blackwell's pairing of Hopper's copies with Ampere's products also runs here, and tests the latter.
        variants.append(dataclasses.replace(own, card=dataclasses.replace(own.card, capability=(10, 0))))
    problems = [
        (LLAMA_8B_HEADS, {}),
        ({"heads": 9, "kv_heads": 3, "head_dim": 64, "dtype": jnp.float16, "page_size": 32}, {}),
        ({"heads": 4, "kv_heads": 4, "head_dim": 96, "dtype": jnp.bfloat16}, {"window": 300}),
        ({"heads": 8, "kv_heads": 4, "head_dim": 256, "dtype": jnp.float16}, {"window": 1000, "soft_cap": 2.0}),
    ]
    contexts, queries = [9000, 1, 64, 65, 1500, 700, 0], [1, 1, 64, 3, 400, 700, 0]
    if tiny:
        problems, contexts, queries = [(TINY_HEADS, {"window": 30, "soft_cap": 2.0})], [70, 5, 0], [1, 5, 0]

    errors = []
    for shape, options in problems:
        rule = ScoreRule(shape["head_dim"] ** -0.5, **options)
        for step, case in (
            ("decode", random_case(contexts, **shape)),
            ("prefill", random_case(contexts, queries, **shape)),
        ):
            for variant in variants:
                errors.append(largest_error(variant, step, case, rule))
                print(f"{variant.name} {step}, head size {shape['head_dim']} {options or ''}: error {errors[-1]:.1e}")
    assert max(errors) <= TOLERANCE


def kernel_speed(tiny: bool) -> None:
    """Decode against the measured bandwidth, and prefill against cuDNN on unpaged keys."""
    attention, shape = mosaic_kernels(jax.devices()[0]), TINY_HEADS if tiny else LLAMA_8B_HEADS
    rule, timing = ScoreRule(shape["head_dim"] ** -0.5), {"trials": 1} if tiny else {"calls": 50}
    decode, prefill = (jax.jit(step, static_argnums=3) for step in (attention.decode, attention.prefill))
    bandwidth = read_bandwidth()
    print(f"measured memory bandwidth: {bandwidth / 1e9:,.0f} GB/s")

    for contexts in [[32]] if tiny else [[4096] * 64, [131072], [32768] + [256] * 63]:
        case = random_case(contexts, **shape)
        rate = sum(pool.nbytes for pool in case.cache) / best_seconds(decode, *case, rule, **timing)
        print(
            f"decode, {len(contexts)} rows of up to {max(contexts):,} tokens: "
            f"{rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of it"
        )

    length = 16 if tiny else 4096
    case = random_case([length], [length], **shape)
    keys = jax.random.normal(jax.random.key(0), (1, length, shape["kv_heads"], shape["head_dim"]), shape["dtype"])
    peer = "xla" if tiny else "cudnn"
    unpaged = jax.jit(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=peer))
    ours = best_seconds(prefill, *case, rule, **timing)
    print(
        f"prefill, {length:,} tokens: {2 * length**2 * shape['heads'] * shape['head_dim'] / ours / 1e12:,.0f} TFLOP/s"
    )
    print(f"  {best_seconds(unpaged, case.queries[None], keys, keys, **timing) / ours:.0%} of {peer}'s speed")


def fp8(tiny: bool) -> None:
    """FP8 products against exact results, and their speed against XLA's product in bfloat16."""
    from meshserve.kernels_pallas.mosaic import MosaicFp8Product, card_and_interpreter  # Needs JAX 0.11.

    product, dtype = MosaicFp8Product(*card_and_interpreter(jax.devices()[0])), jnp.bfloat16
    ours = jax.jit(product, static_argnums=(3, 4))
    plain = jax.jit(lambda x, weight: x @ weight.T)
    checked, timed = ((128, 256),) * 2 if tiny else ((256, 2688), (13312, 16384))
    weight = jax.random.normal(jax.random.key(0), timed, dtype)
    codes, timing = weight.astype(FP8), {"trials": 1} if tiny else {"calls": 20}

    def scale_shape(shape: tuple[int, int], scales: str) -> tuple[int, int]:
        return (shape[0], 1) if scales == "row" else (shape[0] // 128, shape[1] // 128)

    errors = []
    # A card without FP8 arithmetic widens the weights either way.
    settings = [Activations(), Activations(rounded=False)][: 1 + has_fp8_arithmetic(product.card.capability)]
    for scales, activations, tokens in itertools.product(("row", "block"), settings, [1] if tiny else [1, 2048]):
        case = random_fp8_case(tokens, checked, scale_shape(checked, scales), dtype)
        errors.append(largest_fp8_error(product, case, activations, dtype))
        x, scale = jax.random.normal(jax.random.key(1), (tokens, timed[1]), dtype), jnp.ones(scale_shape(timed, scales))
        seconds = best_seconds(ours, x, codes, scale, activations, dtype, **timing)
        print(
            f"{scales} scales{'' if activations.rounded else ', weights only'}, a batch of {tokens:,}: "
            f"error {errors[-1]:.1e}, {codes.nbytes / seconds / 1e9:,.0f} GB/s, "
            f"{2 * tokens * codes.size / seconds / 1e12:,.0f} TFLOP/s, "
            f"{best_seconds(plain, x, weight, **timing) / seconds:.2f} times bfloat16's speed"
        )
    assert max(errors) <= TOLERANCE


def experts(tiny: bool) -> None:
    """Grouped products against exact results, and their speed against XLA's loop."""
    from meshserve.kernels_pallas.mosaic import MosaicGroupedProduct, card_and_interpreter  # Needs JAX 0.11.

    product, dtype = MosaicGroupedProduct(*card_and_interpreter(jax.devices()[0])), jnp.bfloat16
    outputs, inputs = (128, 256) if tiny else (256, 2688)
    kinds = {"bfloat16": None, "row scales": (outputs, 1), "block scales": (outputs // 128, inputs // 128)}
    errors = []
    for (kind, scale), sizes in itertools.product(kinds.items(), [(1, 0, 2)] if tiny else [(1, 0, 2), (301, 0, 400)]):
        errors.append(largest_grouped_error(product, random_grouped_case(sizes, (outputs, inputs), scale, dtype)))
        print(f"{kind}, groups of {sizes}: error {errors[-1]:.1e}")
    assert max(errors) <= TOLERANCE

    # The experts that a token chooses, and the gate and up weights.
    layers = {"Mixtral-8x7B on 2 cards": (2, (8, 14336, 4096)), "Qwen3-30B-A3B": (8, (128, 1536, 2048))}
    ours, theirs, rng = jax.jit(product), jax.jit(XlaGroupedProduct()), np.random.default_rng(0)
    timing = {"trials": 1} if tiny else {"calls": 10, "trials": 3}
    for name, (chosen, shape) in ({"a tiny layer": (2, (4, outputs, inputs))} if tiny else layers).items():
        weight = jax.random.normal(jax.random.key(0), shape, dtype)
        blocks = jnp.ones((shape[0], shape[1] // 128, shape[2] // 128))
        weights = {"bfloat16": (weight, None), "block scales": (weight.astype(FP8), blocks)}
        for (kind, (weight, scale)), tokens in itertools.product(weights.items(), [1] if tiny else [1, 2048]):
            sizes = np.bincount(rng.random((tokens, shape[0])).argsort()[:, :chosen].ravel(), minlength=shape[0])
            x = jax.random.normal(jax.random.key(1), (tokens * chosen, shape[2]), dtype)
            seconds = [best_seconds(run, x, weight, scale, jnp.asarray(sizes), **timing) for run in (ours, theirs)]
            read, operations = np.count_nonzero(sizes) * weight[0].nbytes, 2 * x.size * shape[1]
            work, unit = (read / 1e9, "GB/s") if tokens == 1 else (operations / 1e12, "TFLOP/s")
            rate, xla_rate = (work / time_taken for time_taken in seconds)
            print(f"{name}, {kind}, a batch of {tokens:,}: {rate:,.0f} {unit}, and XLA {xla_rate:,.0f}")


def answers(tiny: bool) -> None:
    """The engine against transformers' stored outputs for a tiny model."""
    cases = (
        [shortened(case, 2) for case in reference_cases("wide_heads")[1:2]] if tiny else reference_cases("wide_heads")
    )
    small = {"max_num_seqs": 1 if tiny else 2, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 32}
    with tempfile.TemporaryDirectory() as folder:
        write_model("wide_heads", folder)
        with LLM(folder, dtype="float32", **small) as llm:
            assert_matches(run_cases(llm, cases, prompt_logprobs=0), cases)
        print("float32 through XLA: the same tokens, and logprobs within 1e-3")
        with LLM(folder, dtype="float16", attention_backend="pallas", **small) as llm:
            error = max(map(largest_logprob_error, run_cases(llm, cases, prompt_logprobs=0), cases))
        print(f"float16 through the kernels: logprobs within {error:.1e}")
        assert error < 0.05


def one_stream(tiny: bool) -> None:
    """Llama-3.1-8B with random weights, for one request."""
    _bench("latency", Load(1, 4, 2) if tiny else Load(1, 32, 256), tiny)


def many_streams(tiny: bool) -> None:
    """The same model, for a thousand requests at once, or fifty on a card too small to finish those in time."""
    is_large = not tiny and jax.devices()[0].memory_stats()["bytes_limit"] > 50 << 30
    _bench("throughput", Load(2, 4, 2) if tiny else Load(1000 if is_large else 50, 256, 256), tiny)


def _bench(name: str, load: Load, tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_model("wide_heads", folder) if tiny else ROOT / "scripts" / "llama-3.1-8b"
        arguments = {"model": model, "load_format": "dummy", "max_model_len": 256 if tiny else 8192}
        print(benchmark(arguments, {name: load}, trials=1))


# Each with its time limit in seconds.
CHECKS = {
    kernels: 100,
    kernel_speed: 60,
    fp8: 80,
    experts: 80,
    answers: 70,
    one_stream: 120,
    many_streams: TOTAL_SECONDS,
}


def main() -> None:
    by_name = {check.__name__: check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(by_name)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="run on the CPU, at sizes that measure nothing")
    parser.add_argument("--here", action="store_true", help="run in this process, with no time limit")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(by_name):
        parser.error(f"there is no check named {', '.join(unknown)}")
    names = arguments.checks or list(by_name)

    if arguments.here:
        jax.config.update("jax_platforms", "cpu" if arguments.tiny else "cuda")
        configure_jax(devices=1, gpu_memory_utilization=0.9)
        for name in names:
            by_name[name](arguments.tiny)
        return

    deadline, failures = time.monotonic() + TOTAL_SECONDS, []
    print(f"JAX {jax.__version__}" + (", on the CPU: none of these figures is a GPU's" if arguments.tiny else ""))
    for name in names:
        print(f"\n== {name}: {by_name[name].__doc__}", flush=True)
        command = [sys.executable, "-u", __file__, name, "--here", *["--tiny"] * arguments.tiny]
        started, limit = time.monotonic(), TOTAL_SECONDS if arguments.tiny else CHECKS[by_name[name]]
        try:
            subprocess.run(command, check=True, timeout=min(limit, deadline - started))
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            failures.append(f"{name} ({'timed out' if isinstance(error, subprocess.TimeoutExpired) else 'see above'})")
        print(f"== {name} took {time.monotonic() - started:.0f} s", flush=True)
    if failures:
        sys.exit(f"\nFailed: {', '.join(failures)}")
    print("\nEvery check passed.")


if __name__ == "__main__":
    main()
