// What the thread pool in threads.cpp offers to the kernels.
#pragma once

// How many threads share a job, the calling one included.
int thread_count();

// These do what the two templates below do, for a body whose type is erased: each task calls run_task(body, task).
void run_tasks(int count, void (*run_task)(const void* body, int task), const void* body);
void run_spare_tasks(int count, void (*run_task)(const void* body, int task), const void* body);

template <class Body>
void call_body(const void* body, int task) {
  (*static_cast<const Body*>(body))(task);
}

// Runs body(0) ... body(count - 1) on the pool, the calling thread included, and returns when all are done. A thread's
// tasks are mostly consecutive. A body must not call `parallel` itself.
template <class Body>
void parallel(int count, const Body& body) {
  run_tasks(count, call_body<Body>, &body);
}

// The same for work that must hold up no step. While the pool has other jobs, the calling thread does it alone.
template <class Body>
void parallel_when_idle(int count, const Body& body) {
  run_spare_tasks(count, call_body<Body>, &body);
}
