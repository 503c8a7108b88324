// The matmul for many rows on Intel's AMX, which multiplies tiles of bfloat16 and sums in float32.
//
// bfloat16 and int8 weights are exact in that type. An input goes in as a sum of parts, each with
// 8 of its bits, so three parts lose nothing of a float32.
#pragma once

#include "parallel.h"
#include "tiles.h"

#if defined(__AVX512F__) && defined(__linux__)
#define FCA_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace fca::amx {

inline std::atomic<bool> in_use{false};

// Whether the processor has the instructions, and Linux lets this process keep their registers.
inline bool Request() {
  constexpr unsigned kTilesOfBFloat16 = 1 << 24 | 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesOfBFloat16) == kTilesOfBFloat16 &&
         __builtin_cpu_supports("avx512bf16") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// While one lives, its thread has eight registers of 16 by 16 cells. The instructions are assembly,
// since GCC's intrinsics do not tell it that they touch memory.
struct Registers {
  Registers() {
    alignas(64) uint8_t config[64] = {/*palette=*/1};
    for (int i = 0; i < 8; ++i) config[16 + 2 * i] = /*bytes=*/64, config[48 + i] = /*rows=*/16;
    asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  }
  ~Registers() { asm volatile("tilerelease"); }

  template <int Tile>
  FCA_INLINE void Load(const float* from, Index stride) const {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Tile>
  FCA_INLINE void Store(float* to, Index stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Sums, int Inputs, int Weights>
  FCA_INLINE void MultiplyAdd() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
  }
};

template <class T>
struct Matmul {
  const float* x;    // [rows, depth]
  const T* weights;  // [depth, columns]
  float* y;          // [rows, columns]
  Index rows, depth, columns, parts;

  static bool Fits(Index depth, Index columns) { return depth % kSide == 0 && columns % kStrip == 0; }

  void Run(const Workers& workers) const {
    const Index groups = CeilDiv(rows, kSide), strips = columns / kStrip;
    static thread_local Scratch scratch;
    float* const inputs = scratch.Take(groups * GroupSize());
    workers.Run(groups, [&](Index group) { Split(group * kSide, inputs + group * GroupSize()); });
    const Index band = EvenTile(groups, kMostGroups);
    workers.Run(CeilDiv(groups, band) * strips, [&](Index task) {
      const Index first = task / strips * band;
      OnStrip(inputs + first * GroupSize(), first * kSide, std::min(band, groups - first),
              task % strips * kStrip);
    });
  }

 private:
  // One step takes a square of inputs with this side, which is two tiles, one above the other.
  static constexpr Index kSide = 32, kTile = kLanes * kLanes, kMostGroups = 8, kMostSteps = 8;

  // A group of `kSide` rows is laid out as it is read: [steps, parts, kSide, kLanes] cells.
  Index GroupSize() const { return depth / kSide * parts * 2 * kTile; }

  // Rows past the last repeat it. Only the last part is rounded, or the others could overflow.
  void Split(Index first, float* to) const {
    for (Index r = 0; r < kSide; ++r) {
      const float* const row = x + std::min(first + r, rows - 1) * depth;
      float* cells = to + r * kLanes;
      for (Index k = 0; k < depth; k += kSide) {
        Vec rest[] = {Load(row + k), Load(row + k + kLanes)}, part[2];
        for (Index p = 1; p < parts; ++p, cells += 2 * kTile) {
          FCA_UNROLL for (int i : {0, 1}) {
            part[i] = (Vec)((Bits)rest[i] & 0xffff0000);
            rest[i] = rest[i] == part[i] ? Vec{} : rest[i] - part[i];  // infinity has no rest
          }
          Store(cells, InBFloat16::Rounded(part[0], part[1]));
        }
        Store(cells, InBFloat16::Rounded(rest[0], rest[1])), cells += 2 * kTile;
      }
    }
  }

  // Some groups of rows from row `m`, times the strip of columns from `n`.
  void OnStrip(const float* inputs, Index m, Index groups, Index n) const {
    static thread_local Scratch scratch;
    const Index height = groups * kSide, steps = depth / kSide, block = EvenTile(steps, kMostSteps);
    const Rows<float> sums{scratch.Take((height + block * kLanes) * kStrip), kStrip};
    const Rows<float> packed = sums.From(height, 0);
    std::fill_n(sums.data, height * kStrip, 0.f);
    const Registers registers;
    for (Index step = 0; step < steps; step += block) {
      const Index count = std::min(block, steps - step);
      const Rows<const T> from{weights + step * kSide * columns + n, columns};
      PackPairs<InBFloat16>(from, packed, count * kLanes, kStrip);
      for (Index group = 0; group < groups; ++group) {
        for (Index column = 0; column < kStrip; column += kSide) {
          OnSquare(registers, inputs + group * GroupSize() + step * parts * 2 * kTile,
                   packed.From(0, column), sums.From(group * kSide, column), count);
        }
      }
    }
    for (Index r = m; r < std::min(rows, m + height); ++r) {
      std::copy_n(sums[r - m], kStrip, y + r * columns + n);
    }
  }

  // Tiles 0 to 3 hold a square of sums, 4 and 5 the inputs, and 6 and 7 the weights.
  void OnSquare(const Registers& tiles, const float* inputs, Rows<float> packed, Rows<float> sums,
                Index steps) const {
    tiles.Load<0>(sums[0], kStrip), tiles.Load<1>(sums[0] + kLanes, kStrip);
    tiles.Load<2>(sums[kLanes], kStrip), tiles.Load<3>(sums[kLanes] + kLanes, kStrip);
    for (Index k = 0; k < steps * kLanes; k += kLanes) {
      tiles.Load<6>(packed[k], kStrip), tiles.Load<7>(packed[k] + kLanes, kStrip);
      for (Index p = 0; p < parts; ++p, inputs += 2 * kTile) {
        tiles.Load<4>(inputs, kLanes), tiles.Load<5>(inputs + kTile, kLanes);
        tiles.MultiplyAdd<0, 4, 6>(), tiles.MultiplyAdd<1, 4, 7>();
        tiles.MultiplyAdd<2, 5, 6>(), tiles.MultiplyAdd<3, 5, 7>();
      }
    }
    tiles.Store<0>(sums[0], kStrip), tiles.Store<1>(sums[0] + kLanes, kStrip);
    tiles.Store<2>(sums[kLanes], kStrip), tiles.Store<3>(sums[kLanes] + kLanes, kStrip);
  }
};

}  // namespace fca::amx
#endif
