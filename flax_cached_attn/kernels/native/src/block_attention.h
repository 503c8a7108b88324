// Adds keys and values, a block at a time, to the states of some queries of one KV head.
#pragma once

#include "softmax.h"

namespace fca {

// Up to so many queries read a block where it lies. For more, a packed copy pays.
constexpr Index kFewRows = 24;

// What one query sees: the keys from `first` to `stop`. Key k has the bias at `bias_at + k`.
struct Sight { Index first, stop, bias_at; };

template <class T>
class BlockAttention {
 public:
  static Index ScratchSize(Index key_dim, Index value_dim) {
    return kBlock * (kFewRows + key_dim + Padded(value_dim));
  }

  // If `narrow`, the queries are bfloat16, and the weights of the values may be rounded to it.
  BlockAttention(float* scratch, const Softmax& softmax, Index key_dim, bool packs,
                 [[maybe_unused]] bool narrow)
      : softmax_(softmax), key_dim_(key_dim), value_dim_(softmax.value_dim), packs_(packs),
        scores_{scratch, kBlock}, key_copy_{scores_[kFewRows], kBlock},
        value_copy_{key_copy_[key_dim], Padded(value_dim_)} {
#ifdef __AVX512F__
    const bool fits = key_dim % (2 * kLanes) == 0 && value_dim_ % (2 * kLanes) == 0;
    in_bfloat16_ = std::is_same_v<T, BFloat16> && packs && narrow && fits && InBFloat16::Pays();
#endif
  }

  // The keys and values that are read after this block, which are fetched meanwhile.
  Lookahead next_keys, next_values;

  // Copies a query in the form that `Add` takes, into `Padded(key_dim)` floats.
  void Encode(const float* query, float* to) const {
    InArithmetic([&](auto arithmetic) { arithmetic.Encode(query, key_dim_, to); });
  }

  // The block's first key has the number `first_key` in the queries' `sights`.
  void Add(Rows<const float> queries, const Sight* sights, Rows<float> states, Index rows,
           Rows<const T> k, Rows<const T> v, const KeyBlock<T>& block, Index first_key) {
    const Index keys = block.keys;
    const Rows<const float> weights{scores_.data, kBlock};
    if (!packs_) {
      MultiplyTransposed(queries, k, scores_, rows, key_dim_, keys, next_keys);
      Weigh(sights, states, rows, block, first_key);
      return Multiply(weights, v, states, rows, keys, value_dim_, true, &next_values);
    }
    InArithmetic([&](auto arithmetic) {
      using A = decltype(arithmetic);
      const auto packed_keys = PackTransposed<A>(k, key_copy_, key_dim_, keys);
      const auto packed_values = Pack<A>(v, value_copy_, keys, value_dim_);
      // A few rows go through all the steps together, so that they stay in the first-level cache.
      const Index size = sizeof(T), tile = 2 * kTileRows;
      const Index share = CeilDiv(keys, CeilDiv(rows, tile));
      RowsAhead later_keys{next_keys.next, k.stride * size, key_dim_ * size, keys, share};
      RowsAhead later_values{next_values.next, v.stride * size, value_dim_ * size, keys, share};
      for (Index r = 0; r < rows; r += tile) {
        const Index count = std::min(tile, rows - r);
        later_keys.Advance();
        Multiply<A>(queries.From(r, 0), packed_keys, scores_, count, key_dim_ / A::kTerms,
                    Padded(keys), false);
        Weigh(sights + r, states.From(r, 0), count, block, first_key);
        for (Index i = 0; A::kTerms > 1 && i < count; ++i) A::Encode(scores_[i], keys, scores_[i]);
        later_values.Advance();
        Multiply<A>(weights, packed_values, states.From(r, 0), count, CeilDiv(keys, A::kTerms),
                    value_dim_, true);
      }
    });
  }

 private:
  template <class F>
  FCA_INLINE void InArithmetic(const F& f) const {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (in_bfloat16_) return f(InBFloat16{});
    }
#endif
    f(InFloat32{});
  }

  __attribute__((noinline)) void Weigh(const Sight* sights, Rows<float> states, Index rows,
                                       const KeyBlock<T>& block, Index first_key) const {
    const Softmax softmax = softmax_;  // a copy stays in registers
    for (Index r = 0; r < rows; ++r) {
      const auto in_block = [&](Index key) { return std::clamp<Index>(key - first_key, 0, block.keys); };
      softmax.Weigh(block, scores_[r], states[r], in_block(sights[r].first), in_block(sights[r].stop),
                    sights[r].bias_at + first_key);
    }
  }

  const Softmax& softmax_;
  Index key_dim_, value_dim_;
  bool packs_, in_bfloat16_ = false;
  Rows<float> scores_, key_copy_, value_copy_;
};

}  // namespace fca
