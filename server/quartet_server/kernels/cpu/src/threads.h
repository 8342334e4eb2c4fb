#pragma once

int thread_count();
void run_tasks(int count, void (*run)(const void* body, int task), const void* body);

// Runs body(0) ... body(count - 1) on the pool, the calling thread included. A thread's tasks are mostly consecutive.
template <class Body>
void parallel(int count, const Body& body) {
  run_tasks(count, [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); }, &body);
}
