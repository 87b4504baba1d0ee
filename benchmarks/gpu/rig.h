// The machine that the checks run on: a GPU in cuda_rig.cu, or an imitation of
// one in tests/gpu/emulated_rig.cc. Failures are thrown as std::runtime_error.
// One thread only.

#ifndef TF_ACCUM_BENCHMARKS_GPU_RIG_H_
#define TF_ACCUM_BENCHMARKS_GPU_RIG_H_

#include <cstdint>
#include <memory>

#include "cc/common/backend.h"

namespace tf_accum::rig {

// The stream on which the functions below queue their work.
void* Stream();

std::unique_ptr<Backend> MakeBackend(void* stream, int max_blocks);

// Exactly `bytes` bytes, so that a sanitizer sees any access past them. They
// are aligned to 16, and are all 0xff, which is NaN in every type.
std::shared_ptr<void> Allocate(int64_t bytes);

// Both wait for all queued work.
void Upload(void* device, const void* host, int64_t bytes);
void Download(void* host, const void* device, int64_t bytes);

}  // namespace tf_accum::rig

#endif  // TF_ACCUM_BENCHMARKS_GPU_RIG_H_
