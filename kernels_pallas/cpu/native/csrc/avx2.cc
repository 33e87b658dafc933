// The vector kernels for AVX2, with 16 registers of 8 floats.
#ifdef __x86_64__
#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace meshserve {
namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
#include "vectors.inc"

ALWAYS_INLINE Words Extend(Halves bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }
ALWAYS_INLINE Floats FromFloat16(Halves bits) { return Floats(_mm256_cvtph_ps(__m128i(bits))); }

ALWAYS_INLINE Ints ExtendSigned(Bytes bytes) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(__builtin_bit_cast(int64_t, bytes))));
}

template <bool IsFp4>
ALWAYS_INLINE Floats FromCode(Words bits) {
  if constexpr (!IsFp4) return __builtin_convertvector(Ints(bits & 15) - 8, Floats);
  constexpr Floats kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return Floats(Words(_mm256_permutevar8x32_ps(__m256(kMagnitudes), __m256i(bits))) | (bits & 8) << 28);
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

const Kernels kAvx2Kernels = {"AVX2", Pack, UnpackRows, Multiply, PackPanels, MultiplyFourBit, Attend};

}  // namespace meshserve
END_TARGET
#endif
