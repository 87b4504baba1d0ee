// How a GPU backend gets device memory for the length of one call.

#ifndef TF_ACCUM_CC_GPU_SCRATCH_H_
#define TF_ACCUM_CC_GPU_SCRATCH_H_

#include <cstdint>
#include <functional>
#include <memory>

namespace tf_accum::gpu {

// Returns `bytes` bytes, aligned to 8, or null if there is no room. The backend
// lets go of them once the work that uses them is queued, so they must not be
// reused ahead of the stream. TensorFlow's GPU allocator is like that.
using Scratch = std::function<std::shared_ptr<void>(int64_t bytes)>;

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_SCRATCH_H_
