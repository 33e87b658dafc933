// The vector kernels for what every 64-bit CPU has: registers of 4 floats, 32 of them with NEON and 16 with SSE2.
#include "target.h"

namespace meshserve {
namespace {

constexpr int kLanes = 4;
#ifdef __aarch64__
constexpr char kName[] = "NEON";
constexpr int kTileRows = 12;
#else
constexpr char kName[] = "128-bit vectors";
constexpr int kTileRows = 6;
#endif
#include "vectors.inc"

ALWAYS_INLINE Words Extend(Halves bits) { return Words(__builtin_convertvector(bits, Ints)); }

ALWAYS_INLINE Floats FromFloat16(Halves bits) {
#ifdef __aarch64__
  using Float16s = __fp16 __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(Float16s(bits), Floats);
#else
  const Ints words = __builtin_convertvector(bits, Ints);
  const Ints low = words & 0x7fff;
  const Floats subnormal = __builtin_convertvector(low, Floats) * Float16::kStep;
  const Floats magnitude = low < 0x400 ? subnormal : Floats((low << Float16::kShift) + int32_t{Float16::kRebias});
  return words < 0 ? -magnitude : magnitude;
#endif
}

ALWAYS_INLINE Ints ExtendSigned(Bytes bytes) { return __builtin_convertvector(bytes, Ints); }

template <bool IsFp4>
ALWAYS_INLINE Floats FromCode(Words bits) {
  if constexpr (!IsFp4) return __builtin_convertvector(Ints(bits & 15) - 8, Floats);
  // From 2 on, the three bits are a float's lowest of exponent and highest of mantissa.
  const Ints low = Ints(bits & 7);
  const Floats magnitude = low < 2 ? __builtin_convertvector(low, Floats) * 0.5f : Floats((low + 252) << 22);
  return Floats(Words(magnitude) | (bits & 8) << 28);
}

bool HasDotPairs() { return false; }
Floats DotPairs(Floats sum, Floats, Floats) { __builtin_unreachable(); }
bool HasDotBytes() { return false; }
Ints DotBytes(Ints, Words, uint32_t) { __builtin_unreachable(); }

#include "tile.inc"
#include "panels.inc"
#include "lora.inc"
#include "matmul.inc"
#include "four_bit.inc"
#include "attention.inc"

}  // namespace

const Kernels kBaselineKernels = {kName, Pack, UnpackRows, Multiply, PackPanels, MultiplyFourBit, Attend};

}  // namespace meshserve
