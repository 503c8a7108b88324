// Causal attention over a cache, read in place, with an online softmax.
//
// Position p is in slot p % capacity. Only slots that some query can see are read, so stale
// ones cost nothing and cannot reach a result.
#pragma once

#include <cmath>
#include <limits>
#include <numeric>

#include "parallel.h"
#include "tiles.h"

namespace fca {

template <class T>
struct KeysAndValues {
  const T *key, *value;                 // [batch, tokens, kv_heads, key_dim or value_dim]
  const float *key_scale, *value_scale; // [batch, tokens, kv_heads]; read for int8 only
};

template <class T>
struct Attention {
  const float* query;                   // [batch, time, heads, key_dim]
  KeysAndValues<T> cache;               // `capacity` tokens in a row
  KeysAndValues<T> unstored;            // the queries' own tokens if the cache lacks them, or null
  const int32_t *offsets, *lengths;     // [batch]
  const int32_t *ahead, *behind;        // [batch, time], or null
  const float* bias;                    // [heads, distances], or null
  const float* sinks;                   // [heads], or null
  const bool* key_mask;                 // [batch, capacity], or null
  float* output;                        // [batch, time, heads, value_dim]
  Index batch, time, heads, kv_heads, key_dim, value_dim, capacity;
  Index distances, bias_origin;  // distance d is in column bias_origin - d of the bias
  Index window;   // 0: none
  float scale, softcap;  // softcap 0: none

  void Run(const Workers& workers) const {
    Index work = 0;
    for (Index b = 0; b < batch; ++b) work += Keys(Whole(b)) * time * heads * key_dim;
    const Index threads = workers.For(work, 1 << 15);
    time * Group() <= kFewRows ? SplitKeys(workers, threads) : SplitQueries(workers);
  }

 private:
  static constexpr Index kBlock = 64, kFewRows = 24;
  static constexpr bool kScaled = std::is_same_v<T, int8_t>;
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  // Some queries of one batch row, and the range of positions that they attend to. The row has
  // `length` real queries, the first at position `offset`.
  struct Span { Index b, offset, length, first_query, stop_query, first_key, stop_key; };

  // Where a block of scores begins. `query` and `key` count from the row's first query, and the
  // scales and the mask start at that key.
  struct Corner {
    Index query, key, kv_head;
    const float *key_scale, *value_scale;
    const bool* mask;
  };

  Index Group() const { return heads / kv_heads; }
  static Index Keys(const Span& s) { return s.stop_key - s.first_key; }
  Index RowCount(const Span& s) const { return (s.stop_query - s.first_query) * Group(); }

  // A query's running softmax is its weighted sum of values, then its peak score and total weight.
  Index StateSize() const { return Padded(value_dim + 2); }
  float& Peak(float* state) const { return state[value_dim]; }
  float& Weight(float* state) const { return state[value_dim + 1]; }

  // Query t sees the keys from `FirstSeen` to `StopSeen`, which count from the row's first query.
  Index FirstSeen(const Span& s, Index t) const {
    const Index held = capacity + (unstored.key ? time : 0);
    Index most = (window ? std::min(window, held) : held) - 1;
    if (behind) most = std::clamp<Index>(behind[s.b * time + t], 0, most);
    return std::max(t - most, -s.offset);
  }
  Index StopSeen(const Span& s, Index t) const {
    return ahead ? std::clamp<Index>(t + 1 + ahead[s.b * time + t], t + 1, s.length) : t + 1;
  }

  // Offsets and lengths are clamped here, and everything else is derived from the result.
  Span Queries(Index b, Index first, Index stop) const {
    const Index limit = window ? std::numeric_limits<int32_t>::max() : capacity;
    const Index offset = std::clamp<Index>(offsets[b], 0, limit);
    const Index length = std::min({time, Index{lengths[b]}, unstored.key ? time : limit - offset});
    stop = std::min(stop, length);
    if (stop <= first) return {b, offset, length, first, first, 0, 0};
    Span s{b, offset, length, first, stop, offset + first, offset + stop};
    for (Index t = first; t < stop; ++t) {
      s.first_key = std::min(s.first_key, offset + FirstSeen(s, t));
      s.stop_key = std::max(s.stop_key, offset + StopSeen(s, t));
    }
    // Masked keys at the end, such as the padding of a source, are not read at all.
    if (key_mask && !window) {
      while (s.stop_key > s.first_key && !key_mask[b * capacity + s.stop_key - 1]) --s.stop_key;
    }
    return s;
  }
  Span Whole(Index b) const { return Queries(b, 0, time); }

  // Few queries are bound by memory. A task takes a run of keys for all heads, which is one
  // stretch of the cache, and the runs' states are merged at the end.
  void SplitKeys(const Workers& workers, Index threads) const {
    const Index runs = threads / std::gcd(threads, batch);
    const Index per_head = time * Group() * StateSize(), per_task = kv_heads * per_head;
    static thread_local Scratch scratch;
    float* const states = scratch.Take(batch * runs * per_task);

    const auto task = [&](Index i) {
      Span span = Whole(i / runs);
      const Index first = span.first_key, keys = Keys(span);
      span.first_key = first + keys * (i % runs) / runs;
      span.stop_key = first + keys * (i % runs + 1) / runs;
      Accumulate(span, 0, kv_heads, states + i * per_task, per_head);
    };
    if (threads > 1) {
      workers.Run(batch * runs, task);
    } else {
      for (Index b = 0; b < batch; ++b) task(b);
    }
    for (Index b = 0; b < batch; ++b) {
      for (Index h = 0; h < kv_heads; ++h) {
        Finish(Whole(b), time, h, states + b * runs * per_task + h * per_head, runs, per_task);
      }
    }
  }

  // Many queries are bound by arithmetic. A task takes a block of them for one head.
  void SplitQueries(const Workers& workers) const {
    const Index size = EvenTile(time, CeilDiv(192, Group())), blocks = CeilDiv(time, size);
    workers.Run(blocks * batch * kv_heads, [&](Index i) {
      // Late queries see the most keys, so they go first.
      const Index first = (blocks - 1 - i / (batch * kv_heads)) * size, h = i % kv_heads;
      const Span span = Queries(i / kv_heads % batch, first, first + size);
      static thread_local Scratch scratch;
      float* const states = scratch.Take(size * Group() * StateSize());
      Accumulate(span, h, h + 1, states, 0);
      Finish(span, std::min(time, first + size), h, states, 1, 0);
    });
  }

  void Accumulate(const Span& span, Index first_head, Index stop_head, float* states,
                  Index per_head) const {
    const Index rows = RowCount(span), head_count = stop_head - first_head;
    const Index query_stride = Padded(key_dim), per_query = rows * query_stride;
    static thread_local Scratch scratch;
    float* const queries =
        scratch.Take(head_count * per_query + kBlock * (rows + key_dim + Padded(value_dim)));
    const Rows<float> scores{queries + head_count * per_query, kBlock};
    const Rows<float> key_copy{scores[rows], kBlock};
    const Rows<float> value_copy{key_copy[key_dim], Padded(value_dim)};

    for (Index h = 0; h < head_count; ++h) {
      for (Index r = 0; r < rows; ++r) {
        const float* from = query + HeadIndex(span, first_head + h, r) * key_dim;
        float* to = queries + h * per_query + r * query_stride;
        for (Index d = 0; d < key_dim; ++d) to[d] = from[d] * scale;
        float* state = states + h * per_head + r * StateSize();
        std::fill_n(state, StateSize(), 0.f);
        Peak(state) = kLowest;
      }
    }

    // With few rows, a block is also how far ahead memory is asked for: about 32 KB is best.
    // With AVX-512, wide tokens are read a fifth faster in fours, if there are too few rows to feel
    // the softmax. With AVX2 they are read a quarter slower that way.
    const Index fewest = kLanes == 16 && rows <= 2 ? 4 : 16;
    const Index token_bytes = std::max<Index>(kv_heads * key_dim * sizeof(T), 1);
    const Index streamed = std::clamp<Index>(2048 / token_bytes * 16, fewest, kBlock);
    const Index block = rows > kFewRows ? kBlock : streamed;
    Index first_query = span.first_query;
    for (Index position = span.first_key, keys; position < span.stop_key; position += keys) {
      const Index first_key = position - span.offset;
      const bool is_unstored = unstored.key && first_key >= 0;
      const KeysAndValues<T>& from = is_unstored ? unstored : cache;
      const Index slots = is_unstored ? time : capacity;
      const Index slot = is_unstored ? first_key : position % capacity;
      keys = std::min({block, span.stop_key - position, slots - slot});
      if (unstored.key && !is_unstored) keys = std::min(keys, -first_key);
      // The first queries may see none of this block, nor of a later one.
      while (StopSeen(span, first_query) <= first_key) ++first_query;
      const Index skip = (first_query - span.first_query) * Group();
      const Index busy = rows - skip;
      const Index next = (span.b * slots + slot + keys) * kv_heads;
      Lookahead next_keys(from.key, next * key_dim * sizeof(T));
      Lookahead next_values(from.value, next * value_dim * sizeof(T));

      for (Index h = 0; h < head_count; ++h) {
        const Index token = (span.b * slots + slot) * kv_heads + first_head + h;
        const Rows<const T> k{from.key + token * key_dim, kv_heads * key_dim};
        const Rows<const T> v{from.value + token * value_dim, kv_heads * value_dim};
        const Rows<const float> q{queries + h * per_query + skip * query_stride, query_stride};
        const Rows<float> state{states + h * per_head + skip * StateSize(), StateSize()};
        const Rows<const float> weights{scores.data, kBlock};

        if (busy > kFewRows) {
          const auto packed = PackTransposed(k, key_copy, keys, key_dim);
          Multiply(q, packed, scores, busy, key_dim, Padded(keys), false);
        } else {
          MultiplyTransposed(q, k, scores, busy, key_dim, keys, next_keys);
        }
        const Index scale_at = kScaled ? token : 0;
        const Corner corner{first_query, first_key, first_head + h,
                            from.key_scale + scale_at, from.value_scale + scale_at,
                            key_mask ? key_mask + span.b * capacity + slot : nullptr};
        bias ? Softmax<true>(span, corner, scores, state, busy, keys)
             : Softmax<false>(span, corner, scores, state, busy, keys);
        if (busy > kFewRows) {
          const auto packed = Pack(v, value_copy, keys, value_dim);
          Multiply(weights, packed, state, busy, keys, value_dim, true);
        } else {
          Multiply(weights, v, state, busy, keys, value_dim, true, &next_values);
        }
      }
    }
  }

  // Turns a block of scores into weights.
  template <bool kBiased>
  void Softmax(const Span& span, const Corner& corner, Rows<float> scores, Rows<float> states,
               Index rows, Index keys) const {
    alignas(64) float key_scales[kBlock], value_scales[kBlock];
    if constexpr (kScaled) {
      for (Index j = 0; j < Padded(keys); ++j) {
        key_scales[j] = j < keys ? corner.key_scale[j * kv_heads] : 0;
        value_scales[j] = j < keys ? corner.value_scale[j * kv_heads] : 0;
      }
    }
    alignas(64) float shown[kBlock];
    if (key_mask) {
      for (Index j = 0; j < Padded(keys); ++j) {
        shown[j] = j < keys && corner.mask[j];
        if (kScaled && !shown[j]) value_scales[j] = 0;  // it may be NaN
      }
    }
    const Index group = Group();
    for (Index r = 0, member = 0, t = corner.query; r < rows; ++r) {
      float *const row = scores[r], *const state = states[r];
      // The query sees keys `first` to `stop` of the block, in which its own is number `own`.
      const Index own = t - corner.key;
      const int32_t stop = std::clamp<Index>(StopSeen(span, t) - corner.key, 0, keys);
      const int32_t first = std::clamp<Index>(FirstSeen(span, t) - corner.key, 0, keys);
      const Index bias_at = (corner.kv_head * group + member) * distances + bias_origin - own;
      if (++member == group) member = 0, ++t;

      Vec peaks = Splat(Peak(state)), total{};
      for (int32_t j = 0; j < keys; j += kLanes) {
        Vec s = Load(row + j);
        if constexpr (kScaled) s *= Load(key_scales + j);
        if (softcap) s = softcap * Tanh(s / softcap);
        if constexpr (kBiased) s += BiasAt(bias_at + j);
        if (key_mask) s = Load(shown + j) > Splat(0) ? s : Splat(-INFINITY);
        if (j < first || j + kLanes > stop) {
          const Bits from_first = (Bits)(LaneNumbers() + (j - first));
          s = from_first < uint32_t(std::max(stop - first, 0)) ? s : Splat(-INFINITY);
        }
        Store(row + j, s);
        peaks = Max(s, peaks);
      }
      const float peak = Max(peaks);
      for (Index j = 0; j < keys; j += kLanes) {
        const Vec weights = Exp(Load(row + j) - peak);
        total += weights;
        Store(row + j, kScaled ? weights * Load(value_scales + j) : weights);
      }
      if (peak > Peak(state)) {
        const Vec shrink = Exp(Splat(Peak(state) - peak));
        for (Index d = 0; d < StateSize(); d += kLanes) Store(state + d, Load(state + d) * shrink);
        Peak(state) = peak;
      }
      Weight(state) += Sum(total);
    }
  }

  // Consecutive entries of the bias. Lanes for keys out of sight may lie outside the table.
  FCA_INLINE Vec BiasAt(Index at) const {
    const Index size = heads * distances;
    if (at >= 0 && at + kLanes <= size) return Load(bias + at);
    float lanes[kLanes] = {};
    for (Index i = std::max<Index>(at, 0); i < std::min(at + kLanes, size); ++i) {
      lanes[i - at] = bias[i];
    }
    return Load(lanes);
  }

  // Merges the states of `runs` runs of keys into the output, up to query `stop`.
  void Finish(const Span& span, Index stop, Index h, float* states, Index runs,
              Index per_run) const {
    for (Index r = 0; r < (stop - span.first_query) * Group(); ++r) {
      float* const out = output + HeadIndex(span, h, r) * value_dim;
      std::fill_n(out, value_dim, 0.f);
      if (r >= RowCount(span)) continue;
      float* const first = states + r * StateSize();
      const float sink = sinks ? sinks[h * Group() + r % Group()] : -INFINITY;
      float peak = std::max(kLowest, sink);
      for (Index i = 0; i < runs; ++i) peak = std::max(peak, Peak(first + i * per_run));
      float weight = sinks ? Exp(Splat(sink - peak))[0] : 0;
      for (Index i = 0; i < runs; ++i) {
        float* const state = first + i * per_run;
        const float share = Exp(Splat(Peak(state) - peak))[0];
        weight += share * Weight(state);
        for (Index d = 0; d < value_dim; ++d) out[d] += share * state[d];
      }
      if (weight == 0) continue;  // the mask or a bias of minus infinity has hidden every key
      for (Index d = 0; d < value_dim; ++d) out[d] /= weight;
    }
  }

  // Where row r of a span, for KV head h, is among the [batch, time, heads] of query and output.
  Index HeadIndex(const Span& span, Index h, Index r) const {
    return (span.b * time + span.first_query + r / Group()) * heads + h * Group() + r % Group();
  }
};

}  // namespace fca
