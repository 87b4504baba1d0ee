// Spreads numbered tasks over a thread pool that someone else owns.

#ifndef TF_ACCUM_CC_CPU_THREADS_H_
#define TF_ACCUM_CC_CPU_THREADS_H_

#include <cstddef>
#include <functional>

namespace tf_accum::cpu {

struct Threads {
  // How many may work at once, the caller included.
  int count = 1;
  // Runs a function on the pool, at some time.
  std::function<void(std::function<void()>)> schedule;
};

// Calls task(0) ... task(n - 1), which must not throw, and returns when all are
// done. The caller works too and never waits for a pool thread to start, so a
// busy pool cannot deadlock it. Tasks run with subnormals flushed to zero, as
// TensorFlow's pools have them, whichever thread gets the task.
void ParallelFor(const Threads& threads, size_t n,
                 const std::function<void(size_t)>& task);

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_THREADS_H_
