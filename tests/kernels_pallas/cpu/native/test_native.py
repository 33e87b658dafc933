"""The native CPU kernels, with each instruction set and under sanitizers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

from meshserve.kernels_pallas.cpu.native import library
from meshserve.kernels_pallas.cpu.native.matmul import NativeMatmul

ROOT = Path(__file__).parents[4]
MATMUL = NativeMatmul("native")
NAMES = {512: "AVX-512", 256: "AVX2"}
SANITIZERS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def run_odd_sizes(bits, *arguments, **variables):
    command = sys.executable, "-m", "tests.kernels_pallas.cpu.native.odd_sizes", *arguments
    # More threads than cores, so that some are preempted in the middle of a task.
    variables |= {"MESHSERVE_CPU_VECTOR_BITS": str(bits), "MESHSERVE_CPU_THREADS": "5"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.strip() not in [name for width, name in NAMES.items() if width > bits]


@pytest.mark.parametrize("bits", [512, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (256, 128))])
def test_odd_sizes(bits):
    run_odd_sizes(bits)


@pytest.mark.slow
def test_odd_sizes_under_sanitizers(tmp_path):
    def compile_one(source):
        flags = "-std=c++20", "-O1", "-fPIC", "-isystem", Path(jaxlib.__file__).parent / "include"
        subprocess.run(["g++", *flags, *SANITIZERS, "-c", source], cwd=tmp_path, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, library.PATH.with_name("csrc").glob("*.cc")))
    subprocess.run(["g++", "-shared", *SANITIZERS, *tmp_path.glob("*.o"), "-o", tmp_path / "kernels.so"], check=True)
    # AddressSanitizer must come first, and must find the C++ runtime as it starts.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    for bits in 512, 256, 128:
        run_odd_sizes(bits, tmp_path / "kernels.so", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


@pytest.fixture
def weight():
    library.load()
    return np.random.default_rng(0).normal(size=(70, 9)).astype(jnp.bfloat16)


def test_rows_are_read_back_from_a_packed_weight_and_other_ids_give_zeros(weight):
    rows = MATMUL.lookup(MATMUL.pack(weight, 1), None, np.array([0, 33, 69, 70, -1], np.int32))
    np.testing.assert_array_equal(rows, np.pad(weight[[0, 33, 69]].astype(np.float32), ((0, 2), (0, 0))))


def test_only_rows_of_zeros_count_as_padding(weight):
    x = np.zeros((6, 9), np.float32)
    x[1] = 1
    x[3, -1] = 2
    y = MATMUL.dense(x, MATMUL.pack(weight, 1), dtype=jnp.float32)
    np.testing.assert_allclose(y, x @ weight.astype(np.float32).T, atol=1e-6)


def test_the_derivative_is_the_plain_matmuls(weight):
    x = np.random.default_rng(1).normal(size=(5, 9)).astype(np.float32)
    packed = MATMUL.pack(weight, 1)
    native = jax.grad(lambda x: jnp.sin(MATMUL.dense(x, packed, dtype=jnp.float32)).sum())(x)
    np.testing.assert_allclose(native, jax.grad(lambda x: jnp.sin(x @ weight.astype(np.float32).T).sum())(x), atol=1e-4)


@pytest.mark.parametrize("text", ["0", "two", "-1", "1.5"])
def test_a_bad_count_of_threads_is_refused_by_name(text, monkeypatch):
    monkeypatch.setenv("MESHSERVE_CPU_THREADS", text)
    with pytest.raises(ValueError, match=f"MESHSERVE_CPU_THREADS must be a whole number from 1 to 1024, not '{text}'"):
        library.load.__wrapped__()


def test_a_width_of_vectors_that_no_cpu_has_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("MESHSERVE_CPU_VECTOR_BITS", "3")
    with pytest.raises(ValueError, match="MESHSERVE_CPU_VECTOR_BITS must be 128, 256 or 512, not '3'"):
        library.load.__wrapped__()


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 96),
        ({"cpu.max": "max 100000"}, 96),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_a_containers_quota_limits_the_threads(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert library.usable_cores(tmp_path) == cores
