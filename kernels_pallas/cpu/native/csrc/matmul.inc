// Matmuls on packed weights.

// The tiles of x that stay in the second-level cache while every panel passes them.
constexpr int64_t kBlockTiles = 96 / kTileRows;
// The rows of a panel that are widened at once, into 16 KiB.
constexpr int64_t kWidenedRows = 4096 / kColumns;

// Whether x is rounded to bfloat16, and multiplied in pairs.
bool MultipliesPairs(const Matmul& matmul) {
  const Weights& weights = matmul.weights;
  const bool is_regular = weights.inputs % 2 == 0 && weights.outputs % kColumns == 0;
  return matmul.x_is_bfloat16 && weights.format == Format::kBfloat16 && is_regular && HasDotPairs();
}

// Up to kBlockTiles tiles of one group's rows.
struct Block {
  int64_t group;
  int64_t first_row;
  Tiles tiles;
  std::vector<AdaptedTile> adapted;
};

// Adds inputs [begin, begin + depth) to the sums of a block's rows. `right` starts at `begin`.
template <typename Right>
__attribute__((noinline)) void MultiplyBlock(const Matmul& matmul, const Block& block, int64_t begin, int64_t depth,
                                             const Right right, TileRow* sums) {
  for (int64_t tile = 0; tile < block.tiles.count; ++tile) {
    const int64_t first = block.tiles.First(tile);
    const float* x = matmul.scratch + (block.first_row + first) * matmul.weights.inputs;
    WithRows(block.tiles.Height(tile), [&]<int Rows>() __attribute__((always_inline)) {
      MultiplyTile<Rows>({x + begin * Rows, 1, Rows}, right, depth, sums + first);
    });
  }
}

template <typename T>
void AddWholePanel(const Matmul& matmul, const Block& block, int64_t first_output, TileRow* sums) {
  const Weights& weights = matmul.weights;
  const T* panel = MatrixOf<T>(weights, block.group) + first_output * weights.inputs;
  // Only the first tile waits for memory, unless the others have fetched the next panel meanwhile.
  const int64_t prefetch_bytes = block.tiles.count > 1 ? kColumns * weights.inputs * sizeof(T) : kPrefetchBytes;
  if constexpr (std::is_same_v<T, Bfloat16>) {
    const int64_t pairs = weights.inputs / 2;
    if (MultipliesPairs(matmul)) {
      return MultiplyBlock(matmul, block, 0, pairs,
                           PairRows{{reinterpret_cast<const float*>(panel), {}, prefetch_bytes}}, sums);
    }
    MultiplyBlock(matmul, block, 0, 2 * pairs, PanelRows<T>{panel, {}, prefetch_bytes}, sums);
    if (weights.inputs % 2) {
      const TileRow last = {Widen(panel + 2 * pairs * kColumns), Widen(panel + 2 * pairs * kColumns + kLanes)};
      MultiplyBlock(matmul, block, 2 * pairs, 1, FloatRows{reinterpret_cast<const float*>(&last), kColumns}, sums);
    }
  } else if constexpr (sizeof(T) > 1) {
    MultiplyBlock(matmul, block, 0, weights.inputs, PanelRows<T>{panel, {}, prefetch_bytes}, sums);
  } else {
    constexpr float kFactor = std::is_same_v<T, Fp8> ? kFp8Factor : 1;
    const float* scales[kColumns];
    for (int column = 0; column < kColumns; ++column) {
      scales[column] = ScalesOf(weights, block.group, first_output + column);
    }
    const int64_t scaled_rows = weights.inputs / weights.column_blocks;
    for (int64_t begin = 0, depth; begin < weights.inputs; begin += depth) {
      depth = std::min(scaled_rows - begin % scaled_rows, kWidenedRows);
      float own[kColumns];
      for (int column = 0; column < kColumns; ++column) own[column] = scales[column][begin / scaled_rows] * kFactor;
      const PanelRows<T> rows = {panel + begin * kColumns, {Load(own), Load(own + kLanes)}, kPrefetchBytes};
      if (block.tiles.count == 1) {
        MultiplyBlock(matmul, block, begin, depth, rows, sums);
        continue;
      }
      // Widening bytes costs too much to repeat for each tile.
      TileRow widened[kWidenedRows];
      for (int64_t k = 0; k < depth; ++k) widened[k] = rows[k];
      MultiplyBlock(matmul, block, begin, depth, FloatRows{reinterpret_cast<float*>(widened), kColumns}, sums);
    }
  }
}

template <typename T>
void AddLastOutputs(const Matmul& matmul, const Block& block, int64_t first_output, TileRow* sums) {
  const Weights& weights = matmul.weights;
  float widened[kWidenedRows * kColumns] = {};
  for (int64_t begin = 0; begin < weights.inputs; begin += kWidenedRows) {
    const int64_t end = std::min(begin + kWidenedRows, weights.inputs);
    for (int64_t output = first_output; output < weights.outputs; ++output) {
      UnpackRow<T>(weights, block.group, output, begin, end, widened + (output - first_output), kColumns);
    }
    MultiplyBlock(matmul, block, begin, end - begin, FloatRows{widened, kColumns}, sums);
  }
}

template <typename T>
void MultiplyPanel(const Matmul& matmul, const Block& block, int64_t first_output) {
  const int64_t outputs = matmul.weights.outputs;
  const int64_t rows = block.tiles.rows;
  TileRow sums[kBlockTiles * kTileRows];
  std::memset(sums, 0, rows * sizeof(TileRow));
  for (const AdaptedTile& tile : block.adapted) Expand(matmul.lora, tile, first_output, sums);
  float* y = matmul.y + block.first_row * outputs + first_output;
  if (first_output + kColumns <= outputs) {
    AddWholePanel<T>(matmul, block, first_output, sums);
    for (int64_t row = 0; row < rows; ++row) __builtin_memcpy(y + row * outputs, sums + row, sizeof(TileRow));
  } else {
    AddLastOutputs<T>(matmul, block, first_output, sums);
    for (int64_t row = 0; row < rows; ++row) std::memcpy(y + row * outputs, sums + row, (outputs - first_output) * 4);
  }
}

template <int Rows>
void Transpose(const float* from, int64_t columns, float* to) {
  for (int64_t k = 0; k < columns; ++k) {
    UNROLL for (int row = 0; row < Rows; ++row) to[k * Rows + row] = from[row * columns + k];
  }
}

// Transposes a tile of x into the scratch, so that the microkernel reads it as one stream too.
void PackTile(const Matmul& matmul, const Block& block, int64_t tile) {
  const int64_t first_row = block.first_row + block.tiles.First(tile);
  const int64_t inputs = matmul.weights.inputs;
  const float* from = matmul.x + first_row * inputs;
  float* to = matmul.scratch + first_row * inputs;
  WithRows(block.tiles.Height(tile), [&]<int Rows>() {
    if (!MultipliesPairs(matmul)) return Transpose<Rows>(from, inputs, to);
    std::vector<float> pairs(Rows * inputs / 2);
    for (size_t i = 0; i < pairs.size(); ++i) {
      const uint32_t pair = Bfloat16::Nearest(from[2 * i]).bits | uint32_t{Bfloat16::Nearest(from[2 * i + 1]).bits} << 16;
      pairs[i] = __builtin_bit_cast(float, pair);
    }
    Transpose<Rows>(pairs.data(), inputs / 2, to);
  });
}

bool IsZero(const float* row, int64_t count) {
  int64_t k = 0;
  Ints nonzero = {};
  for (; k + kLanes <= count && row[0] == 0; k += kLanes) nonzero |= Load(row + k) != 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (nonzero[lane]) return false;
  }
  return std::all_of(row + k, row + count, [](float value) { return value == 0; });
}

// Cuts each group's rows into blocks. Zero rows at a group's end are a step's padding, and just get zero results.
std::vector<Block> CutIntoBlocks(const Matmul& matmul) {
  const Weights& weights = matmul.weights;
  std::vector<Block> blocks;
  int64_t begin = 0;
  for (int64_t group = 0; group < weights.groups; ++group) {
    const int64_t size = matmul.group_sizes ? std::max(matmul.group_sizes[group], 0) : matmul.rows;
    const int64_t end = group + 1 == weights.groups ? matmul.rows : std::min(begin + size, matmul.rows);
    int64_t used = end;
    while (used > begin && IsZero(matmul.x + (used - 1) * weights.inputs, weights.inputs)) --used;
    std::fill(matmul.y + used * weights.outputs, matmul.y + end * weights.outputs, 0.0f);
    for (int64_t left = CeilDiv(used - begin, kBlockTiles * kTileRows); left > 0; --left) {
      const int64_t rows = CeilDiv(used - begin, left);
      blocks.push_back({group, begin, Tiles(rows), GroupByAdapter(matmul.lora, begin, rows)});
      begin += rows;
    }
    begin = end;
  }
  return blocks;
}

// Calls `pack(matmul, block, tile)` for each tile of x, and then `multiply(block, first_output)` for each panel.
template <typename Pack, typename Function>
void ForEachPanel(const Matmul& matmul, int64_t matrix_bytes, const Pack& pack, const Function& multiply) {
  std::vector<Block> blocks = CutIntoBlocks(matmul);
  int64_t tiles = 0;
  for (const Block& block : blocks) tiles = std::max<int64_t>(tiles, std::max<int64_t>(block.tiles.count, block.adapted.size()));
  ParallelFor(blocks.size() * tiles, [&](int64_t task) {
    Block& block = blocks[task / tiles];
    const int64_t tile = task % tiles;
    if (tile < block.tiles.count) pack(matmul, block, tile);
    const int64_t inputs = matmul.weights.inputs;
    if (tile < std::ssize(block.adapted)) Shrink(matmul.lora, matmul.x + block.first_row * inputs, inputs, block.adapted[tile]);
  });
  const int64_t panels = CeilDiv(matmul.weights.outputs, kColumns);
  ParallelFor(blocks.size() * panels, [&](int64_t task) { multiply(blocks[task / panels], task % panels * kColumns); });
  // Which experts come next cannot be foreseen.
  NoteWeightsRead(matmul.weights.data, matmul.weights.groups == 1 ? matrix_bytes : 0);
}

void Multiply(const Matmul& matmul) {
  WithWeightType(matmul.weights.format, [&]<typename T>(T*) {
    ForEachPanel(matmul, matmul.weights.outputs * matmul.weights.inputs * sizeof(T), PackTile,
                 [&](const Block& block, int64_t first_output) { MultiplyPanel<T>(matmul, block, first_output); });
  });
}
