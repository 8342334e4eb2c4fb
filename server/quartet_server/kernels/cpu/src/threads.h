// What the thread pool in threads.cpp offers to the kernels.
#pragma once

// How many threads share a job, the calling one included.
int thread_count();

// Does what `parallel` does, for a body whose type is erased: each task calls run_task(body, task).
void run_tasks(int count, void (*run_task)(const void* body, int task), const void* body);

// Runs body(0) ... body(count - 1) on the pool, the calling thread included, and returns when all are done. A thread's
// tasks are mostly consecutive. A body must not call `parallel` itself.
template <class Body>
void parallel(int count, const Body& body) {
  run_tasks(count, [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); }, &body);
}
