// The kernels' arguments, and the table of kernels that each instruction set fills in. Nothing here knows of XLA.
#pragma once

#include <cstdint>
#include <span>

#include "formats.h"

namespace meshserve {

// `groups` matrices of [outputs, inputs]. A dense layer has one group, and a mixture has one for each expert.
struct Weights {
  const void* data;
  Format format;
  int64_t groups;
  int64_t outputs;
  int64_t inputs;
  // 8-bit formats only: [groups, row_blocks, column_blocks], which tile each matrix evenly.
  const float* scales;
  int64_t row_blocks;
  int64_t column_blocks;
};

// What turns 4-bit codes into numbers, as four_bit/interface.py has it. The first two are packed in panels.
struct FourBitTables {
  const void* scales;
  // Null for none.
  const uint8_t* zero_points;
  const float* row_scales;
  // kInt8 stands for bytes that are powers of two.
  Format scale_format;
  // A multiple of 8.
  int64_t group_size;
  bool is_fp4;
};

// The adapters of a dense layer, as packed_matmul.py's PackedLoRA has them. No slots means none.
struct LoRA {
  const int32_t* slot_ids;
  int64_t slots;
  int64_t rank;
  // [slots, a_outputs, inputs]
  const float* a;
  int64_t a_outputs;
  // [slots, b_outputs, rank]
  const float* b;
  int64_t b_outputs;
  // The output at which each projection of a fused layer ends.
  std::span<const int64_t> ends;
};

// y[run] = x[run] @ weights[group].T, for each group's run of rows.
struct Matmul {
  const float* x;
  // Whether x may be rounded to bfloat16.
  bool x_is_bfloat16;
  int64_t rows;
  Weights weights;
  // Null for one group.
  const int32_t* group_sizes;
  float* y;
  // As large as x.
  float* scratch;
  LoRA lora;
};

// One layer's KV cache. Both pools are [pages, kv_heads, page_size, head_dim], and page_size is a multiple of 16.
struct KVPages {
  void* keys;
  void* values;
  Format format;
  int64_t pages;
  int64_t kv_heads;
  int64_t page_size;
  int64_t head_dim;

  int64_t Offset(int64_t page, int64_t kv_head) const { return (page * kv_heads + kv_head) * page_size * head_dim; }
};

// The attention of a step's queries, [tokens, heads, head_dim]. The fields are those of attention/interface.py.
struct Attention {
  const float* queries;
  int64_t tokens;
  int64_t heads;
  KVPages cache;
  const int32_t* page_table;
  int64_t rows;
  int64_t max_pages;
  const int32_t* context_lens;
  // Null if query r is row r's.
  const int32_t* query_starts;
  // Both null for none.
  const float* sinks;
  const int32_t* lookaheads;
  float scale;
  // Zero for none.
  int64_t window;
  float soft_cap;
  float* outputs;
};

// Rope on a step's queries and keys, and the writing of its keys and values into their pages.
struct Store {
  // [tokens, heads + 2 * kv_heads, head_dim]
  const float* qkv;
  int64_t tokens;
  int64_t heads;
  // Both [tokens, half].
  const float* cos;
  const float* sin;
  int64_t half;
  KVPages cache;
  // A token whose page is past the end is not written.
  const int32_t* pages;
  const int32_t* positions;
  float* queries;
};

struct Kernels {
  const char* name;
  // Reorders weights for `matmul`. The order depends on the instruction set, and the size does not change.
  void (*pack)(const Weights& plain, void* packed);
  // Reads whole rows of packed weights, counted through all groups, and applies their scales. Other ids give zeros.
  void (*unpack_rows)(const Weights& packed, const int32_t* ids, int64_t count, float* rows);
  void (*matmul)(const Matmul&);
  // Transposes each panel of a matrix of opaque elements, or undoes that. Its rows are a multiple of 32.
  void (*pack_panels)(const char* from, int64_t rows, int64_t columns, int64_t element_bytes, bool undo, char* to);
  // The weights are 4-bit codes, packed in panels of 32-bit words. Their format is not read.
  void (*four_bit_matmul)(const Matmul&, const FourBitTables&);
  void (*attend)(const Attention&);
};

// 128-bit vectors, which are NEON on ARM and SSE2 on x86.
extern const Kernels kBaselineKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif

void RopeAndStore(const Store&);

}  // namespace meshserve
