// The library's entry points: XLA's FFI handlers, and the choice of an instruction set. library.py loads them.
#include <optional>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace meshserve {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
template <size_t Rank>
using Floats = ffi::Buffer<ffi::F32, Rank>;
template <size_t Rank>
using Ints = ffi::Buffer<ffi::S32, Rank>;
using Bytes = ffi::Buffer<ffi::U8, 2>;

const Kernels* kernels = &kBaselineKernels;

// Python passes only these types, and unsigned bytes as scales.
Format FormatOf(Any buffer) {
  const ffi::DataType type = buffer.element_type();
  if (ffi::ByteWidth(type) == 2) return type == ffi::BF16 ? Format::kBfloat16 : Format::kFloat16;
  if (type == ffi::S8 || type == ffi::U8) return Format::kInt8;
  return type == ffi::F32 ? Format::kFloat32 : Format::kFp8;
}

// The groups lie one below another. Only 8-bit weights have scales; others come with an empty array.
Weights WeightsOf(Any weight, int64_t groups, std::optional<Floats<2>> scale = {}) {
  const auto sizes = weight.dimensions();
  Weights weights = {weight.untyped_data(), FormatOf(weight), groups, sizes[0] / groups, sizes[1], nullptr, 1, 1};
  if (scale && SizeOf(weights.format) == 1) {
    weights.scales = scale->typed_data();
    weights.row_blocks = scale->dimensions()[0] / groups;
    weights.column_blocks = scale->dimensions()[1];
  }
  return weights;
}

KVPages PagesOf(Any keys, Any values) {
  const auto sizes = keys.dimensions();
  return {keys.untyped_data(), values.untyped_data(), FormatOf(keys), sizes[0], sizes[1], sizes[2], sizes[3]};
}

const auto* UnlessEmpty(auto buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

ffi::Error Pack(Any weight, int64_t groups, ffi::Result<Any> packed) {
  kernels->pack(WeightsOf(weight, groups), packed->untyped_data());
  return ffi::Error::Success();
}

ffi::Error UnpackRows(Any weight, Floats<2> scale, Ints<1> ids, int64_t groups, ffi::Result<Floats<2>> rows) {
  kernels->unpack_rows(WeightsOf(weight, groups, scale), ids.typed_data(), ids.element_count(), rows->typed_data());
  return ffi::Error::Success();
}

ffi::Error Multiply(Floats<2> x, Any weight, Floats<2> scale, Ints<1> group_sizes, int64_t groups, bool x_is_bfloat16,
                    ffi::Result<Floats<2>> y, ffi::Result<Floats<2>> scratch) {
  kernels->matmul({
      .x = x.typed_data(),
      .x_is_bfloat16 = x_is_bfloat16,
      .rows = x.dimensions()[0],
      .weights = WeightsOf(weight, groups, scale),
      .group_sizes = UnlessEmpty(group_sizes),
      .y = y->typed_data(),
      .scratch = scratch->typed_data(),
  });
  return ffi::Error::Success();
}

ffi::Error MultiplyWithLoRA(Floats<2> x, Any weight, Floats<2> scale, Floats<3> a, Floats<3> b, Ints<1> slot_ids,
                            ffi::Span<const int64_t> ends, bool x_is_bfloat16, ffi::Result<Floats<2>> y,
                            ffi::Result<Floats<2>> scratch) {
  kernels->matmul({
      .x = x.typed_data(),
      .x_is_bfloat16 = x_is_bfloat16,
      .rows = x.dimensions()[0],
      .weights = WeightsOf(weight, 1, scale),
      .y = y->typed_data(),
      .scratch = scratch->typed_data(),
      .lora =
          {
              .slot_ids = slot_ids.typed_data(),
              .slots = a.dimensions()[0],
              .rank = b.dimensions()[2],
              .a = a.typed_data(),
              .a_outputs = a.dimensions()[1],
              .b = b.typed_data(),
              .b_outputs = b.dimensions()[1],
              .ends = {ends.begin(), ends.size()},
          },
  });
  return ffi::Error::Success();
}

ffi::Error PackPanels(Any matrix, int64_t element_bytes, bool undo, ffi::Result<Any> packed) {
  const int64_t rows = matrix.dimensions()[0];
  kernels->pack_panels(static_cast<const char*>(matrix.untyped_data()), rows, matrix.size_bytes() / rows / element_bytes,
                       element_bytes, undo, static_cast<char*>(packed->untyped_data()));
  return ffi::Error::Success();
}

ffi::Error MultiplyFourBit(Floats<2> x, Any codes, Any scales, Bytes zero_points, Floats<2> row_scales,
                           Ints<1> group_sizes, int64_t groups, bool is_fp4, ffi::Result<Floats<2>> y,
                           ffi::Result<Floats<2>> scratch) {
  Weights weights = WeightsOf(codes, groups);
  weights.inputs *= 2;
  kernels->four_bit_matmul(
      {
          .x = x.typed_data(),
          .rows = x.dimensions()[0],
          .weights = weights,
          .group_sizes = UnlessEmpty(group_sizes),
          .y = y->typed_data(),
          .scratch = scratch->typed_data(),
      },
      {
          .scales = scales.untyped_data(),
          .zero_points = UnlessEmpty(zero_points),
          .row_scales = UnlessEmpty(row_scales),
          .scale_format = FormatOf(scales),
          .group_size = weights.inputs / scales.dimensions()[1],
          .is_fp4 = is_fp4,
      });
  return ffi::Error::Success();
}

ffi::Error Attend(Floats<3> queries, Any keys, Any values, Ints<2> page_table, Ints<1> context_lens,
                  Ints<1> query_starts, Floats<1> sinks, Ints<1> lookaheads, float scale, int64_t window,
                  float soft_cap, ffi::Result<Floats<3>> outputs) {
  kernels->attend({
      .queries = queries.typed_data(),
      .tokens = queries.dimensions()[0],
      .heads = queries.dimensions()[1],
      .cache = PagesOf(keys, values),
      .page_table = page_table.typed_data(),
      .rows = page_table.dimensions()[0],
      .max_pages = page_table.dimensions()[1],
      .context_lens = context_lens.typed_data(),
      .query_starts = UnlessEmpty(query_starts),
      .sinks = UnlessEmpty(sinks),
      .lookaheads = UnlessEmpty(lookaheads),
      .scale = scale,
      .window = window,
      .soft_cap = soft_cap,
      .outputs = outputs->typed_data(),
  });
  return ffi::Error::Success();
}

// The pools that it is given are the same memory as those that it returns.
ffi::Error StoreStep(Floats<3> qkv, Floats<3> cos, Floats<3> sin, Any, Any, Ints<1> pages, Ints<1> positions,
                     ffi::Result<Floats<3>> queries, ffi::Result<Any> keys, ffi::Result<Any> values) {
  RopeAndStore({
      .qkv = qkv.typed_data(),
      .tokens = queries->dimensions()[0],
      .heads = queries->dimensions()[1],
      .cos = cos.typed_data(),
      .sin = sin.typed_data(),
      .half = cos.dimensions()[2],
      .cache = PagesOf(*keys, *values),
      .pages = pages.typed_data(),
      .positions = positions.typed_data(),
      .queries = queries->typed_data(),
  });
  return ffi::Error::Success();
}

ffi::Error Zeros(ffi::Result<Any> zeros) {
  Zero(zeros->untyped_data(), zeros->size_bytes());
  return ffi::Error::Success();
}

// The best that this CPU has, among those with vectors of up to `most_bits`.
const Kernels* BestKernels([[maybe_unused]] int most_bits) {
#ifdef __x86_64__
  // Every CPU with AVX2 has F16C too.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && most_bits >= 512) return &kAvx512Kernels;
  if (has_avx2 && most_bits >= 256) return &kAvx2Kernels;
#endif
  return &kBaselineKernels;
}

}  // namespace

#pragma GCC visibility push(default)

// Returns the name of the instruction set. Weights that were packed before a change of it are of no use after.
extern "C" const char* meshserve_start(int threads, int most_bits) {
  StartThreads(threads);
  kernels = BestKernels(most_bits);
  return kernels->name;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_pack, Pack, ffi::Ffi::Bind().Arg<Any>().Attr<int64_t>("groups").Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    meshserve_unpack_rows, UnpackRows,
    ffi::Ffi::Bind().Arg<Any>().Arg<Floats<2>>().Arg<Ints<1>>().Attr<int64_t>("groups").Ret<Floats<2>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_matmul, Multiply,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<2>>()
                                  .Arg<Any>()
                                  .Arg<Floats<2>>()
                                  .Arg<Ints<1>>()
                                  .Attr<int64_t>("groups")
                                  .Attr<bool>("x_is_bfloat16")
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_matmul_with_lora, MultiplyWithLoRA,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<2>>()
                                  .Arg<Any>()
                                  .Arg<Floats<2>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Ints<1>>()
                                  .Attr<ffi::Span<const int64_t>>("ends")
                                  .Attr<bool>("x_is_bfloat16")
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_pack_panels, PackPanels,
                              ffi::Ffi::Bind().Arg<Any>().Attr<int64_t>("element_bytes").Attr<bool>("undo").Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_four_bit_matmul, MultiplyFourBit,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<2>>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Bytes>()
                                  .Arg<Floats<2>>()
                                  .Arg<Ints<1>>()
                                  .Attr<int64_t>("groups")
                                  .Attr<bool>("is_fp4")
                                  .Ret<Floats<2>>()
                                  .Ret<Floats<2>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_attention, Attend,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<3>>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Ints<2>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Arg<Floats<1>>()
                                  .Arg<Ints<1>>()
                                  .Attr<float>("scale")
                                  .Attr<int64_t>("window")
                                  .Attr<float>("soft_cap")
                                  .Ret<Floats<3>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_store, StoreStep,
                              ffi::Ffi::Bind()
                                  .Arg<Floats<3>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Floats<3>>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Ints<1>>()
                                  .Arg<Ints<1>>()
                                  .Ret<Floats<3>>()
                                  .Ret<Any>()
                                  .Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(meshserve_zeros, Zeros, ffi::Ffi::Bind().Ret<Any>());

#pragma GCC visibility pop

}  // namespace meshserve
