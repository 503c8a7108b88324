// The matmul for many rows, which is bound by arithmetic. Each weight is converted once, into a
// block that stays in the second-level cache while all the rows are multiplied by it.
#pragma once

#include <numeric>

#include "parallel.h"
#include "tiles.h"

namespace fca {

// A task takes a panel of the weights' columns, and goes down it a block at a time.
template <class T, class A>
struct Packed {
  const float* x;    // [rows, depth], in cells
  const T* weights;  // [depth * kTerms, columns]
  float* y;          // [rows, columns]
  Index rows, depth, columns;

  void Run(const Workers& workers, Index threads) const {
    const Index strips = CeilDiv(columns, kStrip);
    // Where so few strips cannot be shared out evenly, the rows are divided too.
    const Index even = strips < 8 * threads ? threads / std::gcd(threads, strips) : 1;
    const Index bands = std::clamp<Index>(rows / 96, 1, even);
    const Index fewest = CeilDiv(CeilDiv(strips, kPanel / kStrip), threads) * threads;
    const Index panels = bands > 1 ? strips : std::min(strips, fewest);
    const auto first_column = [&](Index i) { return std::min(columns, strips * i / panels * kStrip); };

    workers.Run(panels * bands, [&](Index task) {
      const Index band = task / panels, panel = task % panels;
      Panel(rows * band / bands, rows * (band + 1) / bands, first_column(panel),
            first_column(panel + 1), first_column((panel + threads) % panels));
    });
  }

 private:
  static constexpr int kTerms = A::kTerms;
  // A block has up to so many columns and cells. One sum in integers must not be longer.
  static constexpr Index kPanel = 128, kDepth = A::kIntegers ? kMostIntegerCells : 576;

  // The weights of the block that this thread is likely to pack next, fetched a few rows at a time.
  struct NextBlock {
    uintptr_t row;
    Index stride, bytes, left, share;

    FCA_INLINE void FetchShare() {
      for (Index count = share; count > 0 && left > 0; --count, --left, row += stride) {
        for (uintptr_t line = row & ~uintptr_t{63}; line < row + bytes; line += 64) {
          __builtin_prefetch(reinterpret_cast<void*>(line), 0, kToSecondLevel);
        }
      }
    }
  };

  // `afterwards` is the first column of the panel that this thread is likely to take next.
  void Panel(Index top, Index bottom, Index first, Index stop, Index afterwards) const {
    static thread_local Scratch scratch;
    float* const copy = scratch.Take(kDepth * kPanel);
    const Index block = EvenTile(depth, kDepth), tile = EvenTile(bottom - top, kTileRows);
    const Index width = stop - first, tiles = CeilDiv(bottom - top, tile) * CeilDiv(width, kStrip);
    const Index share = CeilDiv(kTerms * block, tiles), bytes = sizeof(T);

    for (Index k = 0; k < depth; k += block) {
      const Index size = std::min(block, depth - k);
      PackStrips({weights + k * kTerms * columns + first, columns}, copy, size, width);
      const Index at = k + size < depth ? (k + size) * kTerms * columns + first : afterwards;
      NextBlock next{uintptr_t(weights + at), columns * bytes, width * bytes, kTerms * block, share};
      for (Index r = top; r < bottom; r += tile) {
        WithConstant<kTileRows>(std::min(tile, bottom - r), [&](auto M) {
          Sweep<decltype(M)::value>(x + r * depth + k, copy, y + r * columns + first, size, width,
                                    k > 0, next);
        });
      }
    }
  }

  // M rows of inputs times a block.
  template <int M>
  __attribute__((noinline)) void Sweep(const float* inputs, const float* block, float* sums,
                                       Index cells, Index width, bool add, NextBlock& next) const {
    const Rows<const float> a{inputs, depth};
    Index n = 0;
    for (; n + kStrip <= width; n += kStrip) {
      next.FetchShare();
      MultiplyTile<M, kTileVectors, A, float>(a, {block + n * cells, kStrip}, {sums + n, columns},
                                              cells, add, [] {});
    }
    if (n < width) {
      Multiply<float>(a, {block + n * cells, kStrip}, {sums + n, columns}, M, cells, width - n, add);
    }
  }

  // Copies a block as cells of `[strips, cells, kStrip]`. It reads each row of weights in order.
  static void PackStrips(Rows<const T> from, float* copy, Index cells, Index width) {
    const Index whole = width / kStrip * kStrip;
    for (Index r = 0; r < cells; ++r) {
      const T* const row = from[r * kTerms];
      for (Index n = 0; n < whole; n += kStrip) {
        float* const to = copy + n * cells + r * kStrip;
        FCA_UNROLL for (int i = 0; i < kStrip; i += kTerms * kLanes) {
          if constexpr (kTerms == 1) {
            Store(to + i, Load(row + n + i));
          } else {
            const auto [low, high] = InOrder(LoadColumns<A>(row + n + i, from.stride));
            Store(to + i, low), Store(to + i + kLanes, high);
          }
        }
      }
    }
    // Cells of two terms are used only where the columns fill whole strips.
    if (whole < width) Pack(from.From(0, whole), {copy + whole * cells, kStrip}, cells, width - whole);
  }
};

}  // namespace fca
