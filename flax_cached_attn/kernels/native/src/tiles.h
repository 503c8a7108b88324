// The two register-tiled products that both attention and the dense layer are made of.
#pragma once

#include <type_traits>

#include "arithmetic.h"

namespace fca {

// Which of the processor's caches a prefetch fills.
constexpr int kToFirstLevel = 3, kToSecondLevel = 2;

// Runs ahead of a product through memory that is wanted next, as fast as the product reads.
// A tile reads many rows at once, and memory is a fifth faster if it is asked in plain order.
struct Lookahead {
  uintptr_t next = 0;  // an integer, since it may run past the array; a prefetch never faults

  Lookahead() = default;
  Lookahead(const void* data, Index bytes) : next(reinterpret_cast<uintptr_t>(data) + bytes) {}

  template <int Bytes, int Locality = kToFirstLevel>
  FCA_INLINE void Advance() {
    FCA_UNROLL for (int i = 0; i < Bytes; i += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(next + i), 0, Locality);
    }
    next += Bytes;
  }
};

template <class T>
struct Rows {
  T* data;
  Index stride;

  FCA_INLINE T* operator[](Index row) const { return data + row * stride; }
  FCA_INLINE Rows From(Index row, Index column) const { return {(*this)[row] + column, stride}; }
};

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kStrip = kTileVectors * kLanes;

// Calls f with n, which is between 1 and Most, as a compile-time constant.
template <int Most, class F>
FCA_INLINE void WithConstant(Index n, F&& f) {
  if constexpr (Most > 1) {
    if (n < Most) return WithConstant<Most - 1>(n, f);
  }
  f(std::integral_constant<int, Most>());
}

// The size of equal tiles, none above `most`: 8 rows are faster as 4 and 4 than as 6 and 2.
constexpr Index EvenTile(Index n, Index most) { return n ? CeilDiv(n, CeilDiv(n, most)) : 1; }

// `each_term` is called once for each row of b, to fetch what is wanted later.
template <int M, int V, class A, class T, class F>
FCA_INLINE void MultiplyTile(Rows<const float> a, Rows<const T> b, Rows<float> c, Index depth,
                             bool add, F&& each_term) {
  Vec sums[M][V];
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    FCA_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = BeginSums<A>(c[m] + v * kLanes, add);
  }
  for (Index k = 0; k < depth; ++k) {
    Vec row[V];
    FCA_UNROLL for (int v = 0; v < V; ++v) row[v] = Load(b[k] + v * kLanes);
    each_term();
    FCA_UNROLL for (int m = 0; m < M; ++m) {
      const Vec input = Broadcast(a[m] + k);
      FCA_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = A::MultiplyAdd(sums[m][v], input, row[v]);
    }
  }
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    FCA_UNROLL for (int v = 0; v < V; ++v) EndSums<A>(c[m] + v * kLanes, add, sums[m][v]);
  }
}

// M rows of `Multiply`, for columns that fill whole vectors.
template <int M, bool kFetches, class T>
__attribute__((noinline)) void MultiplyRows(const Rows<const float>& a, const Rows<const T>& b,
                                            const Rows<float>& c, Index first, Index depth,
                                            Index columns, bool add, Lookahead* shared) {
  Lookahead ahead = kFetches ? *shared : Lookahead();  // a copy stays in a register
  const auto tile = [&](Index n, auto V) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(V)::value;
    MultiplyTile<M, kVectors, InFloat32>(a.From(first, 0), b.From(0, n), c.From(first, n), depth, add, [&] {
      if constexpr (kFetches) ahead.Advance<kVectors * kLanes * sizeof(T)>();
    });
  };
  Index n = 0;
  for (; n + kStrip <= columns; n += kStrip) tile(n, std::integral_constant<int, kTileVectors>());
  for (; n < columns; n += kLanes) tile(n, std::integral_constant<int, 1>());
  if constexpr (kFetches) *shared = ahead;
}

// c[rows, columns] = a[rows, depth] b[depth, columns], plus the old c if `add`.
template <class T>
void Multiply(const Rows<const float>& a, const Rows<const T>& b, const Rows<float>& c, Index rows,
              Index depth, Index columns, bool add, Lookahead* ahead = nullptr) {
  const Index whole = columns / kLanes * kLanes, tile = EvenTile(rows, kTileRows);
  for (Index m = 0; m < rows; m += tile) {
    WithConstant<kTileRows>(std::min(tile, rows - m), [&](auto constant) {
      constexpr int M = decltype(constant)::value;
      ahead && !m ? MultiplyRows<M, true>(a, b, c, m, depth, whole, add, ahead)
                  : MultiplyRows<M, false>(a, b, c, m, depth, whole, add, nullptr);
    });
  }
  for (Index n = whole; n < columns; ++n) {
    for (Index m = 0; m < rows; ++m) {
      float sum = add ? c[m][n] : 0;
      for (Index k = 0; k < depth; ++k) sum += a[m][k] * ToFloat(b[k][n]);
      c[m][n] = sum;
    }
  }
}

// M rows of a against N rows of b, where N is at most 4.
template <int M, int N, class T>
FCA_INLINE void DotTile(Rows<const float> a, Rows<const T> b, Rows<float> c, Index depth,
                        Lookahead& ahead) {
  Vec sums[M][4] = {};
  const Index whole = depth / kLanes * kLanes;
  for (Index k = 0; k < whole; k += kLanes) {
    ahead.Advance<N * kLanes * sizeof(T)>();
    FCA_UNROLL for (int n = 0; n < N; ++n) {
      const Vec row = Load(b[n] + k);
      FCA_UNROLL for (int m = 0; m < M; ++m) sums[m][n] += Load(a[m] + k) * row;
    }
  }
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    const Vec four = Sums(sums[m]);
    std::memcpy(c[m], &four, N * sizeof(float));
  }
  for (Index k = whole; k < depth; ++k) {
    for (int m = 0; m < M; ++m) {
      for (int n = 0; n < N; ++n) c[m][n] += a[m][k] * ToFloat(b[n][k]);
    }
  }
}

// c[rows, columns] = a[rows, depth] b[columns, depth]ᵀ
template <class T>
void MultiplyTransposed(Rows<const float> a, Rows<const T> b, Rows<float> c, Index rows,
                        Index depth, Index columns, Lookahead& shared) {
  constexpr int kMostRows = kRegisters / 6;
  const Index tile = EvenTile(rows, kMostRows);
  for (Index m = 0; m < rows; m += tile) {
    WithConstant<kMostRows>(std::min(tile, rows - m), [&](auto constant) {
      constexpr int M = decltype(constant)::value;
      const auto left = a.From(m, 0);
      Lookahead ahead = shared;
      Index n = 0;
      for (; n + 4 <= columns; n += 4) {
        DotTile<M, 4>(left, b.From(n, 0), c.From(m, n), depth, ahead);
      }
      for (; n < columns; ++n) DotTile<M, 1>(left, b.From(n, 0), c.From(m, n), depth, ahead);
      if (m + tile >= rows) shared = ahead;
    });
  }
}

// A float32 copy of a block that many rows are about to be multiplied by.
template <class T>
Rows<const float> Pack(Rows<const T> from, Rows<float> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) {
    Index n = 0;
    for (; n + kLanes <= columns; n += kLanes) {
      Lookahead(from[r] + n, 16 * from.stride * sizeof(T)).Advance<1>();
      Store(to[r] + n, Load(from[r] + n));
    }
    for (; n < columns; ++n) to[r][n] = ToFloat(from[r][n]);
  }
  return {to.data, to.stride};
}

// Interleaving the first half of a square's rows with the second, log2(side) times, transposes it.
template <int Rounds = kLanes>
FCA_INLINE void StoreTransposed(const Vec (&square)[kLanes], Rows<float> to) {
  if constexpr (Rounds == 1) {
    FCA_UNROLL for (int i = 0; i < kLanes; ++i) Store(to[i], square[i]);
  } else {
    Vec next[kLanes];
    FCA_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = Shuffle<Interleaved<0>>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = Shuffle<Interleaved<1>>(square[i], square[i + kLanes / 2]);
    }
    StoreTransposed<Rounds / 2>(next, to);
  }
}

template <class T>
Rows<const float> PackTransposed(Rows<const T> from, Rows<float> to, Index rows, Index columns) {
  const Index height = rows / kLanes * kLanes, width = columns / kLanes * kLanes;
  for (Index r = 0; r < height; r += kLanes) {
    for (Index n = 0; n < width; n += kLanes) {
      Vec square[kLanes];
      FCA_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Load(from[r + i] + n);
      StoreTransposed(square, to.From(n, r));
    }
  }
  for (Index r = 0; r < rows; ++r) {
    for (Index n = r < height ? width : 0; n < columns; ++n) to[n][r] = ToFloat(from[r][n]);
  }
  return {to.data, to.stride};
}

}  // namespace fca
