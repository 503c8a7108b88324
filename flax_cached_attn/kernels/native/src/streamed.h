// The matmul for a few rows, which reads each weight from memory once and in order.
#pragma once

#include "parallel.h"
#include "tiles.h"

namespace fca {

// Thread i of a matmul starts to read at `start + i * stride`.
struct Reads { uintptr_t start, stride; };

// Remembers which weights followed which. A model runs the same matmuls at every step, so each can
// end by fetching the start of the next. A wrong guess costs only a useless prefetch.
//
// Helpers have a record of their own, without the matmuls that are too small to share, such as an
// adapter's. While the caller does a small matmul, the helpers fetch the next large one's weights.
template <bool OfHelpers>
class Successors {
 public:
  // Notes that these reads begin now, and returns those that followed them last time, or else them.
  static Reads After(Reads now) {
    constexpr auto kRelaxed = std::memory_order_relaxed;
    Slot &before = SlotOf(std::exchange(latest_, now.start)), &next = SlotOf(now.start);
    if (before.start.load(kRelaxed) != now.start || before.stride.load(kRelaxed) != now.stride) {
      before.start.store(now.start, kRelaxed), before.stride.store(now.stride, kRelaxed);
    }
    const Reads found{next.start.load(kRelaxed), next.stride.load(kRelaxed)};
    return found.start ? found : now;
  }

 private:
  struct Slot { std::atomic<uintptr_t> start, stride; };

  static Slot& SlotOf(uint64_t start) { return slots_[start * 0x9e3779b97f4a7c15 >> 52]; }

  static inline Slot slots_[1 << 12]{};
  static inline thread_local uintptr_t latest_{};
};

// Each thread takes a run of the weights' rows, and the threads' sums are added at the end.
template <class T, class A>
struct Streamed {
  const float* x;    // [rows, depth], in cells
  const T* weights;  // [depth * kTerms, columns]
  float* y;          // [rows, columns]
  Index rows, depth, columns;
  Index all_rows;    // as in `Factors`

  void Run(const Workers& workers, Index most_runs) const {
    const Index run = CeilDiv(depth, std::min(most_runs, CeilDiv(depth * kTerms, 64)));
    const Index runs = CeilDiv(depth, run), size = rows * Width();
    static thread_local Scratch scratch;
    float* const sums = scratch.Take(runs * size);
    const Reads now{Address(0), Address(run) - Address(0)};
    const Reads next = Successors<false>::After(now);
    const Reads shared = runs > 1 ? Successors<true>::After(now) : next;

    workers.Run(runs, [&](Index i) {
      const Index stop = std::min(depth, (i + 1) * run);
      const uintptr_t in_turn = stop < depth ? Address(stop) : next.start;
      const uintptr_t side_by_side = i ? shared.start + i * shared.stride : next.start;
      Accumulate(i * run, stop, sums + i * size, workers.IsAlone() ? in_turn : side_by_side);
    });
    const Index shares = workers.For(runs * size, 1 << 14), pairs = CeilDiv(columns, kPair);
    workers.Run(shares, [&](Index i) {
      Finish(sums, runs, pairs * i / shares, pairs * (i + 1) / shares);
    });
  }

 private:
  static constexpr int kTerms = A::kTerms;
  // Columns are read two vectors at a time. A tile of rows keeps its sums together, in the order
  // in which it visits them: [pairs of vectors, rows, kPair].
  static constexpr Index kPair = 2 * kLanes, kWidest = 2 * kPair, kMostBlock = 36;
  static constexpr int kMostRows = kRegisters == 32 ? 8 : 6;
  // bfloat16 is quickest to split into its even and its odd columns, which `Finish` undoes.
  static constexpr bool kSplit =
      kTerms == 1 && std::is_same_v<T, BFloat16> && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

  // The next address to fetch, and how far it moves for each pair of vectors that is read.
  struct Prefetcher {
    uintptr_t next;
    Index step;
  };

  Index Width() const { return CeilDiv(columns, kWidest) * kWidest; }
  uintptr_t Address(Index row) const { return uintptr_t(weights + row * kTerms * columns); }

  // While one block of the weights' rows is multiplied, the next is fetched.
  void Accumulate(Index first, Index stop, float* sums, uintptr_t afterwards) const {
    // Sums are loaded and stored once a block, which more rows feel more.
    // Integer sums are rounded once a block too, so their blocks must not depend on repeated rows.
    const bool are_few = (A::kIntegers ? all_rows : rows) <= 2;
    const Index block = EvenTile(stop - first, are_few ? 16 / kTerms : kMostBlock);
    const Index tile = EvenTile(rows, kMostRows), tiles = CeilDiv(rows, tile);
    const Index whole = columns / kWidest * kWidest;
    float inputs[kMostBlock * kMostRows];
    T last[kMostBlock * kWidest];  // the last rows' columns that do not fill a tile, and zeros

    for (Index k = first; k < stop; k += block) {
      const Index count = std::min(block, stop - k);
      const Rows<const T> rows_of_block{weights + k * kTerms * columns, columns};
      // The sums past the last column are dropped, so a tile may run on into the next rows. Only
      // at the end of the matrix must a tile read a copy.
      Rows<const T> remainder = rows_of_block.From(0, whole);
      if (whole < columns && (depth - k - count + 1) * columns < Width()) {
        remainder = {last, kWidest};
        std::memset(last, 0, count * kWidest * sizeof(T));
        for (Index i = 0; i < count; ++i) {
          std::memcpy(last + i * kWidest, rows_of_block[i] + whole, (columns - whole) * sizeof(T));
        }
      }
      // Each of the tiles that read this block fetches its share of the next.
      Prefetcher ahead{k + block < stop ? Address(k + block) : afterwards,
                       CeilDiv(kTerms * kPair * sizeof(T), tiles)};
      for (Index m = 0; m < rows; m += tile) {
        const Index height = std::min(tile, rows - m);
        for (Index r = 0; r < height; ++r) {
          for (Index i = 0; i < count; ++i) inputs[i * height + r] = x[(m + r) * depth + k + i];
        }
        float* const to = sums + m * Width();
        WithConstant<kMostRows>(height, [&](auto constant) {
          constexpr int M = decltype(constant)::value;
          Sweep<M>(inputs, rows_of_block, count, whole, to, k > first, ahead);
          if (whole < columns) {
            Sweep<M>(inputs, remainder, count, kWidest, to + whole * M, k > first, ahead);
          }
        });
      }
      if (k + block >= stop) upcoming = {ahead.next, afterwards + (1 << 18)};
    }
  }

  // Inputs of [count, M] times a block of [count, width].
  template <int M>
  static __attribute__((noinline)) void Sweep(const float* inputs, Rows<const T> block, Index count,
                                              Index width, float* sums, bool add,
                                              Prefetcher& shared) {
    constexpr int kPairs = 4 * M + 6 <= kRegisters ? 2 : 1;
    Prefetcher ahead = shared;  // a copy stays in registers
    for (Index n = 0; n < width; n += kPairs * kPair) {
      Tile<M, kPairs>(inputs, block.From(0, n), count, sums + n * M, add, ahead);
    }
    shared = ahead;
  }

  template <int M, int Pairs>
  static FCA_INLINE void Tile(const float* inputs, Rows<const T> block, Index count, float* sums,
                              bool add, Prefetcher& ahead) {
    Vec tile[Pairs * M][2];
    FCA_UNROLL for (int i = 0; i < Pairs * M; ++i) {
      tile[i][0] = BeginSums<A>(sums + i * kPair, add);
      tile[i][1] = BeginSums<A>(sums + i * kPair + kLanes, add);
    }
    const T* from = block.data;
    for (const float* const stop = inputs + count * M; inputs < stop; inputs += M) {
      constexpr int kBytes = Pairs * kPair * sizeof(T);
      Lookahead(nullptr, ahead.next).Advance<kTerms * kBytes, kToSecondLevel>();
      // With more rows, even a read from the second level would hold up the arithmetic.
      FCA_UNROLL for (int term = 0; term < (M > 2 ? kTerms : 0); ++term) {
        Lookahead(from + term * block.stride, 128).Advance<kBytes>();
      }
      FCA_UNROLL for (int p = 0; p < Pairs; ++p) {
        const auto [low, high] = LoadPair(from + p * kPair, block.stride);
        FCA_UNROLL for (int m = 0; m < M; ++m) {
          Vec(&to)[2] = tile[p * M + m];
          const Vec input = Broadcast(inputs + m);
          to[0] = A::MultiplyAdd(to[0], input, low), to[1] = A::MultiplyAdd(to[1], input, high);
        }
      }
      from += kTerms * block.stride, ahead.next += Pairs * ahead.step;
    }
    FCA_UNROLL for (int i = 0; i < Pairs * M; ++i) {
      EndSums<A>(sums + i * kPair, add, tile[i][0]);
      EndSums<A>(sums + i * kPair + kLanes, add, tile[i][1]);
    }
  }

  static FCA_INLINE Pair LoadPair(const T* from, Index stride) {
    if constexpr (kTerms == 2) {
      return LoadColumns<A>(from, stride);
    } else if constexpr (kSplit) {
      const Bits both = Read<Bits>(from);
      return {(Vec)(both << 16), (Vec)(both & 0xffff0000)};
    } else {
      return {Load(from), Load(from + kLanes)};
    }
  }

  // Adds the runs' sums for some pairs of vectors, and puts them in their place in the result.
  void Finish(const float* sums, Index runs, Index first, Index stop) const {
    const Index tile = EvenTile(rows, kMostRows), size = rows * Width();
    for (Index m = 0; m < rows; m += tile) {
      const Index height = std::min(tile, rows - m);
      for (Index n = first * kPair; n < stop * kPair; n += kPair) {
        for (Index i = 0; i < height; ++i) {
          Vec low{}, high{};
          const float* const from = sums + m * Width() + n * height + i * kPair;
          for (Index run = 0; run < runs; ++run) {
            low += Load(from + run * size), high += Load(from + run * size + kLanes);
          }
          Pair total{low, high};
          if (kSplit) {
            total = {Shuffle<Interleaved<0>>(low, high), Shuffle<Interleaved<1>>(low, high)};
          }
          if (kTerms == 2) total = InOrder(total);
          float* const to = y + (m + i) * columns + n;
          if (n + kPair <= columns) {
            Store(to, total.low), Store(to + kLanes, total.high);
          } else {
            std::memcpy(to, &total, (columns - n) * sizeof(float));
          }
        }
      }
    }
  }
};

}  // namespace fca
