// Emulates the AMX instructions that the kernels use, as Intel's manual defines them. A processor
// without them raises SIGILL, whose handler decodes each one, so the library is tested as it ships.
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef union {
  float floats[16][16];
  uint16_t halves[16][32];
} Tile;

static _Thread_local struct { int is_configured; Tile tiles[8]; } unit;
static struct sigaction before;
static atomic_long products;

static void require(int holds, const char* what) {
  if (!holds) fprintf(stderr, "AMX: %s\n", what), abort();
}

static Tile* tile(int number) {
  require(unit.is_configured && number < 8, "a tile is used that is not configured");
  return unit.tiles + number;
}

static void configure(const uint8_t* config) {
  for (int i = 0; i < 64; ++i) {
    const int is_width = 16 <= i && i < 32 && i % 2 == 0, is_height = 48 <= i && i < 56;
    require(config[i] == (i == 0) + 64 * is_width + 16 * is_height, "only full tiles are emulated");
  }
  memset(&unit, 0, sizeof unit), unit.is_configured = 1;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

static float widened(uint16_t half) {
  return flushed((union { uint32_t bits; float value; }){(uint32_t)half << 16}.value);
}

static void multiply_add(Tile* c, const Tile* a, const Tile* b) {
  require(c != a && c != b && a != b, "a product names a tile twice");
  for (int m = 0; m < 16; ++m) {
    float sums[32] = {0};  // of the even terms and of the odd ones, in turn
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 32; ++i) {
        const float input = widened(a->halves[m][2 * k + i % 2]);
        sums[i] = flushed(fmaf(input, widened(b->halves[k][i]), sums[i]));
      }
    }
    for (int n = 0; n < 16; ++n) {
      c->floats[m][n] = flushed(c->floats[m][n] + flushed(sums[2 * n] + sums[2 * n + 1]));
    }
  }
  ++products;
}

static void emulate(int number, siginfo_t* info, void* context) {
  static const int kGeneral[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* const registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const uint8_t *const code = (uint8_t*)registers[REG_RIP], *next = code + 5;
  require(code[0] == 0xc4 && (code[1] & 0x9f) == 0x82 && !(code[2] & 0x84), "not VEX.128.0F38.W0");
  const int mode = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;
  const int third = ~code[2] >> 3 & 15;
  char* address = 0;
  long stride = 0;
  if (mode < 3) {
    const int sib = second == 4 ? *next++ : 0x20 | second;
    const int base = (sib & 7) | (~code[1] >> 2 & 8), index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
    require(mode == 1 || (mode == 0 && base % 8 != 5), "a long displacement is not emulated");
    address = (char*)registers[kGeneral[base]] + (mode ? (int8_t)*next++ : 0);
    stride = index == 4 ? 0 : registers[kGeneral[index]] << (sib >> 6);
  }
  switch (code[3] << 8 | (code[2] & 3) << 4 | (mode == 3)) {  // opcode, prefix, and form
    case 0x4900: configure((uint8_t*)address); break;
    case 0x4901: unit.is_configured = 0; break;
    case 0x4b30: for (int r = 0; r < 16; ++r) memcpy(tile(first)->floats[r], address + r * stride, 64); break;
    case 0x4b20: for (int r = 0; r < 16; ++r) memcpy(address + r * stride, tile(first)->floats[r], 64); break;
    case 0x5c21: multiply_add(tile(first), tile(second), tile(third)); break;
    default: require(0, "this instruction is not emulated");
  }
  registers[REG_RIP] = (greg_t)next;
}

void start(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &before);
}
void stop(void) { sigaction(SIGILL, &before, 0); }
long products_so_far(void) { return products; }
