// Flash attention over the cache where it lies. Every size is a constant that `Plan` prepends.
//
// A row is one query head of one token. A block takes the rows of one KV head, so that a group of
// heads reads its keys once. Its warps divide the rows if there are many, and the keys if there
// are few. If that leaves the GPU idle, `SPLITS` blocks share the keys, and XLA merges their sums.
//
// Keys are numbered from the call's first token, so earlier ones are negative. Only the keys that
// some row may see are read, so the cost follows the filled length and stale slots do no harm.
//
// If the call's own keys are `UNSTORED`, every block reads them from beside the cache. One block
// can then write them to it, if it `APPENDS`, with no need to wait: nothing reads those slots.

constexpr int GROUP = HEADS / KV_HEADS, ROWS = TIME * GROUP;
constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS;
constexpr int WARP_ROWS = 16 * WARP_TILES, BLOCK_ROWS = ROW_WARPS * WARP_ROWS;
constexpr int ROW_BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;
constexpr int BLOCK_KEYS = KEY_WARPS * WARP_KEYS;
constexpr bool SCALED = sizeof(Stored) == 1;
constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -3.4028234e38f;

// A token's numbers. If they are `PACKED`, its queries, keys and values follow one another.
constexpr int QUERY_WIDTH = HEADS * KEY_DIM, KEY_WIDTH = KV_HEADS * KEY_DIM;
constexpr int PACKED_WIDTH = QUERY_WIDTH + KEY_WIDTH + KV_HEADS * VALUE_DIM;

using QueryShare = Share<Query, KEY_DIM, 4>;
using KeyShare = Share<Stored, KEY_DIM, 4>;
using ValueShare = Share<Stored, VALUE_DIM, 8>;

// A block's keys and values in shared memory. The strides spread a warp's loads over the banks.
struct Stage {
  char keys[BLOCK_KEYS][KEY_STRIDE], values[BLOCK_KEYS][VALUE_STRIDE];
  float key_scales[BLOCK_KEYS], value_scales[BLOCK_KEYS];
};

// A row's softmax-weighted sum over some of its keys. Weights are `2 ** (score - peak)`.
struct alignas(16) Partial {
  float total[VALUE_DIM], peak, weight;
};

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);
static_assert(KEY_WARPS * BLOCK_ROWS * sizeof(Partial) <= SHARED_BYTES);

// One dimension of several partial sums, as one.
struct Merged {
  float total = 0, peak = LOWEST, weight = 0;

  DEVICE Merged(const Partial* parts, int count, int dimension) {
    for (int i = 0; i < count; ++i) peak = fmaxf(peak, parts[i].peak);
    for (int i = 0; i < count; ++i) {
      float factor = power_of_two(parts[i].peak - peak);
      total += factor * parts[i].total[dimension];
      weight += factor * parts[i].weight;
    }
  }

  DEVICE float output() const { return weight == 0 ? 0 : total / weight; }
  DEVICE float log_weight() const { return weight == 0 ? LOWEST : peak + log2f(weight); }
};

// The keys, the values or the scales of either: `BYTES` for each KV head of each token.
template <int BYTES>
struct Part {
  static constexpr int PIECE = BYTES < 16 ? BYTES : 16, PIECES = BYTES / PIECE;
  struct alignas(PIECE) Piece { char bytes[PIECE]; };

  char* cache;      // [batch, capacity, kv_heads, BYTES]
  const char* own;  // [batch, time, kv_heads, BYTES], if they are `UNSTORED`

  DEVICE Part(void* cache, const void* own)
      : cache(static_cast<char*>(cache)), own(static_cast<const char*>(own)) {}

  DEVICE char* at_slot(int batch, int slot, int kv_head) const {
    return cache + ((1LL * batch * CAPACITY + slot) * KV_HEADS + kv_head) * BYTES;
  }

  DEVICE const char* of_token(int batch, int token, int kv_head) const {
    constexpr int STRIDE = PACKED ? PACKED_WIDTH * sizeof(Stored) : KV_HEADS * BYTES;
    return own + (1LL * batch * TIME + token) * STRIDE + kv_head * BYTES;
  }
};

// What one block attends to. The counters are clamped, so damaged ones read nothing out of bounds.
struct Work {
  int kv_head, split, first_row, batch;
  int length, first_token, last_token, first_slot, begin, end;

  DEVICE Work(const int* offsets, const int* lengths) {
    int index = block_index();
    kv_head = index % KV_HEADS, index /= KV_HEADS;
    split = index % SPLITS, index /= SPLITS;
    batch = index % BATCH, index /= BATCH;
    first_row = (ROW_BLOCKS - 1 - index) * BLOCK_ROWS;  // the longest first

    int offset = max(offsets[batch], 0), held = min(offset, CAPACITY);
    length = min(max(lengths[batch], 0), TIME);
    first_token = first_row / GROUP;
    last_token = min((first_row + BLOCK_ROWS - 1) / GROUP, length - 1);
    first_slot = offset % CAPACITY;
    begin = WINDOW ? max(first_token - WINDOW + 1, -held) : -held;
    end = UNSTORED ? last_token + 1 : min(last_token + 1, begin + CAPACITY);
    if (last_token < first_token) end = begin;

    int share = (end - begin + SPLITS * BLOCK_KEYS - 1) / (SPLITS * BLOCK_KEYS) * BLOCK_KEYS;
    begin += split * share;
    end = min(end, begin + share);
  }

  // Where a row is in `[batch, time, heads]`.
  DEVICE long long place_of(int row) const {
    return (1LL * batch * TIME + row / GROUP) * HEADS + kv_head * GROUP + row % GROUP;
  }

  DEVICE const Query* query_of(int row, const Query* query) const {
    long long token = 1LL * batch * TIME + row / GROUP;
    int head = kv_head * GROUP + row % GROUP;
    return query + token * (PACKED ? PACKED_WIDTH : QUERY_WIDTH) + head * KEY_DIM;
  }

  DEVICE bool is_real(int row) const { return row / GROUP < length; }

  DEVICE bool sees(int token, int key) const {
    return key < end && key <= token && (!WINDOW || token - key < WINDOW);
  }

  DEVICE bool all_see(int first_key, int last_key) const {
    return sees(first_token, last_key) && sees(last_token, first_key);
  }

  // Starts copying one part of each of a stage's keys.
  template <int BYTES>
  DEVICE void fetch(void* to, int stride, const Part<BYTES>& part, int first_key) const {
    constexpr int PIECE = Part<BYTES>::PIECE, PIECES = Part<BYTES>::PIECES;
    int start = (first_slot + CAPACITY + first_key) % CAPACITY;
    UNROLLED for (int round = 0; round < BLOCK_KEYS * PIECES; round += THREADS) {
      unsigned i = round + thread_index();
      if (BLOCK_KEYS * PIECES % THREADS && i >= BLOCK_KEYS * PIECES) break;
      int key = i / PIECES, byte = i % PIECES * PIECE, token = first_key + key;
      bool wanted = token < end;
      int slot = wanted ? start + key - (start + key < CAPACITY ? 0 : CAPACITY) : 0;
      const char* from = UNSTORED && wanted && token >= 0 ? part.of_token(batch, token, kv_head)
                                                          : part.at_slot(batch, slot, kv_head);
      start_copy<PIECE>(static_cast<char*>(to) + key * stride + byte, from + byte, wanted);
    }
  }

  // Writes one part of this KV head's real tokens to their slots.
  template <int BYTES>
  DEVICE void append(const Part<BYTES>& part) const {
    using Piece = typename Part<BYTES>::Piece;
    constexpr int PIECES = Part<BYTES>::PIECES;
    for (int i = thread_index(); i < length * PIECES; i += THREADS) {
      int token = i / PIECES, slot = (first_slot + token) % CAPACITY;
      reinterpret_cast<Piece*>(part.at_slot(batch, slot, kv_head))[i % PIECES] =
          reinterpret_cast<const Piece*>(part.of_token(batch, token, kv_head))[i % PIECES];
    }
  }
};

// A warp's rows, in tiles of 16, of which a lane holds two: an upper and a lower half.
struct Warp {
  static constexpr int STEPS = KeyShare::SIZE / (2 * PER_WORD), KEY_TILES = WARP_KEYS / 8;
  using Scores = float[WARP_TILES][KEY_TILES][4];

  int quad, place, first_row, key_warp;
  unsigned queries[WARP_TILES][STEPS][4];
  float totals[WARP_TILES][ValueShare::SIZE][4] = {};
  float peaks[WARP_TILES][2], weights[WARP_TILES][2] = {};

  DEVICE int row_of(int tile, int half) const { return first_row + 16 * tile + 8 * half + quad; }

  // Which of a stage's keys the score `[tile][key_tile][i]` belongs to.
  DEVICE int key_of(int key_tile, int i) const {
    return key_warp * WARP_KEYS + 8 * key_tile + 2 * place + i % 2;
  }

  DEVICE Warp(const Work& work, const Query* query) {
    int lane = thread_index() % 32, warp = thread_index() / 32;
    quad = lane / 4, place = lane % 4;
    first_row = work.first_row + warp / KEY_WARPS * WARP_ROWS, key_warp = warp % KEY_WARPS;
    UNROLLED for (int tile = 0; tile < WARP_TILES; ++tile) {
      UNROLLED for (int half = 0; half < 2; ++half) {
        QueryShare share = {};
        int row = row_of(tile, half);
        if (work.is_real(row)) share.load(work.query_of(row, query), place);
        UNROLLED for (int i = 0; i < 2 * STEPS; ++i) {
          queries[tile][i / 2][i % 2 * 2 + half] = word_at(share, i);
        }
        peaks[tile][half] = LOWEST;
      }
    }
  }

  DEVICE void attend(const Work& work, const Stage& stage, int first_key) {
    Scores scores = {};
    score(stage, scores);
    int own = first_key + key_warp * WARP_KEYS;
    if (!work.all_see(own, own + WARP_KEYS - 1)) hide(work, first_key, scores);
    to_weights(scores);
    add_values(stage, scores);
  }

  DEVICE void score(const Stage& stage, Scores& scores) const {
    UNROLLED for (int n = 0; n < KEY_TILES; ++n) {
      KeyShare key;
      key.load(stage.keys[key_warp * WARP_KEYS + 8 * n + quad], place);
      UNROLLED for (int step = 0; step < STEPS; ++step) {
        unsigned b[2] = {word_at(key, 2 * step), word_at(key, 2 * step + 1)};
        UNROLLED for (int tile = 0; tile < WARP_TILES; ++tile) {
          multiply_add(scores[tile][n], queries[tile][step], b);
        }
      }
      UNROLLED for (int i = 0; i < 4 * WARP_TILES; ++i) {
        float& x = scores[i / 4][n][i % 4];
        if constexpr (SCALED) x *= stage.key_scales[key_of(n, i)];
        if constexpr (SOFTCAP > 0) x = (SOFTCAP * LOG2_E) * tanhf(x * (SCALE / SOFTCAP));
        else x *= SCALE * LOG2_E;
      }
    }
  }

  DEVICE void hide(const Work& work, int first_key, Scores& scores) const {
    UNROLLED for (int i = 0; i < 4 * WARP_TILES; ++i) {
      int token = row_of(i / 4, i % 4 / 2) / GROUP;
      UNROLLED for (int n = 0; n < KEY_TILES; ++n) {
        bool seen = work.sees(token, first_key + key_of(n, i));
        if (!seen) scores[i / 4][n][i % 4] = from_bits(0xFF800000);  // minus infinity
      }
    }
  }

  DEVICE void to_weights(Scores& scores) {
    UNROLLED for (int row = 0; row < 2 * WARP_TILES; ++row) {
      int tile = row / 2, half = row % 2;
      float peak = peaks[tile][half];
      UNROLLED for (int i = 0; i < 2 * KEY_TILES; ++i) {
        peak = fmaxf(peak, scores[tile][i / 2][2 * half + i % 2]);
      }
      peak = fmaxf(peak, exchange(peak, 1));
      peak = fmaxf(peak, exchange(peak, 2));
      float shrink = power_of_two(peaks[tile][half] - peak);
      peaks[tile][half] = peak;
      weights[tile][half] *= shrink;
      UNROLLED for (int i = 0; i < 2 * ValueShare::SIZE; ++i) {
        totals[tile][i / 2][2 * half + i % 2] *= shrink;
      }
      UNROLLED for (int i = 0; i < 2 * KEY_TILES; ++i) {
        float& x = scores[tile][i / 2][2 * half + i % 2];
        weights[tile][half] += x = power_of_two(x - peak);
      }
    }
  }

  // A lane's weights are already where the next product wants them: 2 keys of each tile of 8.
  DEVICE void add_values(const Stage& stage, const Scores& scores) {
    UNROLLED for (int n = 0; n < KEY_TILES; n += PER_WORD) {
      ValueShare values[2 * PER_WORD];
      float scaled[2 * WARP_TILES][2 * PER_WORD];
      UNROLLED for (int k = 0; k < 2 * PER_WORD; ++k) {
        int key = key_of(n + k / 2, k);
        values[k].load(stage.values[key], quad);
        UNROLLED for (int row = 0; row < 2 * WARP_TILES; ++row) {
          scaled[row][k] = scores[row / 2][n + k / 2][row % 2 * 2 + k % 2];
          if constexpr (SCALED) scaled[row][k] *= stage.value_scales[key];
        }
      }
      unsigned a[WARP_TILES][4];
      UNROLLED for (int i = 0; i < 4 * WARP_TILES; ++i) {
        a[i / 4][i % 4] = word_at(scaled[i / 4 * 2 + i % 2], i % 4 / 2);
      }
      UNROLLED for (int d = 0; d < ValueShare::SIZE; ++d) {
        unsigned b[2] = {word(values[0][d], values[PER_WORD - 1][d]),
                         word(values[PER_WORD][d], values[2 * PER_WORD - 1][d])};
        UNROLLED for (int tile = 0; tile < WARP_TILES; ++tile) {
          multiply_add(totals[tile][d], a[tile], b);
        }
      }
    }
  }

  // Writes into `[BLOCK_ROWS, KEY_WARPS]`.
  DEVICE void store(const Work& work, Partial* partials) const {
    UNROLLED for (int row = 0; row < 2 * WARP_TILES; ++row) {
      int tile = row / 2, half = row % 2;
      Partial& partial = partials[(row_of(tile, half) - work.first_row) * KEY_WARPS + key_warp];
      float weight = weights[tile][half];
      weight += exchange(weight, 1);
      weight += exchange(weight, 2);
      if (place == 0) partial.peak = peaks[tile][half], partial.weight = weight;
      UNROLLED for (int i = 0; i < 2 * ValueShare::SIZE; ++i) {
        int dimension = ValueShare::dimension(2 * place + i % 2, i / 2);
        partial.total[dimension] = totals[tile][i / 2][2 * half + i % 2];
      }
    }
  }
};

// `output` is `[batch, time, heads, VALUE_DIM]` of `Query`. With splits it is `[batch, time, heads,
// SPLITS, 2, VALUE_DIM]` of floats: each split's output, and the logarithm of its weight.
// The scales are read only if the cache is int8. `UPDATED` has an unused parameter for each part of
// the cache that is written, since XLA passes those again as results.
KERNEL(THREADS) attend(Stored* cached_keys, Stored* cached_values, float* cached_key_scales,
                       float* cached_value_scales, const Stored* own_keys, const Stored* own_values,
                       const float* own_key_scales, const float* own_value_scales,
                       const Query* query, const int* offsets, const int* lengths,
                       void* output UPDATED) {
  const Work work(offsets, lengths);
  const Part<KEY_DIM * sizeof(Stored)> keys(cached_keys, own_keys + PACKED * QUERY_WIDTH);
  const Part<VALUE_DIM * sizeof(Stored)> values(
      cached_values, own_values + PACKED * (QUERY_WIDTH + KEY_WIDTH));
  const Part<4> key_scales(cached_key_scales, own_key_scales);
  const Part<4> value_scales(cached_value_scales, own_value_scales);

  Stage* stages = reinterpret_cast<Stage*>(shared_memory());
  auto fetch = [&](int number) {
    Stage& stage = stages[number % STAGES];
    if (int key = work.begin + number * BLOCK_KEYS; key < work.end) {
      work.fetch(stage.keys, KEY_STRIDE, keys, key);
      work.fetch(stage.values, VALUE_STRIDE, values, key);
      if constexpr (SCALED) {
        work.fetch(stage.key_scales, 4, key_scales, key);
        work.fetch(stage.value_scales, 4, value_scales, key);
      }
    }
    close_copy_group();
  };

  for (int number = 0; number < STAGES - 1; ++number) fetch(number);
  // The last split has the fewest keys.
  if (APPENDS && work.first_row == 0 && work.split == SPLITS - 1) {
    work.append(keys), work.append(values);
    if constexpr (SCALED) work.append(key_scales), work.append(value_scales);
  }
  Warp warp(work, query);
  for (int number = 0, key = work.begin; key < work.end; ++number, key += BLOCK_KEYS) {
    wait_for_copies<STAGES - 2>();
    sync_block();  // this stage is whole, and every warp has left the last one
    fetch(number + STAGES - 1);
    warp.attend(work, stages[number % STAGES], key);
  }

  sync_block();
  Partial* partials = reinterpret_cast<Partial*>(shared_memory());
  warp.store(work, partials);
  sync_block();
  int count = min(BLOCK_ROWS, ROWS - work.first_row) * VALUE_DIM;
  for (int i = thread_index(); i < count; i += THREADS) {
    int row = work.first_row + i / VALUE_DIM, dimension = i % VALUE_DIM;
    Merged merged(partials + i / VALUE_DIM * KEY_WARPS, KEY_WARPS, dimension);
    if (!work.is_real(row)) merged.total = merged.weight = 0;
    if constexpr (SPLITS == 1) {
      Query* to = static_cast<Query*>(output) + work.place_of(row) * VALUE_DIM;
      to[dimension] = narrowed<Query>(merged.output());
    } else {
      float* to = static_cast<float*>(output);
      to += (work.place_of(row) * SPLITS + work.split) * 2 * VALUE_DIM;
      to[dimension] = merged.output(), to[VALUE_DIM + dimension] = merged.log_weight();
    }
  }
}
