// Evaluates an elementwise expression of strided arrays, or its sum over the last axis, in float32.
//
// It goes through a row a few vectors at a time, and keeps the top of its stack in registers.
#pragma once

#include "buffers.h"
#include "parallel.h"
#include "tiles.h"

namespace fca {

// In the order of `STEPS` in program.py. Each replaces its operands on a stack by its result.
// Truth values are 0 and 1.
enum class Step : Index {
  kLoad, kRound, kAbs, kNeg, kSquare, kCube, kSqrt, kRsqrt, kTanh, kLogistic,
  kAdd, kSub, kMul, kDiv, kMax, kMin, kLessOrEqual, kSelect, kCount
};

constexpr int Operands(Step step) {
  return (step > Step::kLoad) + (step >= Step::kAdd) + (step >= Step::kSelect);
}

template <int N, class F>
FCA_INLINE void Each(F&& f) {
  FCA_UNROLL for (int i = 0; i < N; ++i) f(i);
}

// One row of an array of float32, bfloat16 or bytes.
struct Strip {
  char* data;
  Index width, stride;  // of an element, in bytes; and how many elements apart they are

  // Reads `count` elements, which must fill the N vectors unless N is 1.
  template <int N>
  FCA_INLINE void Get(Index first, Index count, Vec (&to)[N]) const {
    WithType([&](auto* row) FCA_INLINED {
      if (stride == 0) {
        const Vec all = Splat(ToFloat(*row));
        Each<N>([&](int i) FCA_INLINED { to[i] = all; });
      } else if (stride == 1 && count == N * kLanes) {
        Lookahead(row + first, kAhead).Advance<N * kLanes * sizeof(*row)>();
        Each<N>([&](int i) FCA_INLINED { to[i] = Load(row + first + i * kLanes); });
      } else {
        float values[N * kLanes] = {};
        for (Index i = 0; i < count; ++i) values[i] = ToFloat(row[(first + i) * stride]);
        Each<N>([&](int i) FCA_INLINED { to[i] = Load(values + i * kLanes); });
      }
    });
  }

  // The values must be exact in the array's type.
  template <int N>
  FCA_INLINE void Put(Index first, Index count, const Vec (&from)[N]) const {
    WithType([&](auto* row) FCA_INLINED {
      if (stride == 1 && count == N * kLanes) {
        Lookahead(row + first, kAhead).Advance<N * kLanes * sizeof(*row)>();
        Each<N>([&](int i) FCA_INLINED { Store(row + first + i * kLanes, from[i]); });
      } else {
        std::remove_pointer_t<decltype(row)> values[N * kLanes];
        Each<N>([&](int i) FCA_INLINED { Store(values + i * kLanes, from[i]); });
        for (Index i = 0; i < count; ++i) row[(first + i) * stride] = values[i];
      }
    });
  }

 private:
  // In bytes. Large arrays are in the last cache or in another core's, and mostly read in order.
  static constexpr Index kAhead = 4096;

  template <class F>
  FCA_INLINE void WithType(F&& f) const {
    if (width == 4) return f(reinterpret_cast<float*>(data));
    width == 2 ? f(reinterpret_cast<BFloat16*>(data)) : f(reinterpret_cast<int8_t*>(data));
  }
};

struct Expression {
  static constexpr int kMostAxes = 8, kMostArrays = 12, kBlock = 256;

  bool is_sum;
  Index rank, steps, arrays;
  const Index *shape, *step;
  // The result, and then one for each load. A sum's result has a stride of 0 along the last axis.
  Strip array[kMostArrays];
  const Index* strides[kMostArrays];

  void Run(const Workers& workers) const {
    Index rows = 1;
    for (Index axis = 0; axis < rank - 1; ++axis) rows *= shape[axis];
    const Index shares = workers.SharesOf(rows, shape[rank - 1]);
    workers.Run(shares, [&](Index i) { OnRows(rows * i / shares, rows * (i + 1) / shares); });
  }

 private:
  __attribute__((noinline)) void OnRows(Index first, Index stop) const {
    Strip strips[kMostArrays];
    Index index[kMostAxes];
    std::copy_n(array, arrays, strips);
    const auto move = [&](Index axis, Index by) {
      for (Index a = 0; a < arrays; ++a) strips[a].data += by * strides[a][axis] * strips[a].width;
    };
    for (Index axis = rank - 2, rest = first; axis >= 0; rest /= shape[axis--]) {
      move(axis, index[axis] = rest % shape[axis]);
    }
    for (Index row = first; OnRow(strips), ++row < stop;) {
      Index axis = rank - 2;
      for (; ++index[axis] == shape[axis]; index[axis--] = 0) move(axis, 1 - shape[axis]);
      move(axis, 1);
    }
  }

  FCA_INLINE void OnRow(const Strip* strips) const {
    double total = 0;  // of the blocks' sums, so that a long row loses no precision
    for (Index first = 0, size = shape[rank - 1]; first < size; first += kBlock) {
      Vec sum{};
      OnElements<kRegisters / 4>(strips, first, std::min<Index>(first + kBlock, size), sum);
      if (is_sum) total += Sum(sum);
    }
    if (is_sum) *reinterpret_cast<float*>(strips[0].data) = total;
  }

  // Takes N vectors at a time, and what is left over by halves.
  template <int N>
  FCA_INLINE void OnElements(const Strip* strips, Index first, Index stop, Vec& sum) const {
    for (; N == 1 ? first < stop : first + N * kLanes <= stop; first += N * kLanes) {
      const Index count = N == 1 ? std::min<Index>(kLanes, stop - first) : N * kLanes;
      Vec values[N] = {};
      Evaluate(strips + 1, first, count, values);
      if (!is_sum) {
        strips[0].Put(first, count, values);
      } else {
        if (N == 1) values[0] = LaneNumbers() < int32_t(count) ? values[0] : Vec{};
        Each<N>([&](int i) FCA_INLINED { sum += values[i]; });
      }
    }
    if constexpr (N > 1) OnElements<N / 2>(strips, first, stop, sum);
  }

  template <int N>
  FCA_INLINE void Evaluate(const Strip* loads, Index first, Index count, Vec (&top)[N]) const {
    Vec stack[kMostArrays][N], (*below)[N] = stack;
    loads++->Get(first, count, top);
    for (const Index *next = step + 1, *const stop = step + steps; next < stop;) {
      Step now = Step(*next++);
      Vec left[N];
      if (now == Step::kLoad) {
        Each<N>([&](int i) FCA_INLINED { left[i] = top[i]; });
        loads++->Get(first, count, top);
        // If the next step takes both values, the earlier value need not go on the stack.
        if (Operands(now = Step(*next)) < 2) {
          ++below, Each<N>([&](int i) FCA_INLINED { (*below)[i] = left[i]; });
          continue;
        }
        ++next;
      } else if (Operands(now) < 2) {
        Apply(now, top, top, top);
        continue;
      } else {
        Each<N>([&](int i) FCA_INLINED { left[i] = (*below)[i]; }), --below;
      }
      Apply(now, *below, left, top);
      below -= now == Step::kSelect;
    }
  }

  // Replaces the last of these operands by the result. A step takes as many as it needs from the end.
  template <int N>
  static FCA_INLINE void Apply(Step step, const Vec (&first)[N], const Vec (&second)[N], Vec (&last)[N]) {
#define FCA_STEP(name, value)                                                          \
  case Step::name:                                                                     \
    return Each<N>([&](int i) FCA_INLINED {                                            \
      [[maybe_unused]] const Vec a = Operands(Step::name) == 1 ? last[i] : second[i], b = last[i]; \
      last[i] = value;                                                                 \
    });
    switch (step) {
      FCA_STEP(kRound, RoundToBFloat16(a))
      FCA_STEP(kAbs, (Vec)((Bits)a & 0x7fffffff))
      FCA_STEP(kNeg, -a)
      FCA_STEP(kSquare, a * a)
      FCA_STEP(kCube, a * a * a)
      FCA_STEP(kSqrt, Sqrt(a))
      FCA_STEP(kRsqrt, 1.f / Sqrt(a))
      FCA_STEP(kTanh, Tanh(a))
      FCA_STEP(kLogistic, Logistic(a))
      FCA_STEP(kAdd, a + b)
      FCA_STEP(kSub, a - b)
      FCA_STEP(kMul, a * b)
      FCA_STEP(kDiv, a / b)
      // As in XLA, NaN wins, and 0 is greater than -0.
      FCA_STEP(kMax, a == b ? (Vec)((Bits)a & (Bits)b) : (a > b) | (a != a) ? a : b)
      FCA_STEP(kMin, a == b ? (Vec)((Bits)a | (Bits)b) : (a < b) | (a != a) ? a : b)
      FCA_STEP(kLessOrEqual, a <= b ? Splat(1) : Vec{})
      FCA_STEP(kSelect, first[i] != 0.f ? b : a)
      default: __builtin_unreachable();
    }
#undef FCA_STEP
  }

  static FCA_INLINE Vec Sqrt(Vec x) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
  }

  static FCA_INLINE Vec Logistic(Vec x) {
    const Vec e = Exp(x < 0.f ? x : -x);
    return (x < 0.f ? e : Splat(1)) / (1.f + e);
  }
};

}  // namespace fca
