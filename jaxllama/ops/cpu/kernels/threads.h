// A fork-join pool whose workers spin between jobs.
//
// A decode step is a few hundred jobs of some tens of microseconds each, about what it costs to
// wake a thread of XLA's own pool. Beside other busy processes, some workers rest: see crowding.h.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jaxllama {

// Takes effect if called before the first job.
void SetThreadCount(int count);
int ThreadCount();

// Runs task(context, i) for each i below count, and returns when all are done. Each thread starts
// on one run of neighbouring tasks, which keeps its reads sequential. While another caller has
// the pool, the tasks run on the calling thread.
void RunTasks(int64_t count, void (*task)(const void*, int64_t), const void* context);

// For code outside the variants, which have ParallelFor for their own instruction sets.
template <class Task>
void ForEach(int64_t count, const Task& task) {
  RunTasks(count, [](const void* f, int64_t i) { (*static_cast<const Task*>(f))(i); }, &task);
}

// For rows that each take too little time to be a task.
template <class Body>
void ForRows(int64_t rows, const Body& body) {
  constexpr int64_t kRows = 4;
  ForEach((rows + kRows - 1) / kRows, [&](int64_t i) {
    for (int64_t row = i * kRows; row < std::min(rows, (i + 1) * kRows); ++row) body(row);
  });
}

}  // namespace jaxllama
