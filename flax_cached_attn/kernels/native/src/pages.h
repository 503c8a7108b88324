// Advice to Linux about large arrays, which XLA takes fresh from the system at every call.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "simd.h"

namespace fca {

#ifdef __linux__
// Gives advice about the whole pages in a range. Returns the part that took it, which may be empty.
inline std::pair<char*, char*> Advise(char* first, char* stop, int advice) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const Index before = -uintptr_t(first) % page, size = stop - first - before - uintptr_t(stop) % page;
  if (size <= 0 || madvise(first + before, size, advice) != 0) return {first, first};
  return {first + before, first + before + size};
}
#endif

// Whole pages are handed back instead of being written. The system gives them again as zeros when
// they are first used, so slots that stay empty cost neither time nor memory.
inline void ZeroLazily(char* first, char* stop) {
#ifdef __linux__
  const auto [from, to] = Advise(first, stop, MADV_DONTNEED);
  std::fill(to, stop, 0), stop = from;
#endif
  std::fill(first, stop, 0);
}

// For an array that is about to be written whole, such as many rows of logits. In small pages, its
// faults can take longer than the matmul.
inline void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  if (bytes >= 1 << 24) Advise(static_cast<char*>(data), static_cast<char*>(data) + bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace fca
