"""Weights that are stored in panels: half a tile's outputs, with all that a step needs of them in one piece."""

import math
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from meshserve.kernels_pallas.mosaic.matmul.plan import BLOCK, HALF_BLOCK
from meshserve.kernels_pallas.mosaic.rows import READ_ONLY
from meshserve.kernels_pallas.mosaic.spec import Ref

# A weight's arrays, each of them [panels, lines, width]. Every step takes an equal share of the lines.
Panels = tuple[Ref, ...]

PANEL_OUTPUTS = HALF_BLOCK
TILE_PANELS = BLOCK // PANEL_OUTPUTS
THREADS = 128  # Of a warpgroup.

_COPY_BYTES = 16
_GLOBAL_SPACE = 1


def copy_panels(source: Ref, target: Ref) -> None:
    """Starts one group of cp.async copies. Pallas's own cannot move fewer than 512 bytes, or skip between panels.

    It does not sync the warpgroup first.
    """
    panel_bytes = math.prod(target.shape[1:]) * target.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, plgpu.RefType()))
    def copy(_: Any, source: ir.Value, target: ir.Value) -> None:
        i32 = ir.IntegerType.get_signless(32)
        own = arith.muli(mgpu.thread_idx(), mgpu.c(_COPY_BYTES, i32))
        for start in range(0, panel_bytes, THREADS * _COPY_BYTES):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, own, mgpu.c(panel_bytes - start, i32))):
                for panel in range(TILE_PANELS):
                    generic = address_in(source, panel, start, own)
                    address = llvm.addrspacecast(ir.Type.parse(f"!llvm.ptr<{_GLOBAL_SPACE}>"), generic)
                    into = address_in(target, panel, start, own)
                    nvvm.cp_async_shared_global(into, address, _COPY_BYTES, nvvm.LoadCacheModifierKind.CG)
        nvvm.cp_async_commit_group()

    copy(source, target)


def address_in(panels: ir.Value, panel: int, start: int, own: ir.Value) -> ir.Value:
    """The address that is `start` bytes into a panel, and then as many as this thread's `own`."""
    panels_type = ir.MemRefType(panels.type)
    (stride, *_), _ = panels_type.get_strides_and_offset()
    first = panel * stride * mgpu.utils.bytewidth(panels_type.element_type) + start
    byte = ir.IntegerType.get_signless(8)
    return mgpu.utils.getelementptr(mgpu.utils.getelementptr(mgpu.utils.memref_ptr(panels), [own], byte), [first], byte)
