// The vector kernels for AVX-512, with 32 registers of 16 floats.
#ifdef __x86_64__
#include "target.h"

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace meshserve {
namespace {

constexpr int kLanes = 16;
constexpr int kTileRows = 12;
#include "vectors.inc"

ALWAYS_INLINE Words Extend(Halves bits) { return Words(_mm512_cvtepu16_epi32(__m256i(bits))); }
ALWAYS_INLINE Floats FromFloat16(Halves bits) { return Floats(_mm512_cvtph_ps(__m256i(bits))); }

ALWAYS_INLINE Ints ExtendSigned(Bytes bytes) { return Ints(_mm512_cvtepi8_epi32(__m128i(bytes))); }

// The number that the lowest four bits of each lane stand for.
template <bool IsFp4>
ALWAYS_INLINE Floats FromCode(Words bits) {
  constexpr Floats kFp4 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  constexpr Floats kIntegers = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  return Floats(_mm512_permutexvar_ps(__m512i(bits), __m512(IsFp4 ? kFp4 : kIntegers)));
}

// Intel's CPUs have the instruction too, but it is on AMD's that it is known to beat two multiply-adds.
bool HasDotPairs() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

// Adds to each lane the dot product of two pairs of bfloat16. In assembly, so that nothing else needs the extension.
ALWAYS_INLINE Floats DotPairs(Floats sum, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

bool HasDotBytes() { return __builtin_cpu_supports("avx512vnni"); }

// Adds to each lane the dot product of its four unsigned bytes with the four signed ones of `b`.
ALWAYS_INLINE Ints DotBytes(Ints sum, Words a, uint32_t b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b - Words{}));
  return sum;
}

#include "tile.inc"
#include "panels.inc"
#include "lora.inc"
#include "matmul.inc"
#include "four_bit.inc"
#include "attention.inc"

}  // namespace

const Kernels kAvx512Kernels = {"AVX-512", Pack, UnpackRows, Multiply, PackPanels, MultiplyFourBit, Attend};

}  // namespace meshserve
END_TARGET
#endif
