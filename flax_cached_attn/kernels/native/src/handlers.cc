// The entry points for jax.ffi. Every shape is checked here, before a kernel sees a pointer.

#include "attention_handler.h"
#include "buffers.h"
#include "distinct.h"
#include "likeliest.h"
#include "matmul.h"
#include "pages.h"
#include "peak.h"
#include "program.h"

namespace fca {
namespace {

using Scalar = ffi::BufferR0<ffi::S32>;

// Runs a product in this processor's fastest arithmetic. `narrow` and `rounded` are as in matmul.py.
template <class T>
void RunFastest(const Factors<T>& factors, const Workers& workers, [[maybe_unused]] bool narrow,
                [[maybe_unused]] bool rounded) {
  [[maybe_unused]] constexpr bool kInt8 = std::is_same_v<T, int8_t>, kBFloat16 = std::is_class_v<T>;
  [[maybe_unused]] const auto ran_in = [&](auto arithmetic) {
    const Matmul<T, decltype(arithmetic)> matmul(factors);
    if (!narrow || !arithmetic.Pays() || !matmul.Fits()) return false;
    matmul.Run(workers);
    return true;
  };
#ifdef __AVX512F__
  if constexpr (kBFloat16) if (ran_in(InBFloat16{})) return;
  if constexpr (kInt8) {
    // Larger groups are quicker and coarser. A model can bear them in the layers that widen.
    const bool widens = factors.columns >= 2 * factors.depth;
    if (rounded && (widens ? ran_in(InBytes<64>{}) : ran_in(InBytes<32>{}))) return;
  }
#endif
#ifdef __AVX2__
  if constexpr (kInt8) if (ran_in(InIntegers{})) return;
#endif
  Matmul<T>(factors).Run(workers);
}

// Calls f with a function that multiplies rows by the matrix of that number among the weights.
template <class F>
ffi::Error WithMatrices(ffi::ThreadPool pool, ffi::AnyBuffer weights, Index depth, Index columns,
                        bool is_bfloat16, bool transposed, bool rounded, bool narrow, const F& f) {
  const Index width = is_bfloat16 ? depth / 2 : depth;
  const auto run = [&](auto element) {
    using T = decltype(element);
    f([&](const float* x, Index number, float* y, Index rows) {
      const T* const matrix = static_cast<const T*>(weights.untyped_data()) + number * depth * columns;
      static thread_local DistinctRows distinct;
      const Index count = rows > 2 ? distinct.Find(x, rows, width) : rows;
      const float* const inputs = count < rows ? distinct.Gathered(x, width) : x;
      RunFastest<T>({inputs, matrix, y, count, depth, columns, transposed, is_bfloat16, rows},
                    Workers(pool), narrow, rounded);
      if (count < rows) distinct.Spread(Workers(pool), y, columns);
    });
    return ffi::Error::Success();
  };
  switch (weights.element_type()) {
    case ffi::F32: return rounded ? run(RoundedFloat{}) : run(float{});
    case ffi::BF16: return run(BFloat16{});
    case ffi::S8: return run(int8_t{});
    default: return ffi::Error::InvalidArgument("the weights must be float32, bfloat16 or int8");
  }
}

// Multiplies by each matrix of one layer of a stack. The weights may have any shape.
ffi::Error Product(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer weights,
                   Scalar layer, ffi::Result<ffi::BufferR3<ffi::F32>> y, bool transposed,
                   bool rounded, bool narrow) {
  if (x.dimensions().size() != 3) return ffi::Error::InvalidArgument("inputs must have three axes");
  const Index batch = x.dimensions()[0], rows = x.dimensions()[1], depth = x.dimensions()[2];
  const Index groups = y->dimensions()[0], columns = y->dimensions()[2];
  const Index size = groups * depth * columns, stored = weights.element_count();
  if (y->dimensions()[1] != rows || batch < 1 || groups % batch || size < 1 || stored < size ||
      stored % size) {
    return ffi::Error::InvalidArgument("the inputs and the weights do not fit together");
  }
  const bool is_bfloat16 = x.element_type() == ffi::BF16;
  if (is_bfloat16 ? depth % 2 || weights.element_type() == ffi::S8 : x.element_type() != ffi::F32) {
    return ffi::Error::InvalidArgument("inputs must be float32, or pairs of bfloat16 for float weights");
  }
  const Index first = std::clamp<Index>(*layer.typed_data(), 0, stored / size - 1) * groups;
  PreferHugePages(y->typed_data(), y->size_bytes());
  const float* const inputs = static_cast<const float*>(x.untyped_data());
  const Index per_batch = x.size_bytes() / sizeof(float) / batch;
  return WithMatrices(pool, weights, depth, columns, is_bfloat16, transposed, rounded, narrow, [&](auto multiply) {
    for (Index g = 0; g < groups && rows; ++g) {
      multiply(inputs + g / (groups / batch) * per_batch, first + g,
               y->typed_data() + g * rows * columns, rows);
    }
  });
}

// Multiplies each row by the matrix that its id names, and reads each such matrix once. A row whose
// id names none gets zeros.
ffi::Error Experts(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer weights,
                   Counts ids, ffi::Result<ffi::BufferR2<ffi::F32>> y, bool transposed,
                   bool rounded, bool narrow) {
  const Index rows = x.dimensions()[0], depth = x.dimensions()[1], columns = y->dimensions()[1];
  if (y->dimensions()[0] != rows || !HasShape(ids, {rows}) || depth * columns < 1) {
    return ffi::Error::InvalidArgument("the inputs, the ids and the result do not fit together");
  }
  static thread_local std::vector<std::pair<Index, Index>> order;  // a matrix and a row
  static thread_local Scratch scratch;
  order.clear();
  for (Index r = 0, matrices = weights.element_count() / (depth * columns); r < rows; ++r) {
    if (const Index id = ids.typed_data()[r]; 0 <= id && id < matrices) {
      order.emplace_back(id, r);
    } else {
      std::fill_n(y->typed_data() + r * columns, columns, 0.f);
    }
  }
  std::sort(order.begin(), order.end());
  return WithMatrices(pool, weights, depth, columns, false, transposed, rounded, narrow, [&](auto multiply) {
    for (auto group = order.begin(); group < order.end();) {
      const Index count = std::lower_bound(group, order.end(), std::pair(group->first, rows)) - group;
      float *const inputs = scratch.Take(count * (depth + columns)), *results = inputs + count * depth;
      for (Index i = 0; i < count; ++i) {
        std::copy_n(x.typed_data() + group[i].second * depth, depth, inputs + i * depth);
      }
      multiply(inputs, group->first, results, count);
      for (Index i = 0; i < count; ++i, ++group) {
        std::copy_n(results + i * columns, columns, y->typed_data() + group->second * columns);
      }
    }
  });
}

// Copies each row's real tokens into its slots, in one layer if the cache has further leading axes.
// The result is the first operand, in place.
ffi::Error Write(ffi::AnyBuffer old, ffi::AnyBuffer tokens, Counts offsets, Counts lengths,
                 Scalar layer, ffi::Result<ffi::AnyBuffer> cache) {
  const auto stack = cache->dimensions(), from = tokens.dimensions();
  const auto to = stack.last(std::min(from.size(), stack.size()));
  if (to.size() < 2 || from.size() != to.size() || from[0] != to[0] ||
      !std::equal(to.begin() + 2, to.end(), from.begin() + 2) || !HasShape(offsets, {to[0]}) ||
      !HasShape(lengths, {to[0]}) || tokens.element_type() != cache->element_type() ||
      old.untyped_data() != cache->untyped_data()) {
    return ffi::Error::InvalidArgument("the new tokens do not fit the cache");
  }
  if (cache->element_count() == 0) return ffi::Error::Success();

  Index layers = 1;
  for (size_t axis = 0; axis < stack.size() - to.size(); ++axis) layers *= stack[axis];
  const Index batch = to[0], capacity = to[1], time = from[1];
  const Index bytes = cache->size_bytes() / (layers * batch * capacity);
  const Index first_row = std::clamp<Index>(*layer.typed_data(), 0, layers - 1) * batch;
  for (Index b = 0; b < batch; ++b) {
    const Index offset = std::max(offsets.typed_data()[b], 0);
    const Index length = std::min<Index>(lengths.typed_data()[b], time);
    for (Index t = std::max<Index>(length - capacity, 0); t < length; ++t) {
      const Index slot = (first_row + b) * capacity + (offset + t) % capacity;
      std::memcpy(static_cast<char*>(cache->untyped_data()) + slot * bytes,
                  static_cast<const char*>(tokens.untyped_data()) + (b * time + t) * bytes, bytes);
    }
  }
  return ffi::Error::Success();
}

// Copies the rows of a table that `ids` name, clamped to the table.
ffi::Error Take(ffi::AnyBuffer table, Counts ids, ffi::Result<ffi::AnyBuffer> rows) {
  const auto from = table.dimensions(), to = rows->dimensions();
  if (from.size() < 1 || from[0] < 1 || to.size() != from.size() || !HasShape(ids, {to[0]}) ||
      !std::equal(to.begin() + 1, to.end(), from.begin() + 1) ||
      table.element_type() != rows->element_type()) {
    return ffi::Error::InvalidArgument("the result does not fit the table and the ids");
  }
  const Index bytes = table.size_bytes() / from[0];
  for (Index i = 0; i < to[0] && bytes; ++i) {
    const Index row = std::clamp<Index>(ids.typed_data()[i], 0, from[0] - 1);
    std::memcpy(static_cast<char*>(rows->untyped_data()) + i * bytes,
                static_cast<const char*>(table.untyped_data()) + row * bytes, bytes);
  }
  return ffi::Error::Success();
}

ffi::Error Zeros(ffi::RemainingRets results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    char* const data = static_cast<char*>(result.untyped_data());
    ZeroLazily(data, data + result.size_bytes());
  }
  return ffi::Error::Success();
}

// Sets all but each row's likeliest logits to minus infinity. A row's limit is `top_p` if
// `by_mass`, and otherwise `top_k`.
ffi::Error Filter(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> logits, Floats limits,
                  ffi::Result<ffi::BufferR2<ffi::F32>> kept, bool by_mass) {
  const Index rows = logits.dimensions()[0], size = logits.dimensions()[1];
  if (!HasShape(*kept, {rows, size}) || !HasShape(limits, {rows})) {
    return ffi::Error::InvalidArgument("the logits, the limits and the result do not fit together");
  }
  Workers(pool).EachRow(rows, size, [&](Index r) {
    const float *const row = logits.typed_data() + r * size, limit = limits.typed_data()[r];
    float* const to = kept->typed_data() + r * size;
    if (by_mass ? limit >= 1 : limit == 0) return void(std::copy_n(row, size, to));
    const Likeliest likeliest(row, size, by_mass);
    by_mass ? likeliest.TopP(limit, to) : likeliest.TopK(limit, to);
  });
  return ffi::Error::Success();
}

ffi::Error Peaks(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> logits, ffi::Result<Counts> tokens,
                 ffi::Result<Floats> greatest, ffi::Result<Floats> log_masses) {
  const Index rows = logits.dimensions()[0], size = logits.dimensions()[1];
  if (size < 1 || !HasShape(*tokens, {rows}) || !HasShape(*greatest, {rows}) ||
      !HasShape(*log_masses, {rows})) {
    return ffi::Error::InvalidArgument("the logits and the results do not fit together");
  }
  Workers(pool).EachRow(rows, size, [&](Index r) {
    const Peak peak = Peak::Of(logits.typed_data() + r * size, size);
    tokens->typed_data()[r] = peak.token;
    greatest->typed_data()[r] = peak.logit;
    log_masses->typed_data()[r] = peak.log_mass;
  });
  return ffi::Error::Success();
}

// A kernel's code is negative, in the order of `KERNELS` in program.py.
ffi::Error Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
               ffi::Span<const int64_t> code) try {
  for (Program program(pool, args, results, code); !program.Ended();) {
    switch (const Index next = program.Next()) {
      case -1: program.Call(Product); break;
      case -2: program.Call(Experts); break;
      case -3: program.Call(Attend); break;
      case -4: program.Call(Write); break;
      case -5: program.Call(Take); break;
      default: program.Evaluate(/*is_sum=*/next);
    }
  }
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_run, Run,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets()
        .Attr<ffi::Span<const int64_t>>("code"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_experts, Experts,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<ffi::BufferR2<ffi::F32>>().Arg<ffi::AnyBuffer>().Arg<Counts>()
        .Ret<ffi::BufferR2<ffi::F32>>()
        .Attr<bool>("transposed").Attr<bool>("rounded").Attr<bool>("narrow"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_matmul, Product,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Scalar>()
        .Ret<ffi::BufferR3<ffi::F32>>()
        .Attr<bool>("transposed").Attr<bool>("rounded").Attr<bool>("narrow"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_write, Write,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Counts>().Arg<Counts>()
        .Arg<Scalar>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_take, Take, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Counts>().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(fca_zeros, Zeros, ffi::Ffi::Bind().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_filter, Filter,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR2<ffi::F32>>().Arg<Floats>()
        .Ret<ffi::BufferR2<ffi::F32>>().Attr<bool>("by_mass"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    fca_peaks, Peaks,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR2<ffi::F32>>()
        .Ret<Counts>().Ret<Floats>().Ret<Floats>());

extern "C" void fca_limit_threads(int count) { Workers::most_threads = std::max(count, 1); }

// Whether the processor has instructions for bfloat16, and whether these kernels use them.
#ifdef __AVX512F__
extern "C" int fca_has_bfloat16() { return __builtin_cpu_supports("avx512bf16"); }
extern "C" int fca_uses_bfloat16() { return InBFloat16::Pays(); }
#else
extern "C" int fca_has_bfloat16() { return 0; }
extern "C" int fca_uses_bfloat16() { return 0; }
#endif

// The version of XLA's interface that this was built against.
extern "C" int fca_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int fca_ffi_minor() { return XLA_FFI_API_MINOR; }

// Asked of the baseline library: 0 if only it can run here, 1 for AVX2, 2 for AVX-512.
extern "C" int fca_widest_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")
             ? 2 : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop

}  // namespace fca
