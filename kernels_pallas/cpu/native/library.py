"""Loads the compiled kernels, and registers them with XLA."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Container
from pathlib import Path

import jax

PATH = Path(__file__).with_name("_kernels.abi3.so")
_MATMULS = "pack", "unpack_rows", "matmul", "matmul_with_lora", "pack_panels", "four_bit_matmul"
_HANDLERS = *_MATMULS, "attention", "store", "zeros"
# The files that give a container's quota and its period, under cgroups 2 and 1.
_CGROUPS = Path("/sys/fs/cgroup")
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]


def is_built() -> bool:
    return PATH.exists()


@functools.cache
def load() -> str:
    """Starts the kernels' threads, and returns the name of the instruction set that they use on this CPU."""
    library = ctypes.CDLL(str(PATH))
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"meshserve_{name}"))
        jax.ffi.register_ffi_target(f"meshserve_{name}", handler, platform="cpu")
    library.meshserve_start.restype = ctypes.c_char_p
    threads = _setting("MESHSERVE_CPU_THREADS", range(1, 1025), "a whole number from 1 to 1024") or usable_cores()
    vector_bits = _setting("MESHSERVE_CPU_VECTOR_BITS", (128, 256, 512), "128, 256 or 512") or 512
    return library.meshserve_start(threads, vector_bits).decode()


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        # With no quota the files are missing, or say "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroups / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _setting(variable: str, allowed: Container[int], described: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) in allowed):
        raise ValueError(f"{variable} must be {described}, not {text!r}")
    return int(text) if text else None
