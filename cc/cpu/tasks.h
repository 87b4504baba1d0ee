// Cuts jobs into tasks for the threads, and finds their memory. Holds no state.

#ifndef TF_ACCUM_CC_CPU_TASKS_H_
#define TF_ACCUM_CC_CPU_TASKS_H_

#include <algorithm>

#include "cc/common/chunks.h"
#include "cc/common/dtype.h"
#include "cc/cpu/instruction_set.h"
#include "cc/cpu/threads.h"

namespace tf_accum::cpu {

constexpr int64_t kTaskElements = 1 << 15;
constexpr ChunkLimits kLimits{64, kTaskElements / 64, 256};
// Rows lie at random addresses, so they are fetched this many turns early.
constexpr int64_t kRowsAhead = 8;

template <typename T>
const T* At(const void* base, int64_t offset) {
  return base ? static_cast<const T*>(base) + offset : nullptr;
}
template <typename T>
T* At(void* base, int64_t offset) {
  return base ? static_cast<T*>(base) + offset : nullptr;
}

template <typename T>
TF_ACCUM_INLINE void PrefetchRow(const T* row, int64_t width) {
  const int64_t bytes = std::min<int64_t>(width * sizeof(T), 512);
  for (int64_t i = 0; i < bytes; i += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + i);
  }
}

// Calls f(index, chunk) for each chunk, vectorised and in parallel.
template <typename F>
void ForEachChunk(const Threads& threads, const ChunkPlan& plan, const F& f) {
  const InstructionSet set = CurrentInstructionSet();
  ParallelFor(threads, plan.batches(), [&](size_t batch) {
    RunAs(set, [&] {
      for (size_t i = plan.starts[batch]; i < plan.starts[batch + 1]; ++i) {
        f(i, plan.chunks[i]);
      }
    });
  });
}

// Calls f(row) for each row, vectorised and in parallel.
template <typename F>
void ForEachRow(const Threads& threads, int64_t rows, int64_t width,
                const F& f) {
  if (rows == 0 || width == 0) return;
  const InstructionSet set = CurrentInstructionSet();
  const int64_t per_task = std::max<int64_t>(kTaskElements / (width + 16), 1);
  ParallelFor(threads, (rows + per_task - 1) / per_task, [&](size_t task) {
    RunAs(set, [&] {
      const int64_t begin = static_cast<int64_t>(task) * per_task;
      const int64_t end = std::min(rows, begin + per_task);
      for (int64_t row = begin; row < end; ++row) f(row);
    });
  });
}

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_TASKS_H_
