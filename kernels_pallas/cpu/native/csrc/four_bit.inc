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

  // Calls `use(k, numbers)` for each input k of a group, before it is scaled.
  template <typename Use>
  ALWAYS_INLINE void ForEachInput(int64_t group, const Use& use) const {
    TileRow zeros = {};
    if constexpr (HasZeroPoints) {
      const int8_t* own = reinterpret_cast<const int8_t*>(tables.zero_points) + first_entry + group * kColumns;
      // FromCode has taken off 8 already.
      zeros = {WidenUnscaled(own) - 8, WidenUnscaled(own + kLanes) - 8};
    }
    for (int64_t k = group * tables.group_size; k < (group + 1) * tables.group_size; k += kCodesInWord) {
      const uint32_t* row = words + uint64_t(k) / kCodesInWord * kColumns;
      UNROLL for (size_t line = 0; line < kColumns * sizeof *row; line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(row) + kPrefetchBytes + line, 0, 2);
      }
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
  if (block.tiles.rows > kMostDirectRows) {
    MultiplyWidened(matmul, block, panel, groups, sums);
  } else {
    const float* x = matmul.scratch + block.first_row * weights.inputs;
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
  ForEachPanel(matmul, matmul.weights.outputs * matmul.weights.inputs / 2,
               [&](const Block& block, int64_t first_output) { multiply(matmul, tables, block, first_output); });
}
