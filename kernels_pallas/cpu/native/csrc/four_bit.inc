// Matmuls on 4-bit weights. In a panel, each lane's word has the codes of one output for eight inputs.

constexpr int kCodesInWord = 8;
// Up to this many rows, codes go from registers straight into the sums.
constexpr int kMostDirectRows = kTileRows / 3;

template <typename T>
void TransposePanel(const char* from, int64_t rows, int64_t columns, char* to) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      reinterpret_cast<T*>(to)[column * rows + row] = reinterpret_cast<const T*>(from)[row * columns + column];
    }
  }
}

void PackPanels(const char* from, int64_t rows, int64_t columns, int64_t element_bytes, bool undo, char* to) {
  AskForHugePages(to, rows * columns * element_bytes);
  const auto transpose = element_bytes == 4   ? TransposePanel<uint32_t>
                         : element_bytes == 2 ? TransposePanel<uint16_t>
                                              : TransposePanel<uint8_t>;
  ParallelFor(rows / kColumns, [&](int64_t panel) {
    const int64_t offset = panel * kColumns * columns * element_bytes;
    transpose(from + offset, undo ? columns : kColumns, undo ? kColumns : columns, to + offset);
  });
}

ALWAYS_INLINE Floats LoadScales(const FourBitTables& tables, int64_t index) {
  switch (tables.scale_format) {
    case Format::kFloat16: return Widen(static_cast<const Float16*>(tables.scales) + index);
    case Format::kBfloat16: return Widen(static_cast<const Bfloat16*>(tables.scales) + index);
    case Format::kFloat32: return Widen(static_cast<const float*>(tables.scales) + index);
    case Format::kFp8: return Widen(static_cast<const Fp8*>(tables.scales) + index);
    default: return Floats((ExtendSigned(Load<Bytes>(static_cast<const int8_t*>(tables.scales) + index)) & 255) << 23);
  }
}

// One panel's codes and tables.
template <bool IsFp4, bool HasZeroPoints>
struct CodePanel {
  const uint32_t* words;
  FourBitTables tables;
  // Where the panel begins in the scales and zero points.
  int64_t first_entry;

  ALWAYS_INLINE TileRow Scales(int64_t group) const {
    const int64_t index = first_entry + group * kColumns;
    __builtin_prefetch(static_cast<const char*>(tables.scales) + index * SizeOf(tables.scale_format) + 1024, 0, 2);
    return {LoadScales(tables, index), LoadScales(tables, index + kLanes)};
  }

  // The code that stands for zero, less 8.
  ALWAYS_INLINE TileRow Zeros(int64_t group) const {
    if (!HasZeroPoints) return TileRow{Splat(0), Splat(0)};
    const int8_t* own = reinterpret_cast<const int8_t*>(tables.zero_points) + first_entry + group * kColumns;
    return {WidenUnscaled(own) - 8, WidenUnscaled(own + kLanes) - 8};
  }

  // The words for input k and the seven after it.
  ALWAYS_INLINE const uint32_t* WordsAt(int64_t k) const {
    const uint32_t* row = words + uint64_t(k) / kCodesInWord * kColumns;
    UNROLL for (size_t line = 0; line < kColumns * sizeof *row; line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(row) + kPrefetchBytes + line, 0, 2);
    }
    return row;
  }

  // Calls `use(k, numbers)` for each input k of a group, before it is scaled.
  template <typename Use>
  ALWAYS_INLINE void ForEachInput(int64_t group, const Use& use) const {
    const TileRow zeros = Zeros(group);
    for (int64_t k = group * tables.group_size; k < (group + 1) * tables.group_size; k += kCodesInWord) {
      const uint32_t* row = WordsAt(k);
      const Words low = Load<Words>(row);
      const Words high = Load<Words>(row + kLanes);
      UNROLL for (int code = 0; code < kCodesInWord; ++code) {
        const TileRow numbers = {FromCode<IsFp4>(low >> 4 * code), FromCode<IsFp4>(high >> 4 * code)};
        use(k + code, HasZeroPoints ? TileRow{numbers.low - zeros.low, numbers.high - zeros.high} : numbers);
      }
    }
  }
};

// Scales each group's sum, and not each weight. `x` is a tile, as PackTile has transposed it.
template <int Rows, typename Panel>
__attribute__((noinline)) void MultiplyDirectly(const Panel panel, const float* x, int64_t groups, TileRow* sums) {
  TileRow totals[Rows] = {};
  for (int64_t group = 0; group < groups; ++group) {
    TileRow parts[Rows] = {};
    panel.ForEachInput(group, [&](int64_t k, TileRow numbers) __attribute__((always_inline)) {
      UNROLL for (int row = 0; row < Rows; ++row) {
        parts[row].low += x[k * Rows + row] * numbers.low;
        parts[row].high += x[k * Rows + row] * numbers.high;
      }
    });
    const TileRow scales = panel.Scales(group);
    UNROLL for (int row = 0; row < Rows; ++row) {
      totals[row].low += parts[row].low * scales.low;
      totals[row].high += parts[row].high * scales.high;
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) sums[row] = totals[row];
}

// Eight inputs as integers of three signed bytes, in units of their group's `step`. That is float's own precision for
// the group's largest input, and multiplying bytes takes under half the instructions of widening the codes.
struct Digits {
  // Least significant first, for the even inputs and for the odd ones.
  uint32_t bytes[3][2];
  // Only in a group's first.
  float step;
  float sum;
};
static_assert(sizeof(Digits) == kCodesInWord * sizeof(float));

bool MultipliesDigits(const FourBitTables& tables, const Block& block) {
  return !tables.is_fp4 && block.tiles.rows <= kMostDirectRows && tables.group_size <= 128 && HasDotBytes();
}

void PackDigits(const float* x, int64_t count, int64_t group_size, float* to) {
  using Eight = float __attribute__((vector_size(32)));
  using EightInts = int32_t __attribute__((vector_size(32)));
  using Packed = uint8_t __attribute__((vector_size(32)));
  constexpr float kLargest = 127 << 16;
  for (int64_t first = 0; first < count; first += group_size) {
    Eight peaks = {};
    Eight sums = {};
    for (int64_t k = first; k < first + group_size; k += kCodesInWord) {
      Eight values;
      std::memcpy(&values, x + k, sizeof values);
      const Eight sizes = values < 0 ? -values : values;
      peaks = sizes > peaks ? sizes : peaks;
      sums += values;
    }
    float peak = 0x1p-100f;
    float sum = 0;
    UNROLL for (int lane = 0; lane < kCodesInWord; ++lane) {
      peak = std::max(peak, peaks[lane]);
      sum += sums[lane];
    }
    for (int64_t k = first; k < first + group_size; k += kCodesInWord) {
      Eight values;
      std::memcpy(&values, x + k, sizeof values);
      values = values * (kLargest / peak);
      // With 128 added to each digit, the number's own bytes are the digits.
      const EightInts rounded = __builtin_convertvector(values + (values < 0 ? -0.5f : 0.5f), EightInts);
      const Packed b = Packed((rounded + 0x808080) ^ 0x808080);
      const Packed sorted = {b[0], b[8], b[16], b[24], b[4], b[12], b[20], b[28], b[1], b[9], b[17],
                             b[25], b[5], b[13], b[21], b[29], b[2], b[10], b[18], b[26], b[6], b[14],
                             b[22], b[30], b[3], b[3], b[3], b[3], b[3], b[3], b[3], b[3]};
      std::memcpy(to + k, &sorted, sizeof sorted);
    }
    to[first + offsetof(Digits, step) / sizeof(float)] = peak / kLargest;
    to[first + offsetof(Digits, sum) / sizeof(float)] = sum;
  }
}

// MultiplyDirectly for integer codes, with rows of `inputs` that PackDigits has made.
template <int Rows, typename Panel>
__attribute__((noinline)) void MultiplyDigits(const Panel panel, const float* x, int64_t inputs, TileRow* sums) {
  const int64_t size = panel.tables.group_size;
  Floats totals[Rows][2] = {};
  for (int64_t group = 0; group < inputs / size; ++group) {
    Ints dots[Rows][2][3] = {};
    for (int64_t k = group * size; k < (group + 1) * size; k += kCodesInWord) {
      const uint32_t* words = panel.WordsAt(k);
      UNROLL for (int half = 0; half < 2; ++half) {
        UNROLL for (int odd = 0; odd < 2; ++odd) {
          const Words codes = Load<Words>(words + half * kLanes) >> 4 * odd & 0x0F0F0F0F;
          UNROLL for (int row = 0; row < Rows; ++row) {
            UNROLL for (int digit = 0; digit < 3; ++digit) {
              const uint32_t bytes = Load<uint32_t>(x + row * inputs + k + 2 * digit + odd);
              dots[row][half][digit] = DotBytes(dots[row][half][digit], codes, bytes);
            }
          }
        }
      }
    }
    const TileRow scales = panel.Scales(group);
    const TileRow zeros = panel.Zeros(group);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Digits first = Load<Digits>(x + row * inputs + group * size);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Ints* own = dots[row][half];
        const Floats dot = __builtin_convertvector(own[0] + own[1] * 256, Floats) +
                           __builtin_convertvector(own[2], Floats) * 65536;
        const Floats centred = dot * first.step - ((half ? zeros.high : zeros.low) + 8) * first.sum;
        totals[row][half] += centred * (half ? scales.high : scales.low);
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row) sums[row] = {totals[row][0], totals[row][1]};
}

// Widens a few groups at a time, once for all of the block's tiles.
template <typename Panel>
void MultiplyWidened(const Matmul& matmul, const Block& block, const Panel panel, int64_t groups, TileRow* sums) {
  const int64_t size = panel.tables.group_size;
  std::memset(sums, 0, block.tiles.rows * sizeof(TileRow));
  for (int64_t first = 0; first < groups; first += kWidenedRows / size) {
    const int64_t count = std::min(kWidenedRows / size, groups - first);
    TileRow widened[kWidenedRows];
    for (int64_t group = first; group < first + count; ++group) {
      const TileRow scales = panel.Scales(group);
      panel.ForEachInput(group, [&](int64_t k, TileRow numbers) __attribute__((always_inline)) {
        widened[k - first * size] = {numbers.low * scales.low, numbers.high * scales.high};
      });
    }
    MultiplyBlock(matmul, block, first * size, count * size, FloatRows{reinterpret_cast<float*>(widened), kColumns}, sums);
  }
}

template <bool IsFp4, bool HasZeroPoints>
void MultiplyCodePanel(const Matmul& matmul, const FourBitTables& tables, const Block& block, int64_t first_output) {
  const Weights& weights = matmul.weights;
  const int64_t groups = weights.inputs / tables.group_size;
  const int64_t output = block.group * weights.outputs + first_output;
  const uint32_t* words = static_cast<const uint32_t*>(weights.data) + output * weights.inputs / kCodesInWord;
  const CodePanel<IsFp4, HasZeroPoints> panel = {words, tables, output * groups};
  TileRow sums[kBlockTiles * kTileRows];
  const float* x = matmul.scratch + block.first_row * weights.inputs;
  if (block.tiles.rows > kMostDirectRows) {
    MultiplyWidened(matmul, block, panel, groups, sums);
  } else if (MultipliesDigits(tables, block)) {
    WithRows<kMostDirectRows>(block.tiles.rows, [&]<int Rows>() { MultiplyDigits<Rows>(panel, x, weights.inputs, sums); });
  } else {
    WithRows<kMostDirectRows>(block.tiles.rows, [&]<int Rows>() { MultiplyDirectly<Rows>(panel, x, groups, sums); });
  }
  const float* own = tables.row_scales ? tables.row_scales + output : nullptr;
  const TileRow scales = own ? TileRow{Load(own), Load(own + kLanes)} : TileRow{Splat(1), Splat(1)};
  for (int64_t row = 0; row < block.tiles.rows; ++row) {
    float* y = matmul.y + (block.first_row + row) * weights.outputs + first_output;
    Save(sums[row].low * scales.low, y);
    Save(sums[row].high * scales.high, y + kLanes);
  }
}

void MultiplyFourBit(const Matmul& matmul, const FourBitTables& tables) {
  const auto multiply = tables.is_fp4        ? MultiplyCodePanel<true, false>
                        : tables.zero_points ? MultiplyCodePanel<false, true>
                                             : MultiplyCodePanel<false, false>;
  const int64_t inputs = matmul.weights.inputs;
  const auto pack = [&](const Matmul&, const Block& block, int64_t tile) {
    if (!MultipliesDigits(tables, block)) return PackTile(matmul, block, tile);
    const int64_t first = block.first_row * inputs;
    PackDigits(matmul.x + first, block.tiles.rows * inputs, tables.group_size, matmul.scratch + first);
  };
  ForEachPanel(matmul, matmul.weights.outputs * inputs / 2, pack,
               [&](const Block& block, int64_t first_output) { multiply(matmul, tables, block, first_output); });
}
