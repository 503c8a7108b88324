// The ways in which a matmul can multiply and add.
//
// Each works on cells of 32 bits, which hold one term of a sum, or two or four consecutive ones. Cells and
// sums are passed around as floats, whatever their bits mean.
#pragma once

#include "simd.h"

namespace fca {

struct InFloat32 {
  static constexpr int kTerms = 1;
  static constexpr bool kIntegers = false;

  static FCA_INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) { return sum + a * b; }
  static float Encode(const float* row, Index depth, float* cells) {
    std::copy_n(row, depth, cells);
    return 1;
  }
};

// Of one sum in integers: 512 terms of 32,767 times 128 are just under 2^31.
constexpr Index kMostIntegerCells = 256;

// A register's first sums, which go on from those in memory if `add`; and the end of them.
template <class A>
FCA_INLINE Vec BeginSums(const float* old, bool add) {
  return add && !A::kIntegers ? Load(old) : Vec{};
}
template <class A>
FCA_INLINE Vec AsFloats(Vec sums) {
  return A::kIntegers ? __builtin_convertvector((Ints)sums, Vec) : sums;
}
template <class A>
FCA_INLINE void EndSums(float* to, bool add, Vec sums) {
  Store(to, add && A::kIntegers ? Load(to) + AsFloats<A>(sums) : AsFloats<A>(sums));
}

// One cell in every lane, with its bits unchanged.
FCA_INLINE Vec Broadcast(const float* cell) { return (Vec)(Read<int32_t>(cell) - Ints{}); }

struct Pair { Vec low, high; };

// Where LoadColumns leaves column i of its two vectors, since it works within each 128 bits.
template <int Half>
constexpr int Unpacked(int i) { return (Half * kLanes + i) / 8 * 4 + i % 4 + i / 4 % 2 * kLanes; }
FCA_INLINE Pair InOrder(Pair p) {
  return {Shuffle<Unpacked<0>>(p.low, p.high), Shuffle<Unpacked<1>>(p.low, p.high)};
}

template <class A, class T>
FCA_INLINE Pair LoadColumns(const T* row, Index stride);

#ifdef __AVX2__
// The cells of `2 * kLanes` columns, from one row of weights and the next.
template <class A, class T>
FCA_INLINE Pair LoadColumns(const T* row, Index stride) {
#ifdef __AVX512F__
  const auto a = (__m512i)A::Cells(row), b = (__m512i)A::Cells(row + stride);
  return {(Vec)_mm512_unpacklo_epi16(a, b), (Vec)_mm512_unpackhi_epi16(a, b)};
#else
  const auto a = (__m256i)A::Cells(row), b = (__m256i)A::Cells(row + stride);
  return {(Vec)_mm256_unpacklo_epi16(a, b), (Vec)_mm256_unpackhi_epi16(a, b)};
#endif
}

// 16-bit inputs times 8-bit weights, summed exactly in 32 bits.
struct InIntegers {
  static constexpr int kTerms = 2;
  static constexpr bool kIntegers = true;

  // The instructions beyond AVX-512's first set are assembly, so that one build has them all.
#ifdef __AVX512F__
  static bool Pays() { return __builtin_cpu_supports("avx512vnni"); }
  static FCA_INLINE Vec Cells(const int8_t* p) {
    return (Vec)_mm512_cvtepi8_epi16(Read<__m256i>(p));
  }
  static FCA_INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#else
  static bool Pays() { return true; }
  static FCA_INLINE Vec Cells(const int8_t* p) {
    return (Vec)_mm256_cvtepi8_epi16(Read<__m128i>(p));
  }
  // As assembly, since GCC would otherwise keep the sums in memory.
  static FCA_INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) {
    Vec products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
  }
#endif

  // Rounds a row to 16 bits of its largest value. Returns what one unit stands for, which is NaN
  // if the row is not finite.
  static float Encode(const float* row, Index depth, float* cells) {
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    Vec largest = Splat(1e-30f), poison{};
    for (Index k = 0; k < depth; k += kLanes) {
      const Vec v = Load(row + k);
      largest = Max(largest, (Vec)((Bits)v & 0x7fffffff)), poison += v * 0.f;
    }
    const float peak = Max(largest), factor = 32767 / peak;
    for (Index k = 0; k < depth; k += kLanes) {
      const Shorts codes = __builtin_convertvector((Ints)(Load(row + k) * factor + kRound), Shorts);
      std::memcpy(cells + k / 2, &codes, sizeof codes);
    }
    return peak / 32767 + Sum(poison);
  }
};
#endif

#ifdef __AVX512F__
// For inputs that are bfloat16 already. The products are exact, and are summed in float32.
struct InBFloat16 {
  static constexpr int kTerms = 2;
  static constexpr bool kIntegers = false;

  // These instructions have been timed only on AMD's processors.
  static bool Pays() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
  static FCA_INLINE Vec Cells(const BFloat16* p) { return Read<Vec>(p); }
  static FCA_INLINE Vec Cells(const RoundedFloat* p) {
    return Rounded(Read<Vec>(p), Read<Vec>(p + kLanes));
  }
  static FCA_INLINE Vec Rounded(Vec low, Vec high) {
    Vec cells;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(cells) : "v"(high), "v"(low));
    return cells;
  }
  static FCA_INLINE Vec MultiplyAdd(Vec sum, Vec a, Vec b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static float Encode(const float* row, Index depth, float* cells) {
    for (Index k = 0; k < depth; k += 2 * kLanes) {
      Store(cells + k / 2, Cells(reinterpret_cast<const RoundedFloat*>(row + k)));
    }
    return 1;
  }
};

// 8-bit inputs times 8-bit weights. Eight bits are enough only if few inputs share a scale, so a
// row is encoded in groups, and each group's integer sum is added to a float.
template <int GroupTerms>
struct InBytes {
  static constexpr int kTerms = 4;
  static constexpr bool kIntegers = true;
  // A group is encoded as its cells, then the sum to begin with, then what one unit stands for.
  static constexpr int kGroupTerms = GroupTerms, kGroupCells = kGroupTerms / kTerms, kGroupSize = kGroupCells + 2;

  static bool Pays() { return InIntegers::Pays(); }
  // The instruction takes one side as unsigned, so 128 is added to each weight.
  static FCA_INLINE Vec Cells(const int8_t* p) { return (Vec)(Read<Bits>(p) ^ 0x80808080); }
  static FCA_INLINE Vec MultiplyAdd(Vec sum, Vec inputs, Vec weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
  }

  // The compiler would fuse this in some tiles and not in others, and so round rows differently.
  static FCA_INLINE Vec AddGroup(Vec total, Vec sums, float unit) {
    return _mm512_fmadd_ps(AsFloats<InBytes>(sums), Splat(unit), total);
  }

  // The cells of `4 * kLanes` columns, from four rows of weights.
  static FCA_INLINE void Interleave(const int8_t* row, Index stride, float* cells) {
    // Unpacking works within each 128 bits, which this order of the columns makes up for.
    const Ints order = LaneNumbers() % 4 * 4 + LaneNumbers() / 4;
    __m512i r[4];
    FCA_UNROLL for (int i = 0; i < 4; ++i) {
      r[i] = _mm512_permutexvar_epi32((__m512i)order, (__m512i)Cells(row + i * stride));
    }
    const __m512i first[] = {_mm512_unpacklo_epi8(r[0], r[1]), _mm512_unpackhi_epi8(r[0], r[1])};
    const __m512i last[] = {_mm512_unpacklo_epi8(r[2], r[3]), _mm512_unpackhi_epi8(r[2], r[3])};
    FCA_UNROLL for (int i = 0; i < 2; ++i) {
      Store(cells + 2 * i * kLanes, (Vec)_mm512_unpacklo_epi16(first[i], last[i]));
      Store(cells + (2 * i + 1) * kLanes, (Vec)_mm512_unpackhi_epi16(first[i], last[i]));
    }
  }

  // A group's unit is NaN if the group is not finite.
  static float Encode(const float* row, Index depth, float* cells) {
    for (Index k = 0; k < depth; k += kGroupTerms, cells += kGroupSize) {
      constexpr int kVectors = kGroupTerms / kLanes;
      Vec terms[kVectors];
      Bits largest = (Bits)Splat(1e-30f);  // magnitudes order as their bits do, with NaN last
      FCA_UNROLL for (int i = 0; i < kVectors; ++i) {
        const Bits magnitude = (Bits)(terms[i] = Load(row + k + i * kLanes)) & 0x7fffffff;
        largest = largest > magnitude ? largest : magnitude;
      }
      const Vec peak = Fold<1>((Vec)largest, [](Vec a, Vec b) { return (Bits)a > (Bits)b ? a : b; });
      const Vec factor = 127 / peak;
      Ints total{};
      FCA_UNROLL for (int i = 0; i < kVectors; ++i) {
        const __m512i codes = _mm512_cvtps_epi32(terms[i] * factor);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(cells) + i, _mm512_cvtepi32_epi8(codes));
        total = (Ints)_mm512_add_epi32((__m512i)total, codes);
      }
      const uint32_t offset = -128u * _mm512_reduce_add_epi32((__m512i)total);
      std::memcpy(cells + kGroupCells, &offset, sizeof offset);
      cells[kGroupCells + 1] = peak[0] * (1.f / 127) + peak[0] * 0;
    }
    return 1;
  }
};
#endif

// How many cells it takes to encode so many inputs.
template <class A>
constexpr Index EncodedSize(Index terms) {
  if constexpr (A::kTerms == 4) {
    return terms / A::kGroupTerms * A::kGroupSize;
  } else {
    return terms / A::kTerms;
  }
}

// The cells of consecutive terms, as one row of weights has them.
template <class A, class T>
FCA_INLINE Vec LoadCells(const T* p) {
  if constexpr (A::kTerms == 1) {
    return Load(p);
  } else {
    return A::Cells(p);
  }
}

}  // namespace fca
