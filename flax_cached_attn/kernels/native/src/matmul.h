// float32 rows times float32, bfloat16 or int8 weights.
#pragma once

#include "packed.h"
#include "streamed.h"

namespace fca {

template <class T, class A = InFloat32>
struct Matmul {
  const float* x;    // [rows, depth]
  const T* weights;  // [depth, columns], or [columns, depth] if transposed
  float* y;          // [rows, columns]
  Index rows, depth, columns;

  // Whether this arithmetic can serve these sizes. Cells of two terms have no code for remainders.
  bool Fits(bool transposed) const {
    if (depth % (2 * kLanes)) return false;
    if constexpr (A::kIntegers) {
      if (transposed) return depth <= kTerms * kMostIntegerCells * kLanes;
    }
    return transposed || columns % (4 * kLanes) == 0;
  }

  // Up to so many rows are bound by memory.
  static constexpr Index kFewRows = 24;

  // `all_rows` counts the repeats that were left out. The order of a sum then follows from the
  // shapes alone, so no row's rounding depends on another row.
  void RunAsFor(Index all_rows, const Workers& workers, bool transposed) const {
    if constexpr (kTerms == 1) {
      OnCells(all_rows, workers, transposed);
    } else {
      static thread_local Scratch scratch;
      const Index cells = depth / kTerms;
      float *const encoded = scratch.Take(rows * (cells + 1)), *const units = encoded + rows * cells;
      EachRow(workers, depth, [&](Index r) {
        units[r] = A::Encode(x + r * depth, depth, encoded + r * cells);
      });
      Matmul{encoded, weights, y, rows, depth, columns}.OnCells(all_rows, workers, transposed);
      if (!A::kIntegers) return;
      EachRow(workers, columns, [&](Index r) {
        const float unit = units[r];
        for (float *p = y + r * columns, *stop = p + columns; p < stop; ++p) *p *= unit;
      });
    }
  }

 private:
  static constexpr int kTerms = A::kTerms;

  template <class F>
  void EachRow(const Workers& workers, Index width, const F& f) const {
    const Index shares = workers.For(rows * width, 1 << 14);
    workers.Run(shares, [&](Index i) {
      for (Index r = rows * i / shares; r < rows * (i + 1) / shares; ++r) f(r);
    });
  }

  // From here on, `x` holds cells.
  Index Cells() const { return depth / kTerms; }

  void OnCells(Index all_rows, const Workers& workers, bool transposed) const {
    const Index threads = workers.For(all_rows * depth * columns, 1 << 16);
    if (transposed) return ByDots(workers, threads);
    if (all_rows > kFewRows) {
      return Packed<T, A>{x, weights, y, rows, Cells(), columns}.Run(workers, threads);
    }
    Streamed<T, A>{x, weights, y, rows, Cells(), columns}.Run(workers, threads);
  }

  // An embedding table used as the output layer.
  void ByDots(const Workers& workers, Index threads) const {
    const Index width = CeilDiv(CeilDiv(columns, threads > 1 ? 8 * threads : 1), 48) * 48;
    const Index height = EvenTile(rows, 64), parts = CeilDiv(columns, width);

    workers.Run(parts * CeilDiv(rows, height), [&](Index task) {
      const Index top = task / parts * height, bottom = std::min(rows, top + height);
      const Index first = task % parts * width, stop = std::min(columns, first + width);
      const Index tile = EvenTile(bottom - top, kMostDotRows);
      for (Index n = first; n < stop; n += kDotBlock) {
        for (Index m = top; m < bottom; m += tile) {
          WithConstant<kMostDotRows>(std::min(tile, bottom - m), [&](auto M) {
            Dots<decltype(M)::value>(m, n, std::min(stop, n + kDotBlock));
          });
        }
      }
    });
  }

  static constexpr int kDotBlock = 12, kMostDotRows = kRegisters / 4;

  // M rows of the input against some rows of the table.
  template <int M>
  __attribute__((noinline)) void Dots(Index m, Index n, Index stop) const {
    constexpr int N = 4 * M + 5 <= kRegisters ? 4 : 3;
    for (; n + N <= stop; n += N) DotTile<M, N>(m, n);
    for (; n < stop; ++n) {
      for (Index i = m; i < m + M; ++i) OneDot(i, n);
    }
  }

  template <int M, int N>
  FCA_INLINE void DotTile(Index m, Index n) const {
    const Rows<const float> inputs{x + m * Cells(), Cells()};
    const Rows<const T> table{weights + n * depth, depth};
    Lookahead ahead(table.data, 8 * depth * sizeof(T));
    Vec sums[M][4] = {};
    const Index whole = Cells() / kLanes * kLanes;
    for (Index k = 0; k < whole; k += kLanes) {
      ahead.Advance<N * kTerms * kLanes * sizeof(T)>();
      Vec row[N];
      FCA_UNROLL for (int j = 0; j < N; ++j) row[j] = LoadCells<A>(table[j] + kTerms * k);
      FCA_UNROLL for (int i = 0; i < M; ++i) {
        const Vec input = InRegister(Load(inputs[i] + k));
        FCA_UNROLL for (int j = 0; j < N; ++j) {
          sums[i][j] = A::MultiplyAdd(sums[i][j], input, row[j]);
        }
      }
    }
    const Rows<float> results{y + m * columns + n, columns};
    FCA_UNROLL for (int i = 0; i < M; ++i) {
      FCA_UNROLL for (Vec& sum : sums[i]) sum = AsFloats<A>(sum);
      const Vec four = Sums(sums[i]);
      std::memcpy(results[i], &four, N * sizeof(float));
    }
    if (whole < Cells()) AddRemainder(m, M, n, N);
  }

  __attribute__((noinline)) void OneDot(Index m, Index n) const { DotTile<1, 1>(m, n); }

  // The terms of a tile's sums that do not fill a vector.
  __attribute__((noinline)) void AddRemainder(Index m, Index height, Index n, Index width) const {
    for (Index k = depth / kLanes * kLanes; k < depth; ++k) {
      for (Index i = m; i < m + height; ++i) {
        for (Index j = n; j < n + width; ++j) {
          y[i * columns + j] += x[i * depth + k] * ToFloat(weights[j * depth + k]);
        }
      }
    }
  }

  // Keeps the compiler from reading it again for each use.
  static FCA_INLINE Vec InRegister(Vec v) {
#ifdef __AVX2__
    asm("" : "+v"(v));
#endif
    return v;
  }
};

}  // namespace fca
