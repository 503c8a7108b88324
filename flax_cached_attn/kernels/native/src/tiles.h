// The two register-tiled products that both attention and the dense layer are made of.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fca {

// Rows of a matrix. While a product reads an element, it prefetches the one `ahead` further on.
template <class T>
struct Rows {
  T* data;
  Index stride;
  Index ahead = 0;

  FCA_INLINE T* operator[](Index row) const { return data + row * stride; }
  FCA_INLINE Rows From(Index row, Index column) const {
    return {data + row * stride + column, stride, ahead};
  }
  FCA_INLINE void Prefetch(const T* p) const {
    // As an integer, since the address may be past the array. A prefetch never faults.
    const uintptr_t address = reinterpret_cast<uintptr_t>(p) + ahead * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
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

template <int M, int V, class T>
void MultiplyTile(Rows<const float> a, Rows<const T> b, Rows<float> c, Index depth, bool add) {
  Vec sums[M][V];
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    FCA_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = add ? Load(c[m] + v * kLanes) : Vec{};
  }
  for (Index k = 0; k < depth; ++k) {
    Vec row[V];
    FCA_UNROLL for (int v = 0; v < V; ++v) {
      row[v] = Load(b[k] + v * kLanes);
      if (v * kLanes * sizeof(T) % 64 == 0 && b.ahead) b.Prefetch(b[k] + v * kLanes);
    }
    FCA_UNROLL for (int m = 0; m < M; ++m) {
      FCA_UNROLL for (int v = 0; v < V; ++v) sums[m][v] += a[m][k] * row[v];
    }
  }
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    FCA_UNROLL for (int v = 0; v < V; ++v) Store(c[m] + v * kLanes, sums[m][v]);
  }
}

// c[rows, columns] = a[rows, depth] b[depth, columns], plus the old c if `add`.
template <class T>
void Multiply(Rows<const float> a, Rows<const T> b, Rows<float> c, Index rows, Index depth,
              Index columns, bool add) {
  const Index whole = columns / kLanes * kLanes, tile = EvenTile(rows, kTileRows);
  for (Index n = 0; n < whole; n += kStrip) {
    Rows<const T> strip = b.From(0, n);
    for (Index m = 0; m < rows; m += tile, strip.ahead = 0) {
      WithConstant<kTileRows>(std::min(tile, rows - m), [&](auto M) {
        WithConstant<kTileVectors>((whole - n) / kLanes, [&](auto V) {
          MultiplyTile<decltype(M)::value, decltype(V)::value>(a.From(m, 0), strip, c.From(m, n),
                                                               depth, add);
        });
      });
    }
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
FCA_INLINE void DotTile(Rows<const float> a, Rows<const T> b, Rows<float> c, Index depth) {
  Vec sums[M][4] = {};
  const Index whole = depth / kLanes * kLanes;
  for (Index k = 0; k < whole; k += kLanes) {
    FCA_UNROLL for (int n = 0; n < N; ++n) {
      const Vec row = Load(b[n] + k);
      if (k * sizeof(T) % 64 == 0) b.Prefetch(b[n] + k);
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
                        Index depth, Index columns) {
  constexpr int kMostRows = kRegisters / 6;
  const Index tile = EvenTile(rows, kMostRows);
  for (Index m = 0; m < rows; m += tile) {
    WithConstant<kMostRows>(std::min(tile, rows - m), [&](auto constant) {
      constexpr int M = decltype(constant)::value;
      Index n = 0;
      for (; n + 4 <= columns; n += 4) DotTile<M, 4>(a.From(m, 0), b.From(n, 0), c.From(m, n), depth);
      for (; n < columns; ++n) DotTile<M, 1>(a.From(m, 0), b.From(n, 0), c.From(m, n), depth);
    });
  }
}

// A float32 copy of a block that many rows are about to be multiplied by.
template <class T>
Rows<const float> Pack(Rows<const T> from, Rows<float> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) {
    Index n = 0;
    for (; n + kLanes <= columns; n += kLanes) {
      if (n * sizeof(T) % 64 == 0) from.Prefetch(from[r] + n);
      Store(to[r] + n, Load(from[r] + n));
    }
    for (; n < columns; ++n) to[r][n] = ToFloat(from[r][n]);
  }
  return {to.data, to.stride};
}

template <class T>
Rows<const float> PackTransposed(Rows<const T> from, Rows<float> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) {
    for (Index n = 0; n < columns; ++n) to[n][r] = ToFloat(from[r][n]);
  }
  return {to.data, to.stride};
}

}  // namespace fca
