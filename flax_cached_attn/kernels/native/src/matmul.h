// float32 rows times float32, bfloat16 or int8 weights, summed in float32.
#pragma once

#include "parallel.h"
#include "tiles.h"

namespace fca {

template <class T>
struct Matmul {
  const float* x;    // [rows, depth]
  const T* weights;  // [depth, columns], or [columns, depth] if transposed
  float* y;          // [rows, columns]
  Index rows, depth, columns;

  void Run(const Workers& workers, bool transposed) const {
    const Index threads = workers.For(rows * depth * columns, 1 << 16);
    if (transposed) return ByDots(workers, threads);
    rows <= kFewRows ? Streamed(workers, threads) : Packed(workers, threads);
  }

 private:
  static constexpr Index kFewRows = sizeof(T) < 4 ? 32 : 16;

  // Few rows are bound by memory. Each thread reads its own run of the weights once, in order,
  // and the partial sums are added at the end.
  void Streamed(const Workers& workers, Index threads) const {
    // Sums are loaded and stored once a block, which more rows feel more.
    const Index block = rows <= 2 ? 8 : rows <= 8 ? 16 : kFewRows;
    const Index run = CeilDiv(depth, std::min(threads, CeilDiv(depth, 64)) * block) * block;
    const Index runs = CeilDiv(depth, run), size = rows * columns;
    static thread_local Scratch scratch;
    float* const partial = scratch.Take((runs - 1) * size);

    workers.Run(runs, [&](Index part) {
      const Index first = part * run, stop = std::min(depth, first + run);
      const Rows<float> sums{part ? partial + (part - 1) * size : y, columns};
      Lookahead ahead(weights + first * columns, (block + 2) * columns * sizeof(T));
      for (Index k = first; k < stop; k += block) {
        Multiply<T>({x + k, depth}, {weights + k * columns, columns}, sums, rows,
                    std::min(block, stop - k), columns, k > first, &ahead);
      }
    });
    const Index shares = workers.For((runs - 1) * size, 1 << 12);
    workers.Run(shares, [&](Index share) {
      const Index first = size * share / shares, stop = size * (share + 1) / shares;
      for (Index part = 1; part < runs; ++part) {
        for (Index i = first; i < stop; ++i) y[i] += partial[(part - 1) * size + i];
      }
    });
  }

  // Many rows are bound by arithmetic. A block of weights is converted once and used for them all.
  void Packed(const Workers& workers, Index threads) const {
    constexpr Index kBlock = 512;
    const Index strips = CeilDiv(columns, kStrip), block = EvenTile(depth, kBlock);
    // A band of rows stays in cache. More bands, down to 128 rows, give the threads enough tasks.
    const Index for_threads = std::min(CeilDiv(8 * threads, strips), CeilDiv(rows, 128));
    const Index bands = std::max(CeilDiv(rows, 264), for_threads);
    const Index height = CeilDiv(CeilDiv(rows, bands), kTileRows) * kTileRows;

    workers.Run(strips * CeilDiv(rows, height), [&](Index task) {
      static thread_local Scratch scratch;
      const Rows<float> copy{scratch.Take(kBlock * kStrip), kStrip};
      const Index m = task / strips * height, n = task % strips * kStrip;
      const Index width = std::min<Index>(kStrip, columns - n);
      const Index stop = std::min(rows, m + height), tile = EvenTile(stop - m, kTileRows);
      const Index share = CeilDiv(block, CeilDiv(stop - m, tile));
      for (Index k = 0; k < depth; k += block) {
        const Index size = std::min(block, depth - k);
        const auto packed = Pack<T>({weights + k * columns + n, columns}, copy, size, width);
        // The block that this thread is likely to pack next is fetched between the tiles.
        Index next = k + size < depth ? (k + size) * columns + n : n + threads * kStrip;
        for (Index r = m; r < stop; r += tile) {
          for (Index i = 0; i < share; ++i, next += columns) {
            Lookahead(weights, next * sizeof(T)).Advance<kStrip * sizeof(T), kToSecondLevel>();
          }
          Multiply<float>({x + r * depth + k, depth}, packed, {y + r * columns + n, columns},
                          std::min(tile, stop - r), size, width, k > 0);
        }
      }
    });
  }

  // An embedding table used as the output layer.
  void ByDots(const Workers& workers, Index threads) const {
    constexpr Index kBlock = 8;
    const Index width = CeilDiv(CeilDiv(columns, threads > 1 ? 8 * threads : 1), 16) * 16;
    const Index height = EvenTile(rows, 60), parts = CeilDiv(columns, width);

    workers.Run(parts * CeilDiv(rows, height), [&](Index task) {
      const Index m = task / parts * height, first = task % parts * width;
      const Index stop = std::min(columns, first + width);
      Lookahead ahead(weights + first * depth, (kBlock + 2) * depth * sizeof(T));
      for (Index n = first; n < stop; n += kBlock) {
        MultiplyTransposed<T>({x + m * depth, depth}, {weights + n * depth, depth},
                              {y + m * columns + n, columns}, std::min(height, rows - m), depth,
                              std::min(kBlock, stop - n), ahead);
      }
    });
  }
};

}  // namespace fca
