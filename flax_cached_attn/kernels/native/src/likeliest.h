// The top-k and top-p filters of sampling/filters.py, for a row that stays in one core's cache.
#pragma once

#include <cmath>

#include "simd.h"

namespace fca {

// One row of logits whose peak is 0.
class Likeliest {
 public:
  // Every token weighs 1 unless `by_mass`, and then as much as its probability, up to a factor.
  Likeliest(const float* logits, Index size, bool by_mass)
      : logits_(logits), size_(size), padded_(CeilDiv(size, kStep) * kStep) {
    static thread_local Scratch scratch;
    depths_ = scratch.Take(2 * padded_), weights_ = depths_ + padded_;
    for (Index i = 0; i < size; ++i) depths_[i] = std::fabs(logits[i]);
    std::fill(depths_ + size, depths_ + padded_, INFINITY);
    for (Index i = 0; i < padded_; i += kLanes) {
      Store(weights_ + i, by_mass ? Exp(-Load(depths_ + i)) : Splat(1));
    }
  }

  // Keeps the `k` likeliest tokens and any that tie with the last of them.
  void TopK(float k, float* kept) const { KeepAbove(Cut(k), /*keeps_ties=*/true, kept); }

  // Of the tokens that tie for the last place, only the first few that `p` needs are kept.
  void TopP(float p, float* kept) const {
    const float wanted = std::max(p * MassAbove(kInfinity), 1.f), depth = Cut(wanted);
    const float above = MassAbove(Read<int32_t>(&depth));
    KeepAbove(depth, /*keeps_ties=*/false, kept);
    for (Index i = 0, earlier = 0; i < size_; ++i) {
      if (depths_[i] != depth) continue;
      if (earlier && above + earlier * weights_[i] >= wanted) break;
      kept[i] = logits_[i], ++earlier;
    }
  }

 private:
  static constexpr int kSums = 4, kStep = kSums * kLanes;
  static constexpr int32_t kInfinity = 0x7f800000;

  // The weight of the tokens that lie less far below the peak than the float with these bits.
  float MassAbove(int32_t depth) const {
    Vec sums[kSums] = {};
    for (Index first = 0; first < padded_; first += kStep) {
      FCA_UNROLL for (int n = 0; n < kSums; ++n) {
        const Index i = first + n * kLanes;
        sums[n] += Read<Ints>(depths_ + i) < depth ? Load(weights_ + i) : Vec{};
      }
    }
    return Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // The least depth such that the tokens down to it weigh `wanted`, found bit by bit.
  float Cut(float wanted) const {
    int32_t known = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
      if (MassAbove(known | bit) < wanted) known |= bit;
    }
    known = std::min(known, kInfinity);
    return Read<float>(&known);
  }

  void KeepAbove(float depth, bool keeps_ties, float* kept) const {
    const float* const logits = logits_;
    for (Index i = 0, size = size_; i < size; ++i) {
      const float logit = logits[i];
      kept[i] = (-logit > depth) | (!keeps_ties & (-logit == depth)) ? -INFINITY : logit;
    }
  }

  const float* logits_;
  Index size_, padded_;
  float *depths_, *weights_;  // how far each logit is below the peak, and its weight
};

}  // namespace fca
