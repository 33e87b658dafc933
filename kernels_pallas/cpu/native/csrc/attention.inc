// Paged attention, which reads each page where it lies.
//
// A token that decodes has only the few queries that share a KV head, so its vectors run along the keys and the head.
// Its keys are cut into splits, which are merged afterwards. A prompt's vectors run along its queries instead, so that
// both matmuls are the microkernel and the softmax sums nothing across lanes.

constexpr float kMasked = -1e30f;
// Every page size is a multiple of this many keys, which are therefore adjacent in memory.
constexpr int kRunKeys = 16;
constexpr int kSplitKeys = 128;
constexpr int kPrefillKeys = 64;

// Where a key or a value lies in its pool.
int64_t Offset(const Attention& attention, int64_t row, int64_t kv_head, uint32_t position) {
  const KVPages& cache = attention.cache;
  const uint32_t page_size = cache.page_size;
  const int64_t page = attention.page_table[row * attention.max_pages + position / page_size];
  return cache.Offset(std::clamp<int64_t>(page, 0, cache.pages - 1), kv_head) + position % page_size * cache.head_dim;
}

// Storage for vectors. A std::vector would allocate in code that is not compiled for their alignment.
class TileBuffer {
 public:
  explicit TileBuffer(int64_t count) : floats_((count + 1) * kColumns) {}
  float* floats() { return floats_.data() + -reinterpret_cast<uintptr_t>(floats_.data()) % sizeof(TileRow) / 4; }
  TileRow* rows() { return reinterpret_cast<TileRow*>(floats()); }

 private:
  std::vector<float> floats_;
};

template <typename T>
void WidenAll(const T* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) Save(Widen(from + i), to + i);
  for (; i < count; ++i) to[i] = float(from[i]);
}

// One KV head of one sequence's cache.
class Context {
 public:
  Context(const Attention& attention, int64_t row, int64_t kv_head)
      : attention_(attention),
        cache_(attention.cache),
        row_(row),
        kv_head_(kv_head),
        width_(CeilDiv(cache_.head_dim, kColumns) * kColumns),
        widened_(is_read_in_place() ? 0 : kRunKeys * width_ / kColumns) {}

  // The head's size, padded with zeros to whole tiles.
  int64_t width() const { return width_; }

  // The kRunKeys keys or values from this position on, as floats `width` apart. They last until the next call.
  const float* Run(const void* pool, int64_t position) {
    const int64_t offset = Offset(attention_, row_, kv_head_, position);
    if (is_read_in_place()) return static_cast<const float*>(pool) + offset;
    WithType(cache_.format, [&]<typename T>(T*) {
      const T* from = static_cast<const T*>(pool) + offset;
      if (!is_padded()) return WidenAll(from, kRunKeys * width_, widened_.floats());
      for (int key = 0; key < kRunKeys; ++key) {
        WidenAll(from + key * cache_.head_dim, cache_.head_dim, widened_.floats() + key * width_);
      }
    });
    return widened_.floats();
  }

 private:
  bool is_padded() const { return width_ != cache_.head_dim; }
  bool is_read_in_place() const { return cache_.format == Format::kFloat32 && !is_padded(); }

  const Attention& attention_;
  const KVPages& cache_;
  int64_t row_;
  int64_t kv_head_;
  int64_t width_;
  TileBuffer widened_;
};

int64_t FirstVisible(const Attention& attention, int64_t position) {
  return attention.window ? std::max<int64_t>(position - attention.window + 1, 0) : 0;
}

// Scales and caps the scores, and masks those whose key lies `distance` before its query and cannot be seen.
// A query also sees the keys up to `ahead` after it.
ALWAYS_INLINE Floats FinishScores(const Attention& attention, Floats scores, Ints distance, Ints ahead = Ints{}) {
  scores *= attention.scale;
  if (attention.soft_cap) scores = attention.soft_cap * Tanh(scores / attention.soft_cap);
  const uint32_t window = attention.window ? attention.window : INT32_MAX;
  // Twice as low as the first maximum, so that the weights vanish even if no key is visible.
  return Words(distance + ahead) < window + Words(ahead) ? scores : Splat(2 * kMasked);
}

// Keys [begin, end) of one token and KV head. Both are multiples of kRunKeys.
struct Split {
  int64_t row;
  int64_t token;
  int64_t position;
  int64_t kv_head;
  int64_t begin;
  int64_t end;
};

// For each query of a split, `head_dim` weighted sums, and then the largest score and the total weight.
int64_t PartialSize(const Attention& attention) { return attention.cache.head_dim + 2; }

// Turns scores into weights in place, and writes the largest score and the total weight.
void Softmax(float* scores, int64_t count, float* largest_and_total) {
  Floats largest_each = Splat(kMasked);
  for (int64_t key = 0; key < count; key += kLanes) largest_each = Max(largest_each, Load(scores + key));
  float largest = kMasked;
  for (int lane = 0; lane < kLanes; ++lane) largest = largest_each[lane] > largest ? largest_each[lane] : largest;
  Floats totals = {};
  for (int64_t key = 0; key < count; key += kLanes) {
    const Floats weights = Exp(Load(scores + key) - largest);
    Save(weights, scores + key);
    totals += weights;
  }
  largest_and_total[0] = largest;
  largest_and_total[1] = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest_and_total[1] += totals[lane];
}

// Starts to fetch a split's run of keys or values. Pages are scattered, so the CPU cannot foresee the next.
// It is inlined for the same reason as PrefetchBytes.
ALWAYS_INLINE void Prefetch(const Attention& attention, const void* pool, const Split& split, int64_t position) {
  if (position >= split.end) return;
  const int64_t size = SizeOf(attention.cache.format);
  const char* run = static_cast<const char*>(pool) + Offset(attention, split.row, split.kv_head, position) * size;
  PrefetchBytes(run, kRunKeys * attention.cache.head_dim * size);
}

// While it reads the keys it fetches their values, and while it reads those it fetches the keys of `next`.
void AttendSplit(const Attention& attention, const Split& split, const Split& next, float* partials) {
  const KVPages& cache = attention.cache;
  const int64_t dim = cache.head_dim;
  const int64_t group = attention.heads / cache.kv_heads;
  Context context(attention, split.row, split.kv_head);
  const int64_t width = context.width();
  TileBuffer memory(group * (2 * width + kSplitKeys) / kColumns);
  // [width / kColumns][group]
  TileRow* sums = memory.rows();
  float* queries = memory.floats() + group * width;
  float* scores = queries + group * width;
  const float* given = attention.queries + (split.token * attention.heads + split.kv_head * group) * dim;
  for (int64_t query = 0; query < group; ++query) std::copy_n(given + query * dim, dim, queries + query * width);

  for (int64_t first = split.begin; first < split.end; first += kRunKeys) {
    Prefetch(attention, cache.values, split, first);
    const float* keys = context.Run(cache.keys, first);
    for (int key = 0; key < kRunKeys; key += kLanes) {
      const Ints distance = int32_t(split.position - first - key) - LaneNumbers();
      for (int64_t query = 0; query < group; ++query) {
        Floats dots[kLanes] = {};
        for (int64_t i = 0; i < width; i += kLanes) {
          const Floats part = Load(queries + query * width + i);
          UNROLL for (int lane = 0; lane < kLanes; ++lane) dots[lane] += part * Load(keys + (key + lane) * width + i);
        }
        Save(FinishScores(attention, SumEach(dots), distance), scores + query * kSplitKeys + first - split.begin + key);
      }
    }
  }
  for (int64_t query = 0; query < group; ++query) {
    Softmax(scores + query * kSplitKeys, split.end - split.begin, partials + query * PartialSize(attention) + dim);
  }

  const Tiles tiles(group);
  for (int64_t first = split.begin; first < split.end; first += kRunKeys) {
    Prefetch(attention, cache.keys, next, next.begin + first - split.begin);
    const float* values = context.Run(cache.values, first);
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const Scalars weights = {scores + tiles.First(tile) * kSplitKeys + first - split.begin, kSplitKeys, 1};
      WithRows(tiles.Height(tile), [&]<int Rows>() {
        for (int64_t i = 0; i < width; i += kColumns) {
          MultiplyTile<Rows>(weights, FloatRows{values + i, width}, kRunKeys, sums + i / kColumns * group + tiles.First(tile));
        }
      });
    }
  }
  for (int64_t query = 0; query < group; ++query) {
    for (int64_t i = 0; i < dim; i += kColumns) {
      const int64_t bytes = 4 * std::min<int64_t>(kColumns, dim - i);
      std::memcpy(partials + query * PartialSize(attention) + i, sums + i / kColumns * group + query, bytes);
    }
  }
}

// Joins the `count` splits of one token and KV head, which follow `first`.
void MergeSplits(const Attention& attention, const Split& first, int64_t count, const float* partials) {
  const int64_t dim = attention.cache.head_dim;
  const int64_t group = attention.heads / attention.cache.kv_heads;
  const int64_t stride = group * PartialSize(attention);
  for (int64_t query = 0; query < group; ++query) {
    const float* own = partials + query * PartialSize(attention);
    float* output = attention.outputs + (first.token * attention.heads + first.kv_head * group + query) * dim;
    const float sink = attention.sinks ? attention.sinks[first.kv_head * group + query] : kMasked;
    float largest = sink;
    for (int64_t split = 0; split < count; ++split) largest = std::max(largest, own[split * stride + dim]);
    float total = attention.sinks ? Exp(Splat(sink - largest))[0] : 0;
    for (int64_t split = 0; split < count; ++split) {
      const float* partial = own + split * stride;
      const float decay = Exp(Splat(partial[dim] - largest))[0];
      total += decay * partial[dim + 1];
      for (int64_t i = 0; i < dim; ++i) output[i] += decay * partial[i];
    }
    for (int64_t i = 0; i < dim; ++i) output[i] /= total;
  }
}

// Up to kColumns queries of one row and KV head. They are numbered by token, and within a token by query head.
struct QueryTile {
  int64_t row;
  int64_t first_token;
  int64_t first_position;
  int64_t kv_head;
  int64_t begin;
  int64_t end;
};

// The online softmax of kLanes queries.
struct RunningSoftmax {
  Floats largest;
  Floats total;
  Ints ahead;

  // Turns one half of each key's scores into weights, and rescales the same half of the sums so far.
  void Add(const Attention& attention, Floats TileRow::*half, Ints distance, TileRow* scores, int64_t keys, TileRow* sums) {
    Floats new_largest = largest;
    for (int32_t key = 0; key < keys; ++key) {
      scores[key].*half = FinishScores(attention, scores[key].*half, distance - key, ahead);
      new_largest = Max(new_largest, scores[key].*half);
    }
    const Floats decay = Exp(largest - new_largest);
    largest = new_largest;
    total *= decay;
    for (int64_t key = 0; key < keys; ++key) {
      scores[key].*half = Exp(scores[key].*half - new_largest);
      total += scores[key].*half;
    }
    for (int64_t i = 0; i < attention.cache.head_dim; ++i) sums[i].*half *= decay;
  }
};

__attribute__((noinline)) void MultiplyTiles(const Tiles& tiles, Scalars left, const TileRow* right, int64_t depth, TileRow* sums) {
  const FloatRows rows = {reinterpret_cast<const float*>(right), kColumns};
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const Scalars own = {left.data + tiles.First(tile) * left.row_stride, left.row_stride, left.k_stride};
    WithRows(tiles.Height(tile), [&]<int Rows>() __attribute__((always_inline)) {
      MultiplyTile<Rows>(own, rows, depth, sums + tiles.First(tile));
    });
  }
}

void AttendTile(const Attention& attention, const QueryTile& tile) {
  const KVPages& cache = attention.cache;
  const int64_t dim = cache.head_dim;
  const int64_t group = attention.heads / cache.kv_heads;
  Context context(attention, tile.row, tile.kv_head);
  // The queries, the weighted sums and the scores, each with a column for each query.
  TileBuffer memory(2 * dim + kPrefillKeys);
  TileRow* queries = memory.rows();
  TileRow* sums = queries + dim;
  TileRow* scores = sums + dim;
  int64_t offsets[kColumns];
  int32_t positions[kColumns];
  int32_t aheads[kColumns];
  float sinks[kColumns];
  int64_t last_visible = 0;
  for (int column = 0; column < kColumns; ++column) {
    const int64_t number = std::min(tile.begin + column, tile.end - 1);
    const int64_t token = tile.first_token + number / group;
    const int64_t head = tile.kv_head * group + number % group;
    offsets[column] = (token * attention.heads + head) * dim;
    positions[column] = tile.first_position + number / group;
    const int32_t later_tokens = attention.context_lens[tile.row] - 1 - positions[column];
    aheads[column] = attention.lookaheads ? std::clamp(attention.lookaheads[token], 0, later_tokens) : 0;
    sinks[column] = attention.sinks ? attention.sinks[head] : kMasked;
    last_visible = std::max<int64_t>(last_visible, positions[column] + aheads[column]);
    for (int64_t i = 0; i < dim; ++i) memory.floats()[i * kColumns + column] = attention.queries[offsets[column] + i];
  }

  const Tiles key_tiles(kRunKeys);
  const Tiles dim_tiles(dim);
  const Floats sink_weight = Splat(attention.sinks ? 1.0f : 0.0f);
  RunningSoftmax low = {Load(sinks), sink_weight, Load<Ints>(aheads)};
  RunningSoftmax high = {Load(sinks + kLanes), sink_weight, Load<Ints>(aheads + kLanes)};
  const int64_t end = CeilDiv(last_visible + 1, kRunKeys) * kRunKeys;
  for (int64_t first = FirstVisible(attention, positions[0]) / kRunKeys * kRunKeys; first < end; first += kPrefillKeys) {
    const int64_t keys = std::min<int64_t>(kPrefillKeys, end - first);
    std::memset(scores, 0, keys * sizeof(TileRow));
    for (int64_t key = 0; key < keys; key += kRunKeys) {
      MultiplyTiles(key_tiles, {context.Run(cache.keys, first + key), context.width(), 1}, queries, dim, scores + key);
    }
    low.Add(attention, &TileRow::low, Load<Ints>(positions) - int32_t(first), scores, keys, sums);
    high.Add(attention, &TileRow::high, Load<Ints>(positions + kLanes) - int32_t(first), scores, keys, sums);
    for (int64_t key = 0; key < keys; key += kRunKeys) {
      MultiplyTiles(dim_tiles, {context.Run(cache.values, first + key), 1, context.width()}, scores + key, kRunKeys, sums);
    }
  }

  for (int64_t i = 0; i < dim; ++i) sums[i] = {sums[i].low / low.total, sums[i].high / high.total};
  const float* results = reinterpret_cast<const float*>(sums);
  for (int column = 0; column < tile.end - tile.begin; ++column) {
    for (int64_t i = 0; i < dim; ++i) attention.outputs[offsets[column] + i] = results[i * kColumns + column];
  }
}

// A step's attention, cut into tasks.
struct Work {
  std::vector<QueryTile> tiles;
  std::vector<Split> splits;
  // Where each token and KV head's splits start, and last where they all end.
  std::vector<int64_t> split_starts = {0};

  void AddSplits(const Attention& attention, int64_t row, int64_t token, int64_t position, int64_t kv_head) {
    const int64_t end = CeilDiv(position + 1, kRunKeys) * kRunKeys;
    for (int64_t begin = FirstVisible(attention, position) / kRunKeys * kRunKeys; begin < end; begin += kSplitKeys) {
      splits.push_back({row, token, position, kv_head, begin, std::min(begin + kSplitKeys, end)});
    }
    split_starts.push_back(splits.size());
  }

  void AddRow(const Attention& attention, int64_t row) {
    const int64_t first_token = attention.query_starts ? attention.query_starts[row] : row;
    const int64_t tokens = attention.query_starts ? attention.query_starts[row + 1] - first_token : 1;
    const int64_t length = attention.context_lens[row];
    const bool is_within_bounds = first_token >= 0 && first_token + tokens <= attention.tokens &&
                                  length <= attention.max_pages * attention.cache.page_size;
    if (tokens < 1 || length < tokens || !is_within_bounds) return;
    const int64_t queries = tokens * attention.heads / attention.cache.kv_heads;
    for (int64_t kv_head = 0; kv_head < attention.cache.kv_heads; ++kv_head) {
      if (tokens == 1) AddSplits(attention, row, first_token, length - 1, kv_head);
      for (int64_t begin = 0; tokens > 1 && begin < queries; begin += kColumns) {
        tiles.push_back({row, first_token, length - tokens, kv_head, begin, std::min(begin + kColumns, queries)});
      }
    }
  }
};

void Attend(const Attention& attention) {
  std::fill_n(attention.outputs, attention.tokens * attention.heads * attention.cache.head_dim, 0.0f);
  Work work;
  for (int64_t row = 0; row < attention.rows; ++row) work.AddRow(attention, row);
  ParallelFor(work.tiles.size(), [&](int64_t task) { AttendTile(attention, work.tiles[task]); });

  const int64_t stride = attention.heads / attention.cache.kv_heads * PartialSize(attention);
  std::vector<float> partials(work.splits.size() * stride);
  // In the order of their pages, so that rows which share a prefix find it in the cache.
  std::vector<std::pair<int64_t, int64_t>> order;
  for (const Split& split : work.splits) order.emplace_back(Offset(attention, split.row, split.kv_head, split.begin), order.size());
  std::sort(order.begin(), order.end());
  ParallelFor(order.size(), [&](int64_t task) {
    const int64_t number = order[task].second;
    const Split& next = work.splits[order[(task + 1) % order.size()].second];
    AttendSplit(attention, work.splits[number], next, &partials[number * stride]);
  });
  ParallelFor(work.split_starts.size() - 1, [&](int64_t task) {
    const int64_t first = work.split_starts[task];
    MergeSplits(attention, work.splits[first], work.split_starts[task + 1] - first, &partials[first * stride]);
  });
}
