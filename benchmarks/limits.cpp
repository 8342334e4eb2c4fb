// Prints this machine's limits on all of its cores, each for one second: bytes read from memory, float32 operations,
// and operations on bytes. Each is the best of several tries.
// Build it with -O3 -march=native -ffp-contract=fast -pthread.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

using Vec = float __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
const int threads = std::thread::hardware_concurrency();
volatile float sink = 1;  // Results go here, so that the compiler cannot drop the work.

// Runs `work` on every core at once, and returns the time of the fastest try.
template <class Work>
double least_seconds(Work work) {
  double least = 1e9;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int i = 0; i < threads; ++i) running.emplace_back(work, i);
    for (auto& thread : running) thread.join();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

// Returns the bytes read a second when each thread reads from `Streams` places at once. A core may fetch more cache
// lines at a time from several places than from one.
template <int Streams, int AheadBytes = 0>
double bandwidth(const Vec* memory, size_t count) {
  const size_t length = count / threads / Streams / 64 * 64 - 68;
  return threads * Streams * length * sizeof(Vec) / least_seconds([&](int thread) {
           Vec sums[Streams][2] = {};
           for (size_t i = 0; i < length; i += 2)
             for (int stream = 0; stream < Streams; ++stream)
               for (int half : {0, 1}) {
                 const Vec* const next = memory + (thread * Streams + stream) * length + i + half;
                 if (AheadBytes) __builtin_prefetch(next + AheadBytes / sizeof(Vec));
                 sums[stream][half] += *next;
               }
           for (auto& sum : sums) sink = (sum[0] + sum[1])[0];
         });
}

// Returns the operations a second of the instruction that multiplies bytes, or 0 if there is none that Quartet uses.
double byte_operations() {
#if defined(__AVX2__)
  constexpr int kChains = 12;
  constexpr int kSteps = 20'000'000;
  const double seconds = least_seconds([](int) {
    Vec sums[kChains] = {};
    const Vec bytes = Vec{} + sink;
    for (int step = 0; step < kSteps; ++step)
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) {
#if defined(__AVX512VNNI__)
        asm volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(bytes));
#else
        Vec products;
        asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sums[i]), "=&v"(products) : "v"(bytes));
#endif
      }
  });
  return 2.0 * threads * kChains * kSteps * sizeof(Vec) / seconds;
#else
  return 0;
#endif
}

int main() {
  const size_t bytes = 1 << 30;
  const size_t count = bytes / sizeof(Vec);
  auto* memory = static_cast<Vec*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 0x3f, bytes);
  // Independent chains of multiply-adds hide each one's latency.
  constexpr int kChains = 12;
  constexpr int kSteps = 20'000'000;
  const double seconds = least_seconds([](int) {
    const Vec factor = Vec{} + 0.5f * sink / sink;
    Vec sums[kChains];
    for (auto& sum : sums) sum = Vec{} + sink;
    for (int step = 0; step < kSteps; ++step)
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    for (auto& sum : sums) sink = sum[0] + sum[1];
  });
  const double operations = 2.0 * threads * kChains * kSteps * (sizeof(Vec) / sizeof(float));
  const double bytes_a_second =
      std::max({bandwidth<1>(memory, count), bandwidth<2>(memory, count), bandwidth<4>(memory, count),
                bandwidth<4, 512>(memory, count), bandwidth<8, 512>(memory, count)});
  std::printf("%g %g %g\n", bytes_a_second, operations / seconds, std::max(operations / seconds, byte_operations()));
}
