// The matmul for many rows, which is bound by arithmetic. Each weight is converted once, into a
// block that stays in the second-level cache while all the rows are multiplied by it.
#pragma once

#include "parallel.h"
#include "tiles.h"

namespace fca {

// A band of rows goes down a panel of the weights' columns, a block at a time.
template <class T, class A>
struct Packed {
  const float* x;    // [rows, depth], encoded
  const T* weights;  // [depth, columns], or [columns, depth] if transposed
  float* y;          // [rows, columns]
  Index rows, depth, columns;
  bool transposed;

  void Run(const Workers& workers, Index threads) const {
    const Index strips = CeilDiv(columns, kStrip), bands = Bands(strips, threads), parts = threads / bands;
    workers.Run(threads, [&](Index task) {
      const Index band = task / parts, part = task % parts;
      const Index first = strips * part / parts, count = strips * (part + 1) / parts - first;
      const Index panels = CeilDiv(count, kPanel / kStrip);
      const auto start = [&](Index i) { return std::min(columns, (first + count * i / panels) * kStrip); };
      const Index top = rows * band / bands, bottom = rows * (band + 1) / bands;
      for (Index i = 0; i < panels && top < bottom; ++i) Panel(top, bottom, start(i), start(i + 1));
    });
  }

 private:
  static constexpr int kTerms = A::kTerms;
  // A block has up to so many columns and cells. One sum of 16-bit integers must not be longer.
  static constexpr Index kPanel = 128;
  static constexpr Index kCells = kTerms == 2 && A::kIntegers ? kMostIntegerCells : 384;
  // A tile is multiplied in runs of so many cells, between which it fetches some of the next block.
  static constexpr Index kRun = 16;

  // Into how many bands to divide the rows, where the strips alone cannot be shared out evenly.
  // Each band packs the weights again, which takes as long as multiplying about 16 rows.
  Index Bands(Index strips, Index threads) const {
    const auto time = [&](Index bands) { return CeilDiv(strips, threads / bands) * (rows / bands + 16); };
    Index best = 1;
    for (Index bands = 2; bands <= threads; ++bands) {
      if (threads % bands == 0 && time(bands) < time(best)) best = bands;
    }
    return best;
  }

  Rows<const T> From(Index term, Index column) const {
    return transposed ? Rows<const T>{weights, depth}.From(column, term)
                      : Rows<const T>{weights, columns}.From(term, column);
  }

  void Panel(Index top, Index bottom, Index first, Index stop) const {
    static thread_local Scratch scratch;
    float* const copy = scratch.Take(kCells * kPanel);
    const Index block = EvenTile(CeilDiv(depth, kRun * kTerms), kCells / kRun) * kRun * kTerms;
    const Index width = stop - first, tile = EvenTile(bottom - top, kTileRows), size = sizeof(T);
    const Index runs = CeilDiv(bottom - top, tile) * CeilDiv(width, kStrip) * (block / kTerms / kRun);
    const auto [height, length] = transposed ? std::pair(width, block) : std::pair(block, width);

    for (Index k = 0; k < depth; k += block) {
      const Index terms = std::min(block, depth - k), cells = terms / kTerms;
      for (Index n = 0; n < width; n += kStrip) {
        const Rows<float> strip{copy + n * cells, kStrip};
        const Index count = std::min<Index>(kStrip, width - n);
        transposed ? PackTransposed<A>(From(k, first + n), strip, terms, count)
                   : Pack<A>(From(k, first + n), strip, terms, count);
      }
      const Rows<const T> next = k + terms < depth ? From(k + terms, first) : From(0, stop % columns);
      RowsAhead ahead{uintptr_t(next.data), next.stride * size, length * size, height, CeilDiv(height, runs)};
      const Rows<const float> inputs{x + EncodedSize<A>(k), EncodedSize<A>(depth)};
      for (Index r = top; r < bottom; r += tile) {
        WithConstant<kTileRows>(std::min(tile, bottom - r), [&](auto M) {
          Sweep<decltype(M)::value>(inputs.From(r, 0), copy, {y + r * columns + first, columns},
                                    cells, width, k > 0, ahead);
        });
      }
    }
  }

  // M rows of inputs times a block, which is `[strips, cells, kStrip]`.
  template <int M>
  static __attribute__((noinline)) void Sweep(Rows<const float> inputs, const float* block,
                                              Rows<float> results, Index cells, Index width,
                                              bool add, RowsAhead& ahead) {
    Index n = 0;
    for (; n + kStrip <= width; n += kStrip) {
      Tile<M>(inputs, {block + n * cells, kStrip}, results.From(0, n), cells, add, ahead);
    }
    // Cells of several terms are used only where the columns fill whole strips.
    if (n < width) {
      const Rows<const float> strip{block + n * cells, kStrip};
      Multiply(inputs, strip, results.From(0, n), M, cells, width - n, add);
    }
  }

  template <int M>
  static FCA_INLINE void Tile(Rows<const float> inputs, Rows<const float> strip, Rows<float> to,
                              Index cells, bool add, RowsAhead& ahead) {
    constexpr int V = kTileVectors;
    Vec sums[M][V];
    if constexpr (kTerms == 4) {
      for (Index k = 0; k < cells; k += A::kGroupCells, inputs.data += A::kGroupSize, add = true) {
        ahead.Advance();
        EachOfTile<M, V>([&](int m, int v) FCA_INLINED {
          sums[m][v] = Broadcast(inputs[m] + A::kGroupCells);
        });
        AddProducts<A>(sums, inputs, strip.From(k, 0), A::kGroupCells, [] {});
        EachOfTile<M, V>([&](int m, int v) FCA_INLINED {
          float* const result = to[m] + v * kLanes;
          const Vec before = add ? Load(result) : Vec{};
          Store(result, A::AddGroup(before, sums[m][v], inputs[m][A::kGroupCells + 1]));
        });
      }
    } else {
      EachOfTile<M, V>([&](int m, int v) FCA_INLINED { sums[m][v] = BeginSums<A>(to[m] + v * kLanes, add); });
      for (Index k = 0; k < cells; k += kRun) {
        ahead.Advance();
        AddProducts<A>(sums, inputs.From(0, k), strip.From(k, 0), std::min(kRun, cells - k), [] {});
      }
      EachOfTile<M, V>([&](int m, int v) FCA_INLINED { EndSums<A>(to[m] + v * kLanes, add, sums[m][v]); });
    }
  }
};

}  // namespace fca
