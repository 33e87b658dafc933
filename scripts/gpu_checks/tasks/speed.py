"""The speed of the kernels alone."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpu_checks.task import TaskRun
from gpu_checks.tasks.kernels import (
    FOUR_BIT_KINDS,
    attention_shape,
    four_bit_matmul,
    fp8_matmul,
    grouped_matmul,
    scale_shape,
)
from gpu_checks.tasks.timing import (
    attention_calls,
    compiled_call,
    in_layers,
    layer_count,
    normal,
    time_interleaved,
    timed_cases,
)
from meshserve.kernels_pallas.four_bit.cases import declared_weight, random_weight
from meshserve.kernels_pallas.fp8.interface import FP8, Activations
from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.kernels_pallas.registry import mosaic_attention

_DECODE_BATCHES = {"64 x 4,096": [4096] * 64, "1 x 131,072": [131072], "32,768 + 63 x 256": [32768] + [256] * 63}
# The experts that a token chooses, and the shape of the gate and up weights.
_MIXTURES = {"Mixtral-8x7B on 2 cards": (2, (8, 14336, 4096)), "Qwen3-30B-A3B": (8, (128, 1536, 2048))}
_TIMED_KINDS = "AWQ", "MXFP4", "NVFP4"


def decode(run: TaskRun, fp8_cache: bool) -> None:
    """Times decode attention, as a fraction of the card's measured bandwidth."""
    shape = attention_shape(run.tiny, fp8_cache=fp8_cache)
    batches = {"1 x 32": [32]} if run.tiny else _DECODE_BATCHES
    cases = timed_cases("decode", batches, shape)
    seconds = _medians(run, attention_calls(mosaic_attention(jax.devices()[0]), "decode", shape, cases, run.tiny))

    token_bytes = 2 * shape.kv_heads * shape.head_dim * jnp.dtype(shape.cache_dtype).itemsize * layer_count(run.tiny)
    bandwidth = run.figures_of("card")["bandwidth"]
    fractions = {name: sum(batches[name]) * token_bytes / seconds[name] / bandwidth for name in batches}
    run.record(remark=", ".join(f"{fraction:.0%} of bandwidth for {name}" for name, fraction in fractions.items()))
    if not fp8_cache:
        run.record(decode=next(iter(fractions.values())))


def prefill(run: TaskRun, fp8_cache: bool) -> None:
    """Times prefill attention against cuDNN on unpaged keys."""
    shape = attention_shape(run.tiny, fp8_cache=fp8_cache)
    length = 16 if run.tiny else 4096
    cases = timed_cases("prefill", {"ours": [length]}, shape)
    calls = attention_calls(mosaic_attention(jax.devices()[0]), "prefill", shape, cases, run.tiny)

    heads = shape.heads, shape.kv_heads, shape.kv_heads
    unpaged = [normal(seed, (1, length, count, shape.head_dim), shape.dtype) for seed, count in enumerate(heads)]
    peer = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation="xla" if run.tiny else "cudnn"
    )
    try:
        calls["cuDNN"] = compiled_call(in_layers(peer, run.tiny), *unpaged)
    except Exception as error:  # A machine without cuDNN still has our figure.
        run.record(peer_remark=f"cuDNN could not be timed: {error!s:.200}")
    seconds = _medians(run, calls)

    operations = 2 * length**2 * shape.heads * shape.head_dim * layer_count(run.tiny)
    run.record(remark=", ".join(f"{name} {operations / each / 1e12:,.0f} TFLOP/s" for name, each in seconds.items()))
    if "cuDNN" in seconds and not fp8_cache:
        run.record(prefill=seconds["cuDNN"] / seconds["ours"])


def fp8(run: TaskRun) -> None:
    """Times the FP8 kernels against XLA's matmul in bfloat16, on a layer of Llama-3.1-405B over eight cards."""
    shape = (128, 256) if run.tiny else (13312, 16384)
    weight = normal(0, shape, jnp.bfloat16)
    codes = weight.astype(FP8)
    matmul = fp8_matmul(run.tiny)

    def ours(x: jax.Array, codes: jax.Array, scale: jax.Array) -> jax.Array:
        return matmul(x, codes, scale, Activations(), jnp.bfloat16)

    calls = {}
    for tokens in _token_counts(run):
        x = normal(1, (tokens, shape[1]), jnp.bfloat16)
        calls[tokens, "bfloat16"] = compiled_call(lambda x, weight: x @ weight.T, x, weight)
        for scales in "row", "block":
            calls[tokens, scales] = compiled_call(ours, x, codes, jnp.ones(scale_shape(shape, scales)))
    seconds = _medians(run, calls)
    gains = [
        f"{seconds[tokens, 'bfloat16'] / seconds[tokens, scales]:.2f} with {scales} scales for {tokens:,}"
        for tokens, scales in itertools.product(_token_counts(run), ("row", "block"))
    ]
    run.record(remark=f"times bfloat16's speed: {', '.join(gains)} token(s)")


def four_bit(run: TaskRun) -> None:
    """Times the 4-bit kernel against XLA's matmul in bfloat16, on Llama-3.1-70B's gate and up, which no cache holds."""
    shape = (128, 256) if run.tiny else (57344, 8192)
    weight = normal(0, shape, jnp.bfloat16)
    ours = functools.partial(four_bit_matmul(run.tiny), dtype=jnp.bfloat16)
    # Random weights are as random when they are read as packed.
    packed = {
        kind: jax.device_put(random_weight(declared_weight(*shape, **FOUR_BIT_KINDS[kind]))) for kind in _TIMED_KINDS
    }
    calls = {}
    for tokens in _token_counts(run):
        x = normal(1, (tokens, shape[1]), jnp.bfloat16)
        calls[tokens, "bfloat16"] = compiled_call(lambda x, weight: x @ weight.T, x, weight)
        for kind in _TIMED_KINDS:
            calls[tokens, kind] = compiled_call(ours, x, packed[kind])
    seconds = _medians(run, calls)
    gains = [
        f"{seconds[tokens, 'bfloat16'] / seconds[tokens, kind]:.2f} in {kind} for {tokens:,}"
        for tokens, kind in itertools.product(_token_counts(run), _TIMED_KINDS)
    ]
    run.record(remark=f"times bfloat16's speed: {', '.join(gains)} token(s)")


def experts(run: TaskRun) -> None:
    """Times the grouped kernel against XLA's loop over the experts, in bfloat16."""
    mixtures = {"a tiny layer": (2, (4, 128, 256))} if run.tiny else _MIXTURES
    rng = np.random.default_rng(0)
    calls = {}
    for name, (chosen, shape) in mixtures.items():
        weight = normal(0, shape, jnp.bfloat16)
        for tokens in _token_counts(run):
            choices = rng.random((tokens, shape[0])).argsort()[:, :chosen]
            sizes = jnp.asarray(np.bincount(choices.ravel(), minlength=shape[0]), jnp.int32)
            x = normal(1, (tokens * chosen, shape[2]), jnp.bfloat16)
            for backend, matmul in ("ours", grouped_matmul(run.tiny)), ("XLA", XlaGroupedMatmul()):
                calls[name, tokens, backend] = compiled_call(matmul, x, weight, None, sizes)
    seconds = _medians(run, calls)
    gains = [
        f"{seconds[name, tokens, 'XLA'] / seconds[name, tokens, 'ours']:.2f} on {name} for {tokens:,}"
        for name, tokens in itertools.product(mixtures, _token_counts(run))
    ]
    run.record(remark=f"times XLA's speed: {', '.join(gains)} token(s)")


def _token_counts(run: TaskRun) -> list[int]:
    return [1] if run.tiny else [1, 2048]


def _medians(run: TaskRun, calls: Mapping[Any, Callable[[], Any]]) -> dict[Any, float]:
    seconds = {name: statistics.median(trials) for name, trials in time_interleaved(run, calls).items()}
    run.record(seconds={str(name): each for name, each in seconds.items()})
    return seconds
