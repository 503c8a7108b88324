// Stands in for hardware.cuh, so that the CUDA kernel runs on a CPU. Each GPU thread is a
// coroutine that yields at barriers and warp instructions. A copy lands only when it is waited for,
// and shared memory starts as NaN, so a missing wait or barrier shows.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <tuple>
#include <vector>

#define KERNEL(threads) void
#define DEVICE inline
using std::max, std::min;

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

struct Copy { void* to; const void* from; int size; bool wanted; };
struct Barrier { int waiting = 0, round = 0; };
struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 18);
  std::deque<std::vector<Copy>> copies;
  float offered, a[4][2], b[2][2];
  bool ended;
};

static std::vector<Thread> threads;
static std::vector<char> shared;
static std::function<void()> body;
static ucontext_t scheduler;
static Barrier block_barrier, warp_barriers[32];
static int block, current;

static void wait_at(Barrier& barrier, int count) {
  int round = barrier.round;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&threads[current].context, &scheduler);
}

static void sync_warp() { wait_at(warp_barriers[current / 32], 32); }
static void sync_block() { wait_at(block_barrier, threads.size()); }
static int block_index() { return block; }
static int thread_index() { return current; }
static char* shared_memory() { return shared.data(); }
static float power_of_two(float x) { return std::exp2(x); }

template <class To, class From>
static To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static unsigned bits_of(float x) { return same_bits<unsigned>(x); }
static float from_bits(unsigned x) { return same_bits<float>(x); }
static float widened(float16 x) { return same_bits<_Float16>(x); }
static unsigned rounded_to_tf32(float x) { return (bits_of(x) + (x == x) * 0x1000) & ~0x1FFFu; }

static unsigned rounded(float16, float x) { return same_bits<unsigned short>(_Float16(x)); }
static unsigned rounded(bfloat16, float x) {
  return x == x ? (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16 : 0x7FFF;
}

template <class Half>
static unsigned rounded_pair(Half type, float low, float high) {
  return rounded(type, low) | rounded(type, high) << 16;
}

static float exchange(float x, int lane_mask) {
  threads[current].offered = x;
  sync_warp();
  x = threads[current ^ lane_mask].offered;
  sync_warp();
  return x;
}

template <int BYTES>
static void start_copy(void* to, const void* from, bool wanted) {
  std::memset(to, 0xFF, BYTES);
  threads[current].copies.back().push_back({to, from, BYTES, wanted});
}

static void close_copy_group() { threads[current].copies.emplace_back(); }

template <int PENDING>
static void wait_for_copies() {
  for (auto& groups = threads[current].copies; groups.size() > PENDING + 1; groups.pop_front()) {
    for (auto [to, from, size, wanted] : groups.front()) {
      wanted ? std::memcpy(to, from, size) : std::memset(to, 0, size);
    }
  }
}

static float part(float, unsigned word, int i) { return i ? 0 : from_bits(word & ~0x1FFFu); }
static float part(bfloat16, unsigned word, int i) { return from_bits(word >> 16 * i << 16); }
static float part(float16, unsigned word, int i) {
  return widened(float16{static_cast<unsigned short>(word >> 16 * i)});
}

template <class Type>
static void mma(Type type, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  for (int i = 0; i < 8; ++i) threads[current].a[i / 2][i % 2] = part(type, a[i / 2], i % 2);
  for (int i = 0; i < 4; ++i) threads[current].b[i / 2][i % 2] = part(type, b[i / 2], i % 2);
  sync_warp();
  const Thread *warp = &threads[current / 32 * 32], *row = &threads[current / 4 * 4];
  for (int i = 0; i < 4; ++i) {
    const Thread* column = warp + 4 * (current % 4 * 2 + i % 2);
    for (int k = 0; k < 16; ++k) {
      int place = k / 4, word = k / 2 % 2;
      sums[i] += row[place].a[2 * word + i / 2][k % 2] * column[place].b[word][k % 2];
    }
  }
  sync_warp();
}

// A warp runs until it waits for the others, which takes it as far ahead as it could ever be.
static void emulate(int blocks, int count, int shared_bytes, std::function<void()> kernel) {
  threads.resize(count);
  body = kernel;
  for (block = 0; block < blocks; ++block) {
    shared.assign(shared_bytes, -1);
    for (Thread& thread : threads) {
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      thread.copies = {{}};
      thread.ended = false;
      makecontext(&thread.context, [] { body(), threads[current].ended = true; }, 0);
    }
    while (std::any_of(threads.begin(), threads.end(), [](Thread& t) { return !t.ended; })) {
      for (int warp = 0; warp * 32 < count; ++warp) {
        for (int before = -1; before != warp_barriers[warp].round;) {
          before = warp_barriers[warp].round;
          for (current = 32 * warp; current < min(32 * warp + 32, count); ++current) {
            if (!threads[current].ended) swapcontext(&scheduler, &threads[current].context);
          }
        }
      }
    }
  }
}
