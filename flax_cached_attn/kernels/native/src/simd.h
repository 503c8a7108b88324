// One vector type, as wide as the instruction set that this copy of the library is built for.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#ifdef __AVX2__
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own intrinsics
#endif
#include <immintrin.h>
#endif

#define FCA_INLINED __attribute__((always_inline))
#define FCA_INLINE inline FCA_INLINED
#define FCA_UNROLL _Pragma("GCC unroll 16")

namespace fca {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Index = int64_t;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
struct BFloat16 { uint16_t bits; };
struct RoundedFloat { float value; };  // stored as float32, and read as the nearest bfloat16

constexpr float kRound = 1.5f * (1 << 23);  // adding it leaves an integer in the low bits

constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index Padded(Index n) { return CeilDiv(n, kLanes) * kLanes; }

template <class To>
FCA_INLINE To Read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

FCA_INLINE float ToFloat(float x) { return x; }
FCA_INLINE float ToFloat(int8_t x) { return x; }
FCA_INLINE float ToFloat(BFloat16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return Read<float>(&bits);
}

// GCC does not find x86's widening loads by itself.
#if defined(__AVX512F__)
FCA_INLINE Bits Widen(const BFloat16* p) { return (Bits)_mm512_cvtepu16_epi32(Read<__m256i>(p)); }
FCA_INLINE Ints Widen(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi32(Read<__m128i>(p)); }
#elif defined(__AVX2__)
FCA_INLINE Bits Widen(const BFloat16* p) { return (Bits)_mm256_cvtepu16_epi32(Read<__m128i>(p)); }
FCA_INLINE Ints Widen(const int8_t* p) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
#else
FCA_INLINE Bits Widen(const BFloat16* p) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(Read<Halves>(p), Bits);
}
FCA_INLINE Ints Widen(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }
#endif

FCA_INLINE Vec Load(const float* p) { return Read<Vec>(p); }
FCA_INLINE Vec Load(const BFloat16* p) { return (Vec)(Widen(p) << 16); }
FCA_INLINE Vec Load(const int8_t* p) { return __builtin_convertvector(Widen(p), Vec); }
FCA_INLINE Vec RoundToBFloat16(Vec v) {
  const Bits bits = (Bits)v;
  return v == v ? (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) : v;
}
FCA_INLINE Vec Load(const RoundedFloat* p) { return RoundToBFloat16(Read<Vec>(p)); }
FCA_INLINE float ToFloat(RoundedFloat x) { return RoundToBFloat16(Vec{x.value})[0]; }
FCA_INLINE void Store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }
// These take values that are exact in the narrower type.
FCA_INLINE void Store(BFloat16* p, Vec v) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Bits bits = v == v ? (Bits)v : (Bits)v | 1 << 22;  // a NaN may have its payload in the rest
  const Halves halves = __builtin_convertvector(bits >> 16, Halves);
  std::memcpy(p, &halves, sizeof halves);
}
FCA_INLINE void Store(int8_t* p, Vec v) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(v, Ints), Bytes);
  std::memcpy(p, &bytes, sizeof bytes);
}
FCA_INLINE Vec Splat(float x) { return x - Vec{}; }
FCA_INLINE Vec Max(Vec a, Vec b) { return a > b ? a : b; }

FCA_INLINE Ints LaneNumbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Read<Ints>(kNumbers);
}

// Lane i of the result is lane Pick(i) of a and b laid end to end.
template <int (*Pick)(int), int... I>
FCA_INLINE Vec Shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick(I)...});
#endif
}
template <int (*Pick)(int)>
FCA_INLINE Vec Shuffle(Vec a, Vec b) {
  return Shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

// The first or the second half of (a0 b0 a1 b1 ...).
template <int Half>
constexpr int Interleaved(int i) { return (Half * kLanes + i) / 2 + i % 2 * kLanes; }

template <int Distance>
constexpr int Partner(int i) { return i ^ Distance; }

// Combines all lanes that are a multiple of Keep apart.
template <int Keep, int Distance = kLanes / 2, class Combine>
FCA_INLINE Vec Fold(Vec v, Combine combine) {
  if constexpr (Distance < Keep) {
    return v;
  } else {
    return Fold<Keep, Distance / 2>(combine(v, Shuffle<Partner<Distance>>(v, v)), combine);
  }
}
FCA_INLINE float Sum(Vec v) { return Fold<1>(v, [](Vec a, Vec b) { return a + b; })[0]; }
FCA_INLINE float Max(Vec v) { return Fold<1>(v, [](Vec a, Vec b) { return Max(a, b); })[0]; }

FCA_INLINE bool AnyAbove(Vec v, float limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(v, Splat(limit), _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(v > limit));
#else
  return Max(v) > limit;
#endif
}

// Within each four lanes: (a0 b0 a1 b1) or (a2 b2 a3 b3); and (a0 a1 b0 b1) or (a2 a3 b2 b3).
template <int Half>
constexpr int Singles(int i) { return i / 4 * 4 + Half * 2 + i % 4 / 2 + i % 2 * kLanes; }
template <int Half>
constexpr int Pairs(int i) { return i / 4 * 4 + Half * 2 + i % 2 + i % 4 / 2 * kLanes; }

// The sums of four vectors, in the first four lanes, for little more than the cost of one.
FCA_INLINE Vec Sums(const Vec (&v)[4]) {
  const Vec ab = Shuffle<Singles<0>>(v[0], v[1]) + Shuffle<Singles<1>>(v[0], v[1]);
  const Vec cd = Shuffle<Singles<0>>(v[2], v[3]) + Shuffle<Singles<1>>(v[2], v[3]);
  return Fold<4>(Shuffle<Pairs<0>>(ab, cd) + Shuffle<Pairs<1>>(ab, cd),
                 [](Vec a, Vec b) { return a + b; });
}

// exp(x) = power * (1 + rest), for x <= 0, to float32's precision. NaN stays NaN.
struct Exponential {
  Vec power, rest;

  FCA_INLINE explicit Exponential(Vec x) {
    x = x < -88.f ? Splat(-88.f) : x;  // where `power` becomes exactly zero
    const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
    const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    power = (Vec)(((Bits)shifted + 127) << 23);
    rest = Splat(1.f / 5040);
    FCA_UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f}) {
      rest = rest * r + term;
    }
    rest *= r;
  }
};

FCA_INLINE Vec Exp(Vec x) {
  const Exponential e(x);
  return e.power * e.rest + e.power;
}

FCA_INLINE Vec Tanh(Vec x) {
  const Exponential e(-2.f * (x < 0.f ? -x : x));
  const Vec minus_one = e.power * e.rest + (e.power - 1.f), t = minus_one / (minus_one + 2.f);
  return (Vec)(((Bits)t & 0x7fffffff) | ((Bits)x & 0x80000000));  // with the sign of x, even of -0
}

// Working memory, aligned for vectors, that only grows. Meant to be thread_local.
class Scratch {
 public:
  float* Take(Index floats) {
    const size_t lines = CeilDiv(floats, 16);
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line { float values[16]; };
  std::vector<Line> lines_;
};

}  // namespace fca
