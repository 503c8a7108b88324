// Evaluates an elementwise expression of strided arrays, or its sum over the last axis, in float32.
//
// It goes through a row in blocks, so that the values between its steps stay in the first cache.
#pragma once

#include "buffers.h"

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

// One row of an array of float32, bfloat16 or bytes.
struct Strip {
  char* data;
  Index width, stride;  // of an element, in bytes; and how many elements apart they are

  // Some elements as whole vectors of floats, which are put in `spare` unless they are so already.
  FCA_INLINE const float* Get(Index first, Index count, float* spare) const {
    if (IsPlain(count)) return reinterpret_cast<float*>(data) + first;
    if (width == 4) return Convert<float>(first, count, spare);
    return width == 2 ? Convert<BFloat16>(first, count, spare) : Convert<int8_t>(first, count, spare);
  }

  // The values must be exact in the array's type.
  FCA_INLINE void Put(Index first, Index count, const float* values) const {
    const auto put = [&, *this](auto convert) {
      auto* const to = reinterpret_cast<decltype(convert(0))*>(data) + first * stride;
      for (Index i = 0; i < count; ++i) to[i * stride] = convert(i);
    };
    if (width == 4) return put([=](Index i) { return values[i]; });
    if (width == 1) return put([=](Index i) { return int8_t(values[i]); });
    put([=](Index i) {  // A NaN may have its payload only in the bits that are dropped.
      return uint16_t(Read<uint32_t>(values + i) >> 16 | (values[i] != values[i]) << 6);
    });
  }

  bool IsPlain(Index count) const { return width == 4 && stride == 1 && count % kLanes == 0; }

  template <class T>
  FCA_INLINE const float* Convert(Index first, Index count, float* to) const {
    const T* const from = reinterpret_cast<T*>(data) + first * stride;
    Index i = 0;
    if (stride == 0) {
      for (const Vec all = Splat(ToFloat(*from)); i < count; i += kLanes) Store(to + i, all);
    }
    for (; stride == 1 && i + kLanes <= count; i += kLanes) Store(to + i, Load(from + i));
    if (i < count) Store(to + Padded(count) - kLanes, Vec{});
    for (; i < count; ++i) to[i] = ToFloat(from[i * stride]);
    return to;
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
    const Index shares = std::min(rows, workers.For(rows * shape[rank - 1] * steps, 1 << 16));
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
    alignas(64) float spare[kMostArrays][kBlock];
    const Strip& result = strips[0];
    double total = 0;  // of the blocks' sums, so that a long row loses no precision
    for (Index first = 0, size = shape[rank - 1]; first < size; first += kBlock) {
      const Index count = std::min<Index>(kBlock, size - first);
      float* const last = result.IsPlain(count) ? reinterpret_cast<float*>(result.data) + first : spare[0];
      const float* stack[kMostArrays];
      for (Index s = 0, top = -1, loaded = 0; s < steps; ++s) {
        top += 1 - Operands(Step(step[s]));
        float* const to = s == steps - 1 ? last : spare[top];
        stack[top] = Step(step[s]) == Step::kLoad ? strips[++loaded].Get(first, count, to)
                                                  : Apply(Step(step[s]), stack + top, count, to);
      }
      if (is_sum) {
        Vec sum{};
        for (Index i = 0; i < count; i += kLanes) {
          sum += LaneNumbers() < int32_t(count - i) ? Load(stack[0] + i) : Vec{};
        }
        total += Sum(sum);
      } else if (!result.IsPlain(count)) {
        result.Put(first, count, stack[0]);
      } else if (stack[0] != last) {
        std::copy_n(stack[0], count, last);
      }
    }
    if (const float rounded = total; is_sum) result.Put(0, 1, &rounded);
  }

  static FCA_INLINE const float* Apply(Step step, const float* const* operands, Index count, float* to) {
#define FCA_STEP(name, value)                                                                   \
  case Step::name: {                                                                            \
    constexpr int kLast = Operands(Step::name) - 1;                                             \
    const float *x = operands[0], *y = operands[kLast > 0], *z = operands[kLast];               \
    for (Index i = 0; i < count; i += kLanes) {                                                 \
      [[maybe_unused]] const Vec a = Load(x + i), b = Load(y + i), c = Load(z + i);             \
      Store(to + i, value);                                                                     \
    }                                                                                           \
    return to;                                                                                  \
  }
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
      FCA_STEP(kSelect, a != 0.f ? c : b)
      default: return to;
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
