// A softmax-weighted sum of values, which takes in its keys a block at a time.
#pragma once

#include <cmath>
#include <limits>

#include "tiles.h"

namespace fca {

// The most keys in a block.
constexpr Index kBlock = 128;
constexpr float kLowest = std::numeric_limits<float>::lowest();

// What all the queries know about a block of keys that are stored as T.
template <class T>
struct KeyBlock {
  static constexpr bool kScaled = std::is_same_v<T, int8_t>;

  // The scales, which only int8 has, are `stride` apart. The mask may be null.
  KeyBlock(Index keys, const float* key_scale, const float* value_scale, Index stride,
           const bool* mask)
      : keys(keys), is_masked(mask) {
    for (Index j = 0; kScaled && j < Padded(keys); ++j) {
      key_scales[j] = j < keys ? key_scale[j * stride] : 0;
      value_scales[j] = j < keys ? value_scale[j * stride] : 0;
    }
    for (Index j = 0; mask && j < Padded(keys); ++j) {
      shown[j] = j < keys && mask[j];
      if (kScaled && !shown[j]) value_scales[j] = 0;  // it may be NaN
    }
  }

  Index keys;
  bool is_masked;
  alignas(64) float key_scales[kBlock], value_scales[kBlock], shown[kBlock];
};

// A query's state is its weighted sum of values, then its peak score and its total weight.
struct Softmax {
  Index value_dim;
  float scale;
  float softcap;      // 0: none
  const float* bias;  // or null
  Index bias_size;

  Index StateSize() const { return Padded(value_dim + 2); }
  float& Peak(float* state) const { return state[value_dim]; }
  float& Weight(float* state) const { return state[value_dim + 1]; }

  void Clear(float* state) const {
    std::fill_n(state, StateSize(), 0.f);
    Peak(state) = kLowest;
  }

  // Turns one query's scores into weights, and readies its state for the values that they weigh.
  // It sees keys `first` to `stop` of the block, whose bias starts at `bias[bias_at]`.
  template <class T>
  FCA_INLINE void Weigh(const KeyBlock<T>& block, float* scores, float* state, int32_t first,
                        int32_t stop, Index bias_at) const {
    constexpr bool kScaled = KeyBlock<T>::kScaled;
    const int32_t keys = block.keys;
    Vec peaks = Splat(Peak(state)), total{};
    if (!kScaled && !softcap && !bias && !block.is_masked && first == 0 && stop == Padded(keys)) {
      for (int32_t j = 0; j < keys; j += kLanes) {
        const Vec s = Load(scores + j) * scale;
        Store(scores + j, s);
        peaks = Max(s, peaks);
      }
    } else {
      for (int32_t j = 0; j < keys; j += kLanes) {
        Vec s = Load(scores + j) * scale;
        if constexpr (kScaled) s *= Load(block.key_scales + j);
        if (softcap) s = softcap * Tanh(s / softcap);
        if (bias) s += BiasAt(bias_at + j);
        if (block.is_masked) s = Load(block.shown + j) > Splat(0) ? s : Splat(-INFINITY);
        if (j < first || j + kLanes > stop) {
          const Bits from_first = (Bits)(LaneNumbers() + (j - first));
          s = from_first < uint32_t(std::max(stop - first, 0)) ? s : Splat(-INFINITY);
        }
        Store(scores + j, s);
        peaks = Max(s, peaks);
      }
    }
    // After the first blocks the peak seldom rises, so the weights need not wait for its value.
    if (AnyAbove(peaks, Peak(state))) {
      const float peak = Max(peaks);
      const Vec shrink = Exp(Splat(Peak(state) - peak));
      for (Index d = 0; d < StateSize(); d += kLanes) Store(state + d, Load(state + d) * shrink);
      Peak(state) = peak;
    }
    const float peak = Peak(state);
    for (int32_t j = 0; j < keys; j += kLanes) {
      const Vec weights = Exp(Load(scores + j) - peak);
      total += weights;
      Store(scores + j, kScaled ? weights * Load(block.value_scales + j) : weights);
    }
    Weight(state) += Sum(total);
  }

  // The states of one query for several runs of keys.
  struct Runs {
    float* first = nullptr;
    Index count = 0, stride = 0;
  };

  // Writes a query's output. `sink` is a score that has no value.
  void Finish(std::initializer_list<Runs> parts, float sink, float* output) const {
    const auto each_state = [&](auto f) {
      for (const Runs& runs : parts) {
        for (Index i = 0; i < runs.count; ++i) f(runs.first + i * runs.stride);
      }
    };
    float peak = std::max(kLowest, sink);
    each_state([&](float* state) { peak = std::max(peak, Peak(state)); });
    float weight = sink == -INFINITY ? 0 : Exp(Splat(sink - peak))[0];
    std::fill_n(output, value_dim, 0.f);
    each_state([&](float* state) {
      const float share = Exp(Splat(Peak(state) - peak))[0];
      weight += share * Weight(state);
      for (Index d = 0; d < value_dim; ++d) output[d] += share * state[d];
    });
    if (weight == 0) return;  // the mask or a bias of minus infinity has hidden every key
    for (Index d = 0, stop = value_dim; d < stop; ++d) output[d] /= weight;
  }

 private:
  // Consecutive entries of the bias. Lanes for keys out of sight may lie outside the table.
  __attribute__((noinline)) Vec BiasAtAnEnd(Index at) const {
    float lanes[kLanes] = {};
    for (Index i = std::max<Index>(at, 0); i < std::min(at + kLanes, bias_size); ++i) {
      lanes[i - at] = bias[i];
    }
    return Load(lanes);
  }
  FCA_INLINE Vec BiasAt(Index at) const {
    return at >= 0 && at + kLanes <= bias_size ? Load(bias + at) : BiasAtAnEnd(at);
  }
};

}  // namespace fca
