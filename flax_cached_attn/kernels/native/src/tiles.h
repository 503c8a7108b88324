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

// Fetches some rows of a matrix that are wanted next, `share` rows at a time.
struct RowsAhead {
  uintptr_t row = 0;
  Index stride = 0, bytes = 0, left = 0, share = 0;

  FCA_INLINE void Advance() {
    for (Index count = share; count > 0 && left > 0; --count, --left, row += stride) {
      for (uintptr_t line = row & ~uintptr_t{63}; line < row + bytes; line += 64) {
        __builtin_prefetch(reinterpret_cast<void*>(line), 0, kToSecondLevel);
      }
    }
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

// Adds M rows of a times V vectors of b to the sums. `each_row` is called once for each row of b, to
// fetch what is wanted later.
template <class A, int M, int V, class T, class F>
FCA_INLINE void AddProducts(Vec (&sums)[M][V], Rows<const float> a, Rows<const T> b, Index depth,
                            F&& each_row) {
  for (Index k = 0; k < depth; ++k) {
    Vec row[V];
    FCA_UNROLL for (int v = 0; v < V; ++v) row[v] = Load(b[k] + v * kLanes);
    each_row();
    FCA_UNROLL for (int m = 0; m < M; ++m) {
      const Vec input = Broadcast(a[m] + k);
      FCA_UNROLL for (int v = 0; v < V; ++v) sums[m][v] = A::MultiplyAdd(sums[m][v], input, row[v]);
    }
  }
}

// Calls f with each row and each vector of a tile, which is unrolled so that it stays in registers.
template <int M, int V, class F>
FCA_INLINE void EachOfTile(F&& f) {
  FCA_UNROLL for (int m = 0; m < M; ++m) {
    FCA_UNROLL for (int v = 0; v < V; ++v) f(m, v);
  }
}

// M rows of `Multiply`, for columns that fill whole vectors.
template <int M, bool kFetches, class A, class T>
__attribute__((noinline)) void MultiplyRows(const Rows<const float>& a, const Rows<const T>& b,
                                            const Rows<float>& c, Index first, Index depth,
                                            Index columns, bool add, Lookahead* shared) {
  Lookahead ahead = kFetches ? *shared : Lookahead();  // a copy stays in a register
  const auto tile = [&](Index n, auto vectors) FCA_INLINED {
    constexpr int V = decltype(vectors)::value;
    const Rows<float> to = c.From(first, n);
    Vec sums[M][V];
    EachOfTile<M, V>([&](int m, int v) FCA_INLINED { sums[m][v] = BeginSums<A>(to[m] + v * kLanes, add); });
    AddProducts<A>(sums, a.From(first, 0), b.From(0, n), depth, [&] {
      if constexpr (kFetches) ahead.Advance<V * kLanes * sizeof(T)>();
    });
    EachOfTile<M, V>([&](int m, int v) FCA_INLINED { EndSums<A>(to[m] + v * kLanes, add, sums[m][v]); });
  };
  Index n = 0;
  for (; n + kStrip <= columns; n += kStrip) tile(n, std::integral_constant<int, kTileVectors>());
  if (kTileVectors > 2 && n + 2 * kLanes <= columns) {
    tile(n, std::integral_constant<int, 2>()), n += 2 * kLanes;
  }
  if (n < columns) tile(n, std::integral_constant<int, 1>());
  if constexpr (kFetches) *shared = ahead;
}

// c[rows, columns] = a[rows, depth] b[depth, columns], plus the old c if `add`. With cells of two
// terms, the columns must fill whole vectors.
template <class A = InFloat32, class T>
void Multiply(const Rows<const float>& a, const Rows<const T>& b, const Rows<float>& c, Index rows,
              Index depth, Index columns, bool add, Lookahead* ahead = nullptr) {
  const Index whole = columns / kLanes * kLanes, tile = EvenTile(rows, kTileRows);
  for (Index m = 0; m < rows; m += tile) {
    WithConstant<kTileRows>(std::min(tile, rows - m), [&](auto constant) {
      constexpr int M = decltype(constant)::value;
      if constexpr (A::kTerms == 1) {
        if (ahead && !m) return MultiplyRows<M, true, A>(a, b, c, m, depth, whole, add, ahead);
      }
      MultiplyRows<M, false, A>(a, b, c, m, depth, whole, add, nullptr);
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

// Copies a block that many rows are about to be multiplied by, as cells `[terms / kTerms, columns]`.
// Cells of several terms need columns that fill `kTerms` vectors. An odd last term is paired with
// itself, so the other side must have a zero there.
template <class A = InFloat32, class T>
FCA_INLINE Rows<const float> Pack(Rows<const T> from, Rows<float> to, Index terms, Index columns) {
  constexpr int kTerms = A::kTerms;
  for (Index r = 0; r < terms; r += kTerms) {
    float* const cells = to[r / kTerms];
    Index n = 0;
    for (; n + kTerms * kLanes <= columns; n += kTerms * kLanes) {
      if constexpr (kTerms == 1) {
        Store(cells + n, Load(from[r] + n));
      } else if constexpr (kTerms == 2) {
        const auto [low, high] = InOrder(LoadColumns<A>(from[r] + n, r + 1 < terms ? from.stride : 0));
        Store(cells + n, low), Store(cells + n + kLanes, high);
      } else {
        A::Interleave(from[r] + n, from.stride, cells + n);
      }
    }
    for (; kTerms == 1 && n < columns; ++n) cells[n] = ToFloat(from[r][n]);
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

// As `Pack`, from a block of `[columns, terms]`. Cells of several terms must fill whole vectors.
// The copy's columns up to the next whole vector repeat the last one.
template <class A = InFloat32, class T>
Rows<const float> PackTransposed(Rows<const T> from, Rows<float> to, Index terms, Index columns) {
  constexpr int kSide = A::kTerms * kLanes;
  const Index whole = terms / kSide * kSide;
  for (Index n = 0; n < columns; n += kLanes) {
    const Index last = columns - 1 - n;
    for (Index k = 0; k < whole; k += kSide) {
      Vec square[kLanes];
      FCA_UNROLL for (Index i = 0; i < kLanes; ++i) {
        square[i] = LoadCells<A>(from[n + std::min(i, last)] + k);
      }
      StoreTransposed(square, to.From(k / A::kTerms, n));
    }
    for (Index k = whole; k < terms; ++k) {
      for (Index i = 0; i < kLanes; ++i) to[k][n + i] = ToFloat(from[n + std::min(i, last)][k]);
    }
  }
  return {to.data, to.stride};
}

}  // namespace fca
