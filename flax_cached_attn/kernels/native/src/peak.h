// The reductions of sampling/peaks.py, for a row of logits that stays in one core's cache.
#pragma once

#include <cmath>

#include "simd.h"

namespace fca {

struct Peak {
  int32_t token;  // the first that has the greatest logit
  float logit, log_mass;

  // One NaN makes both numbers NaN.
  static Peak Of(const float* logits, Index size) {
    Vec greatest = Splat(-INFINITY), nans{};
    EachVector(logits, size, [&](Vec v) {
      greatest = Max(v, greatest), nans = v != v ? Splat(1) : nans;
    });
    if (Sum(nans) > 0) return {0, NAN, NAN};

    const float logit = Max(greatest), below = std::nextafter(logit, -INFINITY);
    Index first = 0;
    // Just below zero lies a subnormal number, which the processor may take for zero.
    if (std::isnormal(logit)) {
      while (first + kLanes < size && !AnyAbove(Load(logits + first), below)) first += kLanes;
    }
    const int32_t token = std::find(logits + first, logits + size - 1, logit) - logits;
    if (std::isinf(logit)) return {token, logit, NAN};

    double total = 0;  // of the blocks' sums, so that a large vocabulary loses no precision
    for (Index start = 0; start < size; start += kBlock) {
      Vec sum{};
      EachVector(logits + start, std::min(kBlock, size - start), [&](Vec v) { sum += Exp(v - logit); });
      total += Sum(sum);
    }
    return {token, logit, float(std::log(total))};
  }

 private:
  static constexpr Index kBlock = 32 * kLanes;

  // The last vector is filled up with minus infinity.
  template <class F>
  static FCA_INLINE void EachVector(const float* logits, Index size, const F& f) {
    Index i = 0;
    for (; i + kLanes <= size; i += kLanes) f(Load(logits + i));
    if (i == size) return;
    Vec last = Splat(-INFINITY);
    std::memcpy(&last, logits + i, (size - i) * sizeof(float));
    f(last);
  }
};

}  // namespace fca
