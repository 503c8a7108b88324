// Causal attention over a cache, read in place, with an online softmax.
//
// Position p is in slot p % capacity. Only slots that some query can see are read, so stale
// ones cost nothing and cannot reach a result.
#pragma once

#include <numeric>

#include "block_attention.h"
#include "parallel.h"

namespace fca {

template <class T>
struct KeysAndValues {
  const T *key, *value;                 // [batch, tokens, kv_heads, key_dim or value_dim]
  const float *key_scale, *value_scale; // [batch, tokens, kv_heads]; read for int8 only

  // The block that starts with this token's head, whose next token is `stride` heads on.
  KeyBlock<T> Block(Index head, Index keys, Index stride, const bool* mask) const {
    const Index at = KeyBlock<T>::kScaled ? head : 0;
    return {keys, key_scale + at, value_scale + at, stride, mask};
  }
};

template <class T>
struct Attention {
  const float* query;                   // [batch, time, heads, key_dim]
  KeysAndValues<T> cache;               // `capacity` tokens in a row
  KeysAndValues<T> unstored;            // the queries' own tokens if the cache lacks them, or null
  const int32_t *offsets, *lengths;     // [batch]
  const int32_t *ahead, *behind;        // [batch, time], or null
  const float* sinks;                   // [heads], or null
  const bool* key_mask;                 // [batch, capacity], or null
  float* output;                        // [batch, time, heads, value_dim]
  Index batch, time, heads, kv_heads, key_dim, value_dim, capacity;
  Index distances, bias_origin;  // distance d is in column bias_origin - d of the bias
  Index window;   // 0: none
  bool narrow;    // as for `BlockAttention`
  Softmax softmax;  // its bias is [heads, distances]
  Softmax::Runs earlier = {};  // what the queries have gathered from `SharedPrompts`

  Index Group() const { return heads / kv_heads; }

  void Run(const Workers& workers) const {
    Index work = 0;
    for (Index b = 0; b < batch; ++b) work += Keys(Whole(b)) * time * heads * key_dim;
    const Index threads = workers.For(work, 1 << 15);
    time * Group() <= kFewRows ? SplitKeys(workers, threads) : SplitQueries(workers);
  }

 private:
  // Some queries of one batch row, and the range of positions that they attend to. The row has
  // `length` real queries, the first at position `offset`.
  struct Span { Index b, offset, length, first_query, stop_query, first_key, stop_key; };

  static Index Keys(const Span& s) { return s.stop_key - s.first_key; }
  Index RowCount(const Span& s) const { return (s.stop_query - s.first_query) * Group(); }
  Index StateSize() const { return softmax.StateSize(); }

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

    const auto finish = [&](Index b) {
      for (Index h = 0; h < kv_heads; ++h) {
        Finish(Whole(b), time, h, states + b * runs * per_task + h * per_head, runs, per_task);
      }
    };
    const auto task = [&](Index i) {
      Span span = Whole(i / runs);
      const Index first = span.first_key, keys = Keys(span);
      span.first_key = first + keys * (i % runs) / runs;
      span.stop_key = first + keys * (i % runs + 1) / runs;
      FetchStart(span);
      Accumulate(span, 0, kv_heads, states + i * per_task, per_head);
      if (runs == 1) finish(i);
    };
    if (threads > 1) {
      workers.Run(batch * runs, task);
    } else {
      for (Index b = 0; b < batch; ++b) task(b);
    }
    for (Index b = 0; b < batch && runs > 1; ++b) finish(b);
  }

  // A block fetches the next while it is multiplied, but nothing fetches a row's first.
  void FetchStart(const Span& span) const {
    const Index token = (span.b * capacity + span.first_key % capacity) * kv_heads;
    for (const auto& [data, dim] : {std::pair(cache.key, key_dim), std::pair(cache.value, value_dim)}) {
      const Index bytes = std::min<Index>(Keys(span) * kv_heads * dim * sizeof(T), 1 << 14);
      RowsAhead{uintptr_t(data + token * dim), 0, bytes, 1, 1}.Advance();
    }
  }

  // Many queries are bound by arithmetic. A task takes a block of them for one head.
  void SplitQueries(const Workers& workers) const {
    const Index size = EvenTile(time, CeilDiv(192, Group())), blocks = CeilDiv(time, size);
    workers.Run(blocks * batch * kv_heads, [&](Index i) {
      const Index first = i / kv_heads % blocks * size, h = i % kv_heads;
      const Span span = Queries(i / (kv_heads * blocks), first, first + size);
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
        scratch.Take(head_count * per_query + BlockAttention<T>::ScratchSize(key_dim, value_dim));
    BlockAttention<T> attention(queries + head_count * per_query, softmax, key_dim, rows > kFewRows, narrow);

    static thread_local std::vector<Sight> all_sights;
    all_sights.resize(head_count * rows);
    Sight* const sights = all_sights.data();
    for (Index h = 0; h < head_count; ++h) {
      for (Index t = span.first_query, r = 0; t < span.stop_query; ++t) {
        for (Index head = (first_head + h) * Group(), stop = head + Group(); head < stop; ++head, ++r) {
          attention.Encode(query + ((span.b * time + t) * heads + head) * key_dim,
                           queries + h * per_query + r * query_stride);
          sights[h * rows + r] = {FirstSeen(span, t), StopSeen(span, t), head * distances + bias_origin - t};
          softmax.Clear(states + h * per_head + r * StateSize());
        }
      }
    }

    // With few rows, a block is also how far ahead memory is asked for: about 32 KB is best.
    // With AVX-512, wide tokens are read a fifth faster in fours, if there are too few rows to feel
    // the softmax. With AVX2 they are read a quarter slower that way.
    const Index fewest = kLanes == 16 && rows <= 2 ? 4 : 16;
    const Index token_bytes = std::max<Index>(kv_heads * key_dim * sizeof(T), 1);
    const Index streamed = std::clamp<Index>(2048 / token_bytes * 16, fewest, 64);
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
      const Index next = (span.b * slots + slot + keys) * kv_heads + first_head;
      attention.next_keys = Lookahead(from.key, next * key_dim * sizeof(T));
      attention.next_values = Lookahead(from.value, next * value_dim * sizeof(T));
      const bool* const mask = key_mask ? key_mask + span.b * capacity + slot : nullptr;

      for (Index h = 0; h < head_count; ++h) {
        const Index token = (span.b * slots + slot) * kv_heads + first_head + h;
        const Rows<const T> k{from.key + token * key_dim, kv_heads * key_dim};
        const Rows<const T> v{from.value + token * value_dim, kv_heads * value_dim};
        const Rows<const float> q{queries + h * per_query + skip * query_stride, query_stride};
        const Rows<float> state{states + h * per_head + skip * StateSize(), StateSize()};
        attention.Add(q, sights + h * rows + skip, state, rows - skip, k, v,
                      from.Block(token, keys, kv_heads, mask), first_key);
      }
    }
  }

  // Merges the states of `runs` runs of keys into the output, up to query `stop`.
  void Finish(const Span& span, Index stop, Index h, float* states, Index runs,
              Index per_run) const {
    for (Index r = 0; r < (stop - span.first_query) * Group(); ++r) {
      const Index index = HeadIndex(span, h, r);
      if (r >= RowCount(span)) {
        std::fill_n(output + index * value_dim, value_dim, 0.f);
        continue;
      }
      Softmax::Runs shared = earlier;
      if (shared.count) shared.first += index * StateSize();
      const float sink = sinks ? sinks[index % heads] : -INFINITY;
      softmax.Finish({{states + r * StateSize(), runs, per_run}, shared}, sink,
                     output + index * value_dim);
    }
  }

  // Where row r of a span, for KV head h, is among the [batch, time, heads] of query and output.
  Index HeadIndex(const Span& span, Index h, Index r) const {
    return (span.b * time + span.first_query + r / Group()) * heads + h * Group() + r % Group();
  }
};

}  // namespace fca
