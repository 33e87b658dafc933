"""Every operation that has kernels, with its backends in the order of preference. `KernelSelfCheck` selects one."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from meshserve.kernels_pallas.attention.interface import PagedAttention
from meshserve.kernels_pallas.attention.xla_gpu import xla_attention
from meshserve.kernels_pallas.cpu.fp8 import CpuFp8Matmul
from meshserve.kernels_pallas.cpu.native import library
from meshserve.kernels_pallas.cpu.native.attention import NativeAttention
from meshserve.kernels_pallas.cpu.native.four_bit import NativeFourBitMatmul
from meshserve.kernels_pallas.cpu.native.matmul import NativeMatmul
from meshserve.kernels_pallas.delta.interface import DeltaRule
from meshserve.kernels_pallas.delta.reference import XlaDeltaRule
from meshserve.kernels_pallas.four_bit.interface import FourBitMatmul
from meshserve.kernels_pallas.four_bit.reference import XlaFourBitMatmul
from meshserve.kernels_pallas.fp8.interface import Fp8Matmul
from meshserve.kernels_pallas.fp8.reference import XlaFp8Matmul, has_fp8_arithmetic
from meshserve.kernels_pallas.grouped.interface import GroupedMatmul
from meshserve.kernels_pallas.grouped.reference import XlaGroupedMatmul
from meshserve.kernels_pallas.packed_matmul import PackedMatmul
from meshserve.kernels_pallas.self_check.attention import (
    AttentionShape,
    decode_checks,
    prefill_checks,
    store_and_decode_checks,
    store_checks,
)
from meshserve.kernels_pallas.self_check.backend import Backend, Checks, Operation, Unusable
from meshserve.kernels_pallas.self_check.delta import DeltaShape, delta_checks
from meshserve.kernels_pallas.self_check.four_bit import FourBitShape, checked_native_shape, four_bit_checks
from meshserve.kernels_pallas.self_check.matmul import Fp8Shape, GroupedShape, fp8_checks, grouped_checks
from meshserve.kernels_pallas.self_check.native import (
    checked_attention_shape,
    native_attention_checks,
    native_store_checks,
    packed_matmul_checks,
)
from meshserve.kernels_pallas.self_check.skinny_matmul import SkinnyShape, skinny_checks
from meshserve.kernels_pallas.skinny_matmul import SkinnyMatmul
from meshserve.kernels_pallas.tuning_table import tuning_for

if TYPE_CHECKING:
    from meshserve.kernels_pallas.mosaic import MosaicAttention, MosaicDeltaRule


def mosaic_attention(device: jax.Device, **fields: Any) -> "MosaicAttention":
    """The attention kernels for a device. On a CPU they are Hopper's, in the interpreter."""
    mosaic = _mosaic()
    return mosaic.MosaicAttention(*mosaic.card_and_interpreter(device), **fields)


def _attention_backend(device: jax.Device, *, fused: bool, stores: bool) -> "MosaicAttention":
    if fused and device.platform == "cpu":
        raise Unusable("the interpreter has no atomics")
    if fused and not tuning_for(device.device_kind).fused_decode:
        raise Unusable("the tuning table prefers the unfused kernels")
    return mosaic_attention(device, fused=fused, stores=stores)


def mosaic_delta_rule(device: jax.Device) -> "MosaicDeltaRule":
    """The delta rule's kernel for a device. On a CPU it runs in the interpreter."""
    mosaic = _mosaic()
    card, interpret = mosaic.card_and_interpreter(device)
    return mosaic.MosaicDeltaRule(card=card, interpret=interpret)


def mosaic_fp8_matmul(device: jax.Device) -> Fp8Matmul:
    card = _card(device)
    return _mosaic().MosaicFp8Matmul(card)


def mosaic_grouped_matmul(device: jax.Device) -> GroupedMatmul:
    card = _card(device)
    return _mosaic().MosaicGroupedMatmul(card)


def mosaic_four_bit_matmul(device: jax.Device) -> FourBitMatmul:
    card = _card(device)
    return _mosaic().MosaicFourBitMatmul(card)


def mosaic_skinny_matmul(device: jax.Device) -> SkinnyMatmul:
    card = _card(device)
    if not (most_rows := tuning_for(device.device_kind).skinny_matmul_rows):
        raise Unusable("the tuning table does not ask for a kernel")
    return _mosaic().MosaicSkinnyMatmul(card, most_rows)


def native_attention(device: jax.Device) -> NativeAttention:
    return NativeAttention(_load_native(device))


def native_matmul(device: jax.Device) -> NativeMatmul:
    return NativeMatmul(_load_native(device))


def native_four_bit_matmul(device: jax.Device) -> NativeFourBitMatmul:
    return NativeFourBitMatmul(_load_native(device))


def _load_native(device: jax.Device) -> str:
    """Loads the native kernels, and returns their name."""
    if device.platform != "cpu":
        raise Unusable("the device is not a CPU")
    if not library.is_built():
        raise Unusable(
            "the native CPU kernels were not built; for twice the speed, install again with a C++20 compiler"
        )
    return f"native ({library.load()})"


def _card(device: jax.Device) -> Any:
    if device.platform == "cpu":
        raise Unusable("the device is a CPU")
    return _mosaic().Card.of(device)


def _mosaic() -> ModuleType:
    if jax.__version_info__ < (0, 11):
        raise Unusable(f"the kernels need JAX 0.11 or later (and so Python 3.12), and this is JAX {jax.__version__}")
    return importlib.import_module("meshserve.kernels_pallas.mosaic")


def _xla_fp8_matmul(device: jax.Device) -> Fp8Matmul:
    if device.platform == "cpu":
        return CpuFp8Matmul()
    major, minor = map(int, device.compute_capability.split("."))
    return XlaFp8Matmul(has_fp8_arithmetic((major, minor)))


_STORE: dict[str, Checks] = {"store": store_checks}
_STORE_AND_DECODE: dict[str, Checks] = {"store-and-decode": store_and_decode_checks}
# Prefill gives its rows of one token to the decode kernel, so it differs too.
_FUSED: dict[str, Checks] = {"fused decode": decode_checks, "fused prefill": prefill_checks}
_UNFUSED: dict[str, Checks] = {"decode": decode_checks, "prefill": prefill_checks}
_NATIVE: dict[str, Checks] = {"native store": native_store_checks, "native attention": native_attention_checks}
_NO_STORE = "with rope and cache writes in XLA"

ATTENTION = Operation[PagedAttention, AttentionShape](
    name="Attention",
    setting="attention_backend",
    backends=(
        Backend(_attention_backend, _STORE | _FUSED | _STORE_AND_DECODE, {"fused": True, "stores": True}),
        Backend(_attention_backend, _STORE | _UNFUSED, {"fused": False, "stores": True}),
        Backend(_attention_backend, _FUSED, {"fused": True, "stores": False}, _NO_STORE),
        Backend(_attention_backend, _UNFUSED, {"fused": False, "stores": False}, _NO_STORE),
        Backend(native_attention, _NATIVE, kind="native", checked_shape=checked_attention_shape),
    ),
    fallback=lambda device: xla_attention(device.platform),
    unsupported=lambda kernels, s: kernels.unsupported(s.head_dim, s.dtype, s.page_size, s.cache_dtype, s.params),
)

DELTA_RULE = Operation[DeltaRule, DeltaShape](
    name="Linear attention",
    setting="attention_backend",
    backends=(Backend(mosaic_delta_rule, {"delta rule": delta_checks}),),
    fallback=lambda device: XlaDeltaRule(on_gpu=device.platform != "cpu"),
    unsupported=lambda kernel, s: kernel.unsupported(s.key_dim, s.value_dim),
)

FP8_MATMUL = Operation[Fp8Matmul, Fp8Shape](
    name="FP8 matmuls",
    setting="fp8_backend",
    backends=(Backend(mosaic_fp8_matmul, {"FP8 matmul": fp8_checks}),),
    fallback=_xla_fp8_matmul,
    unsupported=lambda kernels, s: kernels.left_to_xla(s.weight, s.scale, s.activations, s.dtype),
)

GROUPED_MATMUL = Operation[GroupedMatmul, GroupedShape](
    name="Experts",
    setting="expert_backend",
    backends=(Backend(mosaic_grouped_matmul, {"grouped matmul": grouped_checks}),),
    fallback=lambda _: XlaGroupedMatmul(),
    unsupported=lambda kernels, s: kernels.left_to_xla(s.weight, s.scale, s.dtype),
)

FOUR_BIT_MATMUL = Operation[FourBitMatmul, FourBitShape](
    name="4-bit matmuls",
    setting="four_bit_backend",
    backends=(
        Backend(mosaic_four_bit_matmul, {"4-bit matmul": four_bit_checks}),
        Backend(
            native_four_bit_matmul,
            {"native 4-bit matmul": four_bit_checks},
            kind="native",
            checked_shape=checked_native_shape,
        ),
    ),
    fallback=lambda _: XlaFourBitMatmul(),
    unsupported=lambda kernels, s: kernels.left_to_xla(s.weight, s.experts or 1, s.dtype),
)

# One build serves all sizes, so it is checked once for each dtype of weight.
PACKED_MATMUL = Operation[PackedMatmul | None, np.dtype](
    name="Matmuls",
    setting="matmul_backend",
    backends=(Backend(native_matmul, {"native matmul": packed_matmul_checks}, kind="native"),),
    # Each layer then keeps its weight as it is, and its own matmul.
    fallback=lambda _: None,
    unsupported=lambda *_: None,
)

SKINNY_MATMUL = Operation[SkinnyMatmul | None, SkinnyShape](
    name="Skinny matmuls",
    setting="the tuning table's skinny_matmul_rows",
    backends=(Backend(mosaic_skinny_matmul, {"skinny matmul": skinny_checks}),),
    # A linear layer with no kernel multiplies in XLA.
    fallback=lambda _: None,
    unsupported=lambda kernel, s: kernel.left_to_xla(s.weight, s.dtype),
)
