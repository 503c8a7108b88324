// A parallel loop on XLA's thread pool.
//
// A decode step is a hundred or more loops of some tens of microseconds each, which is also what
// it costs to wake a thread. So a helper that has finished one loop spins briefly for the next.
// The caller takes tasks too and waits only for those that a helper has already begun, so a pool
// that is busy, or has one thread, delays nothing.
//
// The caller takes tasks from the first on, and helpers from the last back. Loops that divide the
// same rows then tend to give each row to the core whose cache holds it.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace fca {

// What a thread expects to read next. It fetches that while it waits, or memory would stand idle.
struct Upcoming {
  uintptr_t next, end;

  void FetchSome() {
    for (int line = 0; line < 4 && next < end; ++line, next += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
    }
  }
};
inline thread_local Upcoming upcoming;

class Workers {
 public:
  explicit Workers(xla::ffi::ThreadPool& pool)
      : pool_(pool), count_(std::clamp<Index>(pool.num_threads(), 1, most_threads)) {}

  // For the loops within a task.
  Workers Alone() const {
    Workers alone = *this;
    alone.count_ = 1;
    return alone;
  }

  bool IsAlone() const { return count_ == 1; }

  // Set when the library is loaded. With more, helpers would spin on time that the others need.
  static inline Index most_threads = 1;

  // How many threads to split this much work over, if each should get at least `grain`.
  Index For(Index work, Index grain) const { return std::clamp<Index>(work / grain, 1, count_); }

  // Into how many shares to divide rows. Even cheap work on them is shared out, and always alike, so
  // that the rows stay with the cores that hold them.
  Index SharesOf(Index rows, Index width) const { return std::min(rows, For(rows * width, 1 << 13)); }

  template <class F>
  void EachRow(Index rows, Index width, const F& f) const {
    const Index shares = SharesOf(rows, width);
    Run(shares, [&](Index i) {
      for (Index r = rows * i / shares; r < rows * (i + 1) / shares; ++r) f(r);
    });
  }

  template <class Task>
  void Run(Index tasks, const Task& task) const {
    // There is one board, and XLA may run two calls at once. The second works alone until the
    // board is free.
    Index done = 0;
    while (tasks - done < 2 || count_ < 2 ||
           board_.taken.exchange(true, std::memory_order_acquire)) {
      if (done >= tasks) return;
      task(done++);
    }
    board_.task = &task;
    board_.run = [](const void* f, Index i) { (*static_cast<const Task*>(f))(i); };
    board_.stop.store(tasks, std::memory_order_relaxed);
    board_.finished.store(done, std::memory_order_relaxed);
    board_.unclaimed.store(tasks - done, std::memory_order_release);
    while (board_.helpers.load() < std::min(tasks - done, count_) - 1) {
      ++board_.helpers;
      pool_.Schedule([] { Help(); });
    }
    for (; Claim(); board_.finished.fetch_add(1, std::memory_order_relaxed)) task(done++);
    for (Index spins = 0; board_.finished.load(std::memory_order_acquire) < tasks; ++spins) {
      spins < 4096 ? Pause() : std::this_thread::yield();
    }
    board_.taken.store(false, std::memory_order_release);
  }

 private:
  // Long enough to bridge the XLA operations between two of our calls; short, since the helper
  // holds a thread that XLA may want.
  static constexpr std::chrono::microseconds kLinger{100};

  struct Board {
    alignas(64) std::atomic<Index> unclaimed;
    const void* task;
    void (*run)(const void*, Index);
    std::atomic<Index> stop;  // helpers have taken the tasks from here on
    alignas(64) std::atomic<Index> finished;
    alignas(64) std::atomic<Index> helpers;
    std::atomic<bool> taken;
  };

  // A claim keeps the caller waiting, so the board is safe to read after one and only then.
  static bool Claim() {
    Index left = board_.unclaimed.load(std::memory_order_relaxed);
    while (left > 0) {
      if (board_.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) return true;
    }
    return false;
  }

  static void Help() {
    using Clock = std::chrono::steady_clock;
    for (auto until = Clock::now() + kLinger; Clock::now() < until; Pause()) {
      for (int i = 0; i < 8 && board_.unclaimed.load(std::memory_order_relaxed) <= 0; ++i) Pause();
      for (; Claim(); until = Clock::now() + kLinger) {
        board_.run(board_.task, board_.stop.fetch_sub(1, std::memory_order_relaxed) - 1);
        board_.finished.fetch_add(1, std::memory_order_release);
      }
    }
    --board_.helpers;
  }

  static void Pause() {
    if (upcoming.next < upcoming.end) return upcoming.FetchSome();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  static inline Board board_{};
  xla::ffi::ThreadPool& pool_;
  Index count_;
};

}  // namespace fca
