// The packed order of weights, and the reading of it.
//
// Packing cuts a matrix into panels of kColumns outputs and transposes each, so that a tile reads its panel as one
// stream and sums nothing across lanes. bfloat16 inputs move in pairs, which fill a lane. Outputs past the last whole
// panel stay as they are.

constexpr int64_t kPrefetchBytes = 4096;

// Where the weight of this output and input lies in its packed matrix.
template <typename T>
ALWAYS_INLINE int64_t PackedIndex(const Weights& weights, uint64_t output, uint64_t k) {
  const uint64_t column = output % kColumns;
  const int64_t first_output = output - column;
  if (first_output + kColumns > weights.outputs) return output * weights.inputs + k;
  const bool is_paired = std::is_same_v<T, Bfloat16> && int64_t(k | 1) < weights.inputs;
  return first_output * weights.inputs +
         (is_paired ? (k - k % 2) * kColumns + 2 * column + k % 2 : k * kColumns + column);
}

template <typename T>
const T* MatrixOf(const Weights& weights, int64_t group) {
  return static_cast<const T*>(weights.data) + group * weights.outputs * weights.inputs;
}

// An output's scale for each block of inputs.
const float* ScalesOf(const Weights& weights, int64_t group, int64_t output) {
  const int64_t row_block = output / (weights.outputs / weights.row_blocks);
  return weights.scales + (group * weights.row_blocks + row_block) * weights.column_blocks;
}

// Writes one output's weights for inputs [begin, end) as floats, `stride` apart.
template <typename T>
void UnpackRow(const Weights& weights, int64_t group, int64_t output, int64_t begin, int64_t end, float* to,
               int64_t stride) {
  const T* from = MatrixOf<T>(weights, group);
  for (int64_t k = begin; k < end; ++k) to[(k - begin) * stride] = float(from[PackedIndex<T>(weights, output, k)]);
  if constexpr (sizeof(T) == 1) {
    const float* scales = ScalesOf(weights, group, output);
    const int64_t block = weights.inputs / weights.column_blocks;
    for (int64_t k = begin; k < end; ++k) to[(k - begin) * stride] *= scales[k / block];
  }
}

// A tile's right operand: a packed panel, widened as it is read.
template <typename T>
struct PanelRows {
  const T* data;
  // 8-bit formats only.
  TileRow scales;
  int64_t prefetch_bytes;

  ALWAYS_INLINE TileRow operator[](int64_t k) const {
    const T* row = data + k * kColumns;
    UNROLL for (size_t line = 0; line < kColumns * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(row) + prefetch_bytes + line, 0, 2);
    }
    if constexpr (std::is_same_v<T, Bfloat16>) {
      const T* pairs = row - (k & 1) * kColumns;
      // Hides that this is the row before's address, or the compiler would spill sums to keep what it loaded there.
      if (k & 1) asm("" : "+r"(pairs));
      const Words low = Load<Words>(pairs);
      const Words high = Load<Words>(pairs + kColumns);
      return k & 1 ? TileRow{Floats(low & 0xffff0000u), Floats(high & 0xffff0000u)} : TileRow{Floats(low << 16), Floats(high << 16)};
    } else if constexpr (sizeof(T) == 1) {
      return {WidenUnscaled(row) * scales.low, WidenUnscaled(row + kLanes) * scales.high};
    } else {
      return {Widen(row), Widen(row + kLanes)};
    }
  }
};

// A bfloat16 panel that is not widened. Each "float" of it, and of x, is a pair of inputs.
struct PairRows : PanelRows<float> {};

ALWAYS_INLINE Floats MultiplyAdd(const PairRows&, Floats sum, float a, Floats b) { return DotPairs(sum, Splat(a), b); }

void Pack(const Weights& plain, void* packed) {
  const int64_t panels = CeilDiv(plain.outputs, kColumns);
  WithWeightType(plain.format, [&]<typename T>(T*) {
    AskForHugePages(packed, plain.groups * plain.outputs * plain.inputs * sizeof(T));
    ParallelFor(plain.groups * panels, [&](int64_t task) {
      const int64_t group = task / panels;
      const int64_t first_output = task % panels * kColumns;
      const Weights own = plain;
      const T* from = MatrixOf<T>(own, group);
      T* to = static_cast<T*>(packed) + group * own.outputs * own.inputs;
      for (int64_t output = first_output; output < std::min(first_output + kColumns, own.outputs); ++output) {
        for (int64_t k = 0; k < own.inputs; ++k) to[PackedIndex<T>(own, output, k)] = from[output * own.inputs + k];
      }
    });
  });
}

void UnpackRows(const Weights& packed, const int32_t* ids, int64_t count, float* rows) {
  WithWeightType(packed.format, [&]<typename T>(T*) {
    ParallelFor(count, [&](int64_t number) {
      const int64_t id = ids[number];
      float* row = rows + number * packed.inputs;
      if (id < 0 || id >= packed.groups * packed.outputs) return std::fill(row, row + packed.inputs, 0.0f);
      UnpackRow<T>(packed, id / packed.outputs, id % packed.outputs, 0, packed.inputs, row, 1);
    });
  });
}
