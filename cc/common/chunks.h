// Splits a list of jobs into pieces by element, whatever the tensors' sizes.
// The split depends on nothing but the sizes and the limits. Holds no state.

#ifndef TF_ACCUM_CC_COMMON_CHUNKS_H_
#define TF_ACCUM_CC_COMMON_CHUNKS_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_accum {

// Elements [begin, begin + size) of one job. Never empty.
struct Chunk {
  size_t job;
  int64_t begin;
  int64_t size;
};

// Chunks in job order, in batches: a CPU thread's turn, or a GPU launch.
struct ChunkPlan {
  std::vector<Chunk> chunks;
  // Batch b is chunks [starts[b], starts[b + 1]).
  std::vector<size_t> starts{0};

  size_t batches() const { return starts.size() - 1; }
};

struct ChunkLimits {
  // A job is cut only at multiples of this, which keeps its alignment. Sizes
  // are rounded up to it when a batch is filled.
  int64_t grain;
  int64_t grains_per_batch;
  size_t chunks_per_batch;
};

// `Job` is anything with a `size`.
template <typename Job>
ChunkPlan PlanChunks(const std::vector<Job>& jobs, const ChunkLimits& limits) {
  ChunkPlan plan;
  plan.chunks.reserve(jobs.size());
  int64_t room = limits.grains_per_batch;
  for (size_t job = 0; job < jobs.size(); ++job) {
    for (int64_t begin = 0; begin < jobs[job].size;) {
      const int64_t size =
          std::min(jobs[job].size - begin, room * limits.grain);
      plan.chunks.push_back({job, begin, size});
      begin += size;
      room -= (size + limits.grain - 1) / limits.grain;
      if (room == 0 ||
          plan.chunks.size() - plan.starts.back() == limits.chunks_per_batch) {
        plan.starts.push_back(plan.chunks.size());
        room = limits.grains_per_batch;
      }
    }
  }
  if (plan.starts.back() != plan.chunks.size()) {
    plan.starts.push_back(plan.chunks.size());
  }
  return plan;
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_CHUNKS_H_
