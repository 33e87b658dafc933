// The microkernel that matmuls and attention share, and the loads that widen its operands to float.

// A tile has up to kTileRows rows of this many columns. Its sums fill three quarters of the registers.
constexpr int kColumns = 2 * kLanes;

// One row of a tile.
struct TileRow {
  Floats low;
  Floats high;
};

ALWAYS_INLINE Floats Widen(const float* from) { return Load(from); }
ALWAYS_INLINE Floats Widen(const Float16* from) { return FromFloat16(Load<Halves>(from)); }
ALWAYS_INLINE Floats Widen(const Bfloat16* from) { return Floats(Extend(Load<Halves>(from)) << 16); }

// Shifted into a float16, an FP8 number is this many times too small.
constexpr float kFp8Factor = 256;
ALWAYS_INLINE Floats WidenUnscaled(const Fp8* from) {
  return FromFloat16(__builtin_convertvector(Load<Bytes>(from), Halves) * 128 & ~0x4000);
}
ALWAYS_INLINE Floats Widen(const Fp8* from) { return WidenUnscaled(from) * kFp8Factor; }
ALWAYS_INLINE Floats WidenUnscaled(const int8_t* from) {
  return __builtin_convertvector(ExtendSigned(Load<Bytes>(from)), Floats);
}

// A tile's right operand as floats, with its rows `stride` apart.
struct FloatRows {
  const float* data;
  int64_t stride;

  ALWAYS_INLINE TileRow operator[](int64_t k) const { return {Load(data + k * stride), Load(data + k * stride + kLanes)}; }
};

// A tile's left operand, whose entry (row, k) is at data[row * row_stride + k * k_stride].
struct Scalars {
  const float* data;
  int64_t row_stride;
  int64_t k_stride;
};

// A right operand may bring its own.
template <typename Right>
ALWAYS_INLINE Floats MultiplyAdd(const Right&, Floats sum, float a, Floats b) {
  return sum + a * b;
}

// sums[row] += left(row, k) * right[k], for each row below Rows and each k below `depth`.
template <int Rows, typename Right>
ALWAYS_INLINE void MultiplyTile(Scalars left, const Right& right, int64_t depth, TileRow* sums) {
  // A multiply-add takes four cycles and two can start in each, so few rows need several sums each.
  constexpr int kChains = Rows == 1 ? 4 : Rows == 2 ? 2 : 1;
  Floats low[kChains][Rows] = {};
  Floats high[kChains][Rows] = {};
  const auto add = [&](int64_t k, int chain) __attribute__((always_inline)) {
    const TileRow factors = right[k];
    UNROLL for (int row = 0; row < Rows; ++row) {
      const float factor = left.data[row * left.row_stride + k * left.k_stride];
      low[chain][row] = MultiplyAdd(right, low[chain][row], factor, factors.low);
      high[chain][row] = MultiplyAdd(right, high[chain][row], factor, factors.high);
    }
  };
  // At least two at a time, so that the compiler knows which half of a bfloat16 pair each reads.
  constexpr int kStep = std::max(kChains, 2);
  int64_t k = 0;
  for (; k + kStep <= depth; k += kStep) {
    UNROLL for (int i = 0; i < kStep; ++i) add(k + i, i % kChains);
  }
  for (int i = 0; i < depth % kStep; ++i) add(k + i, 0);
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int chain = 0; chain < kChains; ++chain) {
      sums[row].low += low[chain][row];
      sums[row].high += high[chain][row];
    }
  }
}

// Some rows, cut into tiles of nearly equal height. A last tile of one or two would run at half the speed.
struct Tiles {
  int64_t rows;
  int64_t count;
  int64_t height;
  // The first this many have a row more.
  int64_t taller;

  explicit Tiles(int64_t rows)
      : rows(rows), count(CeilDiv(rows, kTileRows)), height(rows / count), taller(rows % count) {}
  int64_t First(int64_t tile) const { return tile * height + std::min(tile, taller); }
  int64_t Height(int64_t tile) const { return height + (tile < taller); }
};

// Calls `function.operator()<Rows>()`, with Rows equal to `rows`.
template <int Rows = kTileRows, typename Function>
ALWAYS_INLINE void WithRows(int64_t rows, const Function& function) {
  if (rows == Rows) return function.template operator()<Rows>();
  if constexpr (Rows > 1) WithRows<Rows - 1>(rows, function);
}
