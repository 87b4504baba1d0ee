// The way in to the CUDA kernels. It needs no CUDA header, so any C++ compiler
// can include it.

#ifndef TF_ACCUM_CC_GPU_CUDA_BACKEND_H_
#define TF_ACCUM_CC_GPU_CUDA_BACKEND_H_

#include <limits>
#include <memory>

#include "cc/common/backend.h"
#include "cc/gpu/scratch.h"

namespace tf_accum::gpu {

// A backend that queues all its work on `stream`, a cudaStream_t that it
// borrows. Any thread may use it, whichever GPU is current there. With a null
// `stream`, all work is refused. `max_blocks` lowers the size of a launch, for
// tests.
std::unique_ptr<Backend> MakeCudaBackend(
    void* stream, Scratch scratch,
    int max_blocks = std::numeric_limits<int>::max());

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_CUDA_BACKEND_H_
