// A work-stealing thread pool, for cores that are shared with other pods.
//
// A job is a number of tasks, and the pool runs one job at a time. The caller deals the tasks into one range for each
// thread, wakes the threads, and works too. Each thread starts on its own range and then takes from the others'. The
// job ends when its tasks are done, and not when every thread has come. So nobody waits for a thread that is not
// running, unless it was stopped in the middle of a task. Waiting spins for a moment, then sleeps.
//
// A load packs weights while steps run. Its jobs are spare work: they get the pool only while no other job wants it.
// Otherwise the load's thread packs alone, and steps leave it a core, so that it stops none of theirs in a task.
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
constexpr std::chrono::microseconds kSpinTime{60};  // covers the way through Python between two calls
constexpr int kSpinsPerClockRead = 32;
constexpr std::chrono::milliseconds kIdleTime{100};  // far longer than the pause between two steps
constexpr int kSpareTasksPerThread = 32;             // a step that comes to an idle pool waits for at most this many
constexpr int kApartBytes = 128;  // atomics that are this far apart share no cache line, nor a prefetched pair of lines

// Lets threads wait for a condition on atomics. While nobody sleeps, notifying them takes no lock.
class Signal {
 public:
  template <class Condition>
  void wait(Condition met) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; !met(); ++spins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      if (spins % kSpinsPerClockRead == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, met);
        --sleepers_;
      }
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }  // waits for a thread that has checked its condition and is not yet asleep
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

class ThreadPool {
 public:
  // Threads are never stopped. When the pool shrinks, the spare ones take no tasks.
  void resize(int threads) {
    std::lock_guard lock(caller_mutex_);
    threads_ = std::clamp(threads, 1, kMostThreads);
    for (; started_threads_ < threads_; ++started_threads_)
      std::thread(&ThreadPool::serve, this, started_threads_).detach();
  }

  int size() const { return threads_; }

  void run(int count, void (*run_task)(const void*, int), const void* body) {
    ++callers_;
    run_job(count, run_task, body, spare_callers_);
    last_job_at_ = Clock::now();
    --callers_;
  }

  // Runs the tasks in short batches: each on the pool if that is idle, and otherwise on the calling thread alone.
  void run_spare(int count, void (*run_task)(const void*, int), const void* body) {
    const int batch = kSpareTasksPerThread * threads_;
    ++spare_callers_;
    for (int first = 0; first < count; first += batch) {
      const int size = std::min(batch, count - first);
      const auto in_batch = [&](int task) { run_task(body, first + task); };
      if (callers_ == 0 && Clock::now() > last_job_at_.load() + kIdleTime)
        run_job(size, call_body<decltype(in_batch)>, &in_batch, 0);
      else
        for (int task = 0; task < size; ++task) in_batch(task);
    }
    --spare_callers_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // The next task is in the low half and the end in the high half, so that one compare-and-swap claims a task.
  struct alignas(kApartBytes) Range {
    std::atomic<uint64_t> tasks{0};
  };

  void run_job(int count, void (*run_task)(const void*, int), const void* body, int cores_to_leave) {
    if (count == 1 || cores_to_leave >= threads_ - 1) {
      for (int task = 0; task < count; ++task) run_task(body, task);
      return;
    }
    std::lock_guard lock(caller_mutex_);
    run_task_ = run_task;
    body_ = body;
    unfinished_tasks_ = count;
    job_threads_ = std::max(threads_ - cores_to_leave, 1);
    const uint64_t threads = job_threads_;
    for (uint64_t thread = 0; thread < threads; ++thread) {
      const uint64_t first = count * thread / threads;
      const uint64_t end = count * (thread + 1) / threads;
      ranges_[thread].tasks.store(first | end << 32, std::memory_order_release);
    }
    ++job_number_;
    job_posted_.notify();
    work(0);
    job_finished_.wait([&] { return unfinished_tasks_ == 0; });
  }

  // The life of every thread but the caller, which counts as thread 0.
  void serve(int thread) {
    uint64_t last_job = 0;
    while (true) {
      job_posted_.wait([&] { return job_number_ != last_job; });
      last_job = job_number_;
      if (thread < job_threads_) work(thread);
    }
  }

  // Runs tasks until none is left to claim. A thread may come late, even during a later job. It reads the job only once
  // it holds one of its tasks, and a job cannot end before that task is counted.
  void work(int thread) {
    const int threads = threads_;
    int done = 0;
    for (int i = 0; i < threads; ++i) {
      auto& range = ranges_[(thread + i) % threads].tasks;
      uint64_t tasks = range;
      while (uint32_t(tasks) < tasks >> 32) {
        if (!range.compare_exchange_weak(tasks, tasks + 1)) continue;  // a failure reloads `tasks`
        run_task_(body_, uint32_t(tasks));
        ++done;
        tasks = range;
      }
    }
    if (done && (unfinished_tasks_ -= done) == 0) job_finished_.notify();
  }

  std::mutex caller_mutex_;  // makes callers take turns
  int started_threads_ = 1;
  std::atomic<int> threads_{1};
  std::atomic<int> job_threads_{1};    // those that the last job was dealt to
  std::atomic<int> spare_callers_{0};  // those in `run_spare`
  void (*run_task_)(const void*, int) = nullptr;
  const void* body_ = nullptr;
  Range ranges_[kMostThreads];
  alignas(kApartBytes) std::atomic<uint64_t> job_number_{0};
  alignas(kApartBytes) std::atomic<int> unfinished_tasks_{0};
  alignas(kApartBytes) std::atomic<int> callers_{0};  // those in `run`, whose turn has come or not
  std::atomic<Clock::time_point> last_job_at_{Clock::time_point::min()};
  alignas(kApartBytes) Signal job_posted_;
  Signal job_finished_;
};

ThreadPool& thread_pool = *new ThreadPool;  // never destroyed: its threads outlive main

}  // namespace

int thread_count() { return thread_pool.size(); }

void run_tasks(int count, void (*run_task)(const void*, int), const void* body) {
  if (count > 0) thread_pool.run(count, run_task, body);
}

void run_spare_tasks(int count, void (*run_task)(const void*, int), const void* body) {
  thread_pool.run_spare(count, run_task, body);
}

void qt_set_threads(int32_t threads) { thread_pool.resize(threads); }
