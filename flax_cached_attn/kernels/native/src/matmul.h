// float32 or bfloat16 rows times float32, bfloat16 or int8 weights.
#pragma once

#include "packed.h"
#include "streamed.h"

namespace fca {

// A product, whatever its arithmetic.
template <class T>
struct Factors {
  const float* x;     // [rows, depth]; if `is_bfloat16`, two inputs are in the place of each float
  const T* weights;   // [depth, columns], or [columns, depth] if `transposed`
  float* y;           // [rows, columns]
  Index rows, depth, columns;
  bool transposed, is_bfloat16;
  // This counts the repeats that were left out. The order of a sum then follows from the shapes
  // alone, so no row's rounding depends on another row.
  Index all_rows;
};

template <class T, class A = InFloat32>
class Matmul : Factors<T> {
 public:
  explicit Matmul(const Factors<T>& factors) : Factors<T>(factors) {}

  // Whether this arithmetic can serve these sizes. Cells of several terms have no code for
  // remainders, and those of four have none for few rows.
  bool Fits() const {
    if (depth % (kTerms * kLanes)) return false;
    // A matrix so wide is taken for the output layer, where 8-bit inputs would double the error.
    if (kTerms == 4) return FillsStrips() && all_rows > kMostRowsIn16Bits && columns <= 7 * depth;
    if (!transposed) return FillsStrips();
    return !A::kIntegers || depth <= kTerms * kMostIntegerCells * kLanes;
  }

  // The operations around a matmul divide its rows among the threads. With enough rows, it costs
  // less for each thread to read all the weights than to fetch rows from another core's cache.
  void Run(const Workers& workers) const {
    const Index threads = workers.For(all_rows * depth * columns, 1 << 16);
    Matmul whole = *this;
    whole.runs_ = threads;
    whole.packs_ = Packs(AreEnoughForBands(all_rows, threads) ? all_rows / threads : all_rows);
    if (!AreEnoughForBands(rows, threads)) return whole.Encoded(workers, threads);
    workers.Run(threads, [&](Index i) {
      const Index top = rows * i / threads;
      Matmul band = whole;
      band.x += top * (is_bfloat16 ? depth / 2 : depth), band.y += top * columns;
      band.rows = rows * (i + 1) / threads - top;
      band.Encoded(workers.Alone(), 1);
    });
  }

 private:
  using Factors<T>::x, Factors<T>::weights, Factors<T>::y, Factors<T>::rows, Factors<T>::depth,
      Factors<T>::columns, Factors<T>::transposed, Factors<T>::is_bfloat16, Factors<T>::all_rows;

  static constexpr int kTerms = A::kTerms;
  // Rows that are bound by memory would gain nothing from coarser inputs.
  static constexpr Index kMostRowsIn16Bits = 32;

  // These decide the order of a sum, which is the same with bands of rows as without.
  Index runs_ = 1;
  bool packs_ = false;

  // The least band grows with the threads, so that together they ask no more of the memory. With
  // narrower vectors, arithmetic takes most of the time, and is quicker on more rows.
  static bool AreEnoughForBands(Index rows, Index threads) {
    return rows >= (kLanes == 16 ? 8 : 64) * threads * threads;
  }

  bool FillsStrips() const { return kTerms == 1 || columns % (4 * kLanes) == 0; }

  // Whether there are enough rows to repay a copy of the weights. With AVX-512, arithmetic on
  // weights that are read in place keeps up for longer, while its sums fit the second-level cache.
  bool Packs(Index height) const {
    const bool sums_fit = kLanes == 16 && height * columns <= 1 << 17;
    const Index few = !transposed && sums_fit ? 48 : kTerms == 1 ? 32 : 24;
    return kTerms == 4 || (FillsStrips() && height > few);
  }

  // Multiplies the inputs as this arithmetic's cells, which they may be already.
  void Encoded(const Workers& workers, Index threads) const {
    if (!A::kIntegers && kTerms == (is_bfloat16 ? 2 : 1)) return OnCells(workers, threads);
    static thread_local Scratch scratch;
    const Index cells = EncodedSize<A>(depth);
    float *const encoded = scratch.Take(rows * (cells + 1)), *const units = encoded + rows * cells;
    workers.EachRow(rows, depth, [&](Index r) {
      if (!is_bfloat16) {
        units[r] = A::Encode(x + r * depth, depth, encoded + r * cells);
      } else {
        const Rows<const BFloat16> row{reinterpret_cast<const BFloat16*>(x) + r * depth, 0};
        Pack(row, {encoded + r * cells, 0}, 1, depth);
      }
    });
    Matmul on_cells = *this;
    on_cells.x = encoded;
    on_cells.OnCells(workers, threads);
    if (!A::kIntegers || kTerms != 2) return;
    workers.EachRow(rows, columns, [&](Index r) {
      const float unit = units[r];
      for (float *p = y + r * columns, *stop = p + columns; p < stop; ++p) *p *= unit;
    });
  }

  // From here on, `x` holds cells.
  Index Cells() const { return depth / kTerms; }

  void OnCells(const Workers& workers, Index threads) const {
    if (packs_) {
      return Packed<T, A>{x, weights, y, rows, depth, columns, transposed}.Run(workers, threads);
    }
    if constexpr (kTerms <= 2) {
      if (transposed) return ByDots(workers, threads);
      Streamed<T, A>{x, weights, y, rows, Cells(), columns, all_rows}.Run(workers, runs_);
    }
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
