// Asks for memory before a loop needs it, in the order that fills the processor's bus best.
#pragma once

#include "simd.h"

constexpr int kCacheLineBytes = 64;
constexpr int kPageBytes = 4096;

// An Intel core has few requests of its own in flight, and its L2 cache fetches on in every page that it sees being
// read. So it reads a third faster from several pages in turn than from one. Its prefetches are therefore woven: while
// the loop reads one window of pages in order, they go through the next window, a line of each page at a time.
constexpr int kWovenPages = kLanes == 16 ? 8 : 1;
constexpr int kWindowBytes = kWovenPages * kPageBytes;

inline bool weaves() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Memory to ask for while a loop runs. Each block of the loop asks for as much as it holds itself, from `next` on.
struct Prefetch {
  const char* next;
  int step;  // bytes that `next` moves from one block to the next
  uintptr_t window_mask = 0;
  size_t line_stride = kCacheLineBytes;

  // For a long run of weights, of which the loop is about to read `here`.
  static INLINE Prefetch along(const void* here, int ahead_bytes, int step) {
    const char* const start = static_cast<const char*>(here);
    if (!weaves()) return {start + ahead_bytes, step};
    return {start + std::max(ahead_bytes, kWindowBytes), step, kWindowBytes - 1, kPageBytes};
  }

  // Asks for the pieces that begin in this stretch of a block. `Locality` is 3 for the L1 cache and 2 for the L2.
  template <int Locality = 2>
  INLINE void fetch(int offset, int size) const {
    constexpr int kPieceBytes = kWovenPages * kCacheLineBytes;
    for (int piece = divide_up(offset, kPieceBytes) * kPieceBytes; piece < offset + size; piece += kPieceBytes) {
      const uintptr_t in_window = kWovenPages > 1 ? uintptr_t(next + piece) & window_mask : 0;
      const char* const first = next + piece - in_window + in_window / kWovenPages;
      for (int line = 0; line < kWovenPages; ++line) __builtin_prefetch(first + line * line_stride, 0, Locality);
    }
  }
};

// A short tile waits for memory, and has room in the L1 cache for what it fetches.
constexpr int locality_for(int rows) { return kLanes == 16 && rows <= 8 ? 3 : 2; }
