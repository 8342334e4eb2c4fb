// A thread pool for cores that are shared with other pods.
//
// Each thread starts on its own range of tasks and then takes from the others'. So nobody waits for a thread that
// is not running, unless it was stopped in the middle of a task. Waiting spins for a moment, then sleeps.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "api.h"

namespace {

constexpr int kMostThreads = 256;
constexpr std::chrono::microseconds kSpin{60};  // covers the way through Python between two calls

class Signal {
 public:
  template <class Condition>
  void wait(Condition met) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (int spins = 1; !met(); ++spins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, met);
        --sleepers_;
      }
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

class ThreadPool {
 public:
  void resize(int threads) {
    std::lock_guard lock(caller_);
    threads_ = std::clamp(threads, 1, kMostThreads);
    for (; started_ < threads_; ++started_) std::thread(&ThreadPool::serve, this, started_).detach();
  }

  int size() const { return threads_; }

  void run(int count, void (*run)(const void*, int), const void* body) {
    if (count == 1) return run(body, 0);
    std::lock_guard lock(caller_);
    run_ = run;
    body_ = body;
    unfinished_ = count;
    const uint64_t threads = threads_;
    for (uint64_t i = 0; i < threads; ++i)
      ranges_[i].tasks.store(count * i / threads | count * (i + 1) / threads << 32, std::memory_order_release);
    ++job_;
    posted_.notify();
    work(0);
    finished_.wait([&] { return unfinished_ == 0; });
  }

 private:
  struct alignas(128) Range {
    std::atomic<uint64_t> tasks{0};  // the next one in the low half, the end in the high half
  };

  void serve(int self) {
    for (uint64_t seen = 0;;) {
      posted_.wait([&] { return job_ != seen; });
      seen = job_;
      if (self < threads_) work(self);
    }
  }

  // A thread may come late, even during a later job. It reads the job only once it holds one of its tasks, and a job
  // cannot end before that task is counted.
  void work(int self) {
    const int threads = threads_;
    int done = 0;
    for (int i = 0; i < threads; ++i) {
      auto& range = ranges_[(self + i) % threads].tasks;
      for (uint64_t tasks = range; uint32_t(tasks) < tasks >> 32;) {
        if (!range.compare_exchange_weak(tasks, tasks + 1)) continue;
        run_(body_, uint32_t(tasks));
        ++done;
        tasks = range;
      }
    }
    if (done && (unfinished_ -= done) == 0) finished_.notify();
  }

  std::mutex caller_;
  int started_ = 1;
  std::atomic<int> threads_{1};
  void (*run_)(const void*, int) = nullptr;
  const void* body_ = nullptr;
  Range ranges_[kMostThreads];
  alignas(128) std::atomic<uint64_t> job_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  Signal posted_, finished_;
};

ThreadPool& pool = *new ThreadPool;  // never destroyed: its threads outlive main

}  // namespace

int thread_count() { return pool.size(); }

void run_tasks(int count, void (*run)(const void*, int), const void* body) {
  if (count > 0) pool.run(count, run, body);
}

void qt_set_threads(int32_t threads) { pool.resize(threads); }
