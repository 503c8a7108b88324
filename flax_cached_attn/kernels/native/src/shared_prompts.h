// Attention over prompts that several rows continue. The queries of all those rows are multiplied
// by a block of keys together, so that each key is read once.
#pragma once

#include <numeric>

#include "attention.h"

namespace fca {

template <class T>
struct SharedPrompts {
  const Attention<T>& own;  // the queries, and the tokens that follow the prompts
  KeysAndValues<T> stored;  // [prompts, kv_heads, slots, key_dim or value_dim]
  const int32_t* lengths;   // [batch]
  Index prompts, slots;

  // Returns the states of the first query's first head. Those of the other [batch, time, heads]
  // follow, where the query is real. They last until this thread's next call.
  Softmax::Runs Run(const Workers& workers) const {
    const Index queries = Copies() * own.time, size = EvenTile(queries, CeilDiv(192, own.Group()));
    const Index blocks = CeilDiv(queries, size), units = prompts * own.kv_heads * blocks;
    // A few units cannot be shared out evenly, so each is split by its keys.
    const Index threads = workers.For(own.batch * own.time * own.heads * own.key_dim * slots, 1 << 15);
    const Index runs = units < 4 * threads ? threads / std::gcd(threads, units) : 1;
    const Index per_run = own.batch * own.time * own.heads * own.softmax.StateSize();
    static thread_local Scratch scratch;
    float* const states = scratch.Take(runs * per_run);

    workers.Run(units * runs, [&](Index task) {
      const Index run = task % runs, first = task / runs % blocks * size;
      const Index head = task / (runs * blocks);
      Accumulate(head / own.kv_heads, head % own.kv_heads, first, std::min(queries, first + size),
                 size * own.Group() > kFewRows, run, runs, states + run * per_run);
    });
    return {states, runs, per_run};
  }

 private:
  Index Copies() const { return own.batch / prompts; }

  // For the queries `first` to `stop` among a prompt's [copies, time], and one run of its keys.
  void Accumulate(Index prompt, Index kv_head, Index first, Index stop, bool packs, Index run,
                  Index runs, float* results) const {
    const Softmax& softmax = own.softmax;
    const Index key_dim = own.key_dim, value_dim = own.value_dim, state_size = softmax.StateSize();
    // For each head of each real query: its index among [batch, time, heads], and what it sees.
    static thread_local std::vector<Index> indices;
    static thread_local std::vector<Sight> sights;
    indices.clear(), sights.clear();
    Index longest = 0;
    for (Index i = first; i < stop; ++i) {
      const Index b = prompt * Copies() + i / own.time, t = i % own.time;
      const Index length = std::clamp<Index>(lengths[b], 0, slots);
      const Index position = length + std::max(own.offsets[b], 0) + t;
      longest = std::max(longest, length);
      for (Index h = kv_head * own.Group(); t < own.lengths[b] && h < (kv_head + 1) * own.Group(); ++h) {
        indices.push_back((b * own.time + t) * own.heads + h);
        sights.push_back({0, length, h * own.distances + own.bias_origin - position});
      }
    }
    const Index rows = indices.size();
    if (!rows) return;

    static thread_local Scratch scratch;
    const Index per_row = Padded(key_dim) + state_size;
    const Rows<float> queries{
        scratch.Take(rows * per_row + BlockAttention<T>::ScratchSize(key_dim, value_dim)),
        Padded(key_dim)};
    const Rows<float> states{queries[rows], state_size};
    BlockAttention<T> attention(states[rows], softmax, key_dim, packs, own.narrow);
    for (Index r = 0; r < rows; ++r) {
      attention.Encode(own.query + indices[r] * key_dim, queries[r]);
      softmax.Clear(states[r]);
    }

    const Index blocks = CeilDiv(longest, kBlock);
    for (Index block = blocks * run / runs; block < blocks * (run + 1) / runs; ++block) {
      const Index slot = block * kBlock, keys = std::min(kBlock, longest - slot);
      const Index token = (prompt * own.kv_heads + kv_head) * slots + slot;
      const Rows<const T> k{stored.key + token * key_dim, key_dim};
      const Rows<const T> v{stored.value + token * value_dim, value_dim};
      const KeyBlock<T> terms = stored.Block(token, keys, 1, nullptr);
      attention.next_keys = {k[keys], 0}, attention.next_values = {v[keys], 0};
      attention.Add({queries.data, queries.stride}, sights.data(), states, rows, k, v, terms, slot);
    }
    for (Index r = 0; r < rows; ++r) {
      std::copy_n(states[r], state_size, results + indices[r] * state_size);
    }
  }
};

}  // namespace fca
