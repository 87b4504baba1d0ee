// Runs the GPU's kernels on the host, one thread after another.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <string>

#include "benchmarks/gpu/rig.h"
#include "cc/gpu/gpu_backend.h"

namespace tf_accum::rig {
namespace {

struct EmulatedBlock {
  int number, total;
  double memory[gpu::kThreads];

  int index() const { return number; }
  int count() const { return total; }
  double* shared() { return memory; }
  void Barrier() const {}

  // A GPU promises no order, so take the one that is easiest to forget.
  template <typename F>
  void ForEachThread(const F& f) const {
    for (int thread = gpu::kThreads - 1; thread >= 0; --thread) f(thread);
  }
};

struct EmulatedStream {
  template <typename Kernel>
  std::string Launch(const Kernel& kernel, int blocks) const {
    if (blocks < 1) return "CUDA refuses a launch with no blocks.";
    for (int number = blocks - 1; number >= 0; --number) {
      EmulatedBlock block{number, blocks, {}};
      std::fill_n(block.memory, gpu::kThreads, NAN);
      kernel.Run(block);
    }
    return {};
  }

  std::string Copy(void* to, const void* from, size_t bytes, bool) const {
    std::memcpy(to, from, bytes);
    return {};
  }
};

}  // namespace

void* Stream() { return nullptr; }

std::unique_ptr<Backend> MakeBackend(void*, int max_blocks) {
  return std::make_unique<gpu::GpuBackend<EmulatedStream>>(
      EmulatedStream{}, Allocate, max_blocks);
}

std::shared_ptr<void> Allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  constexpr std::align_val_t kAlignment{gpu::kAccessBytes};
  return {std::memset(operator new(bytes, kAlignment), 0xff, bytes),
          [](void* used) { operator delete(used, kAlignment); }};
}

void Upload(void* device, const void* host, int64_t bytes) {
  if (bytes > 0) std::memcpy(device, host, bytes);
}

void Download(void* host, const void* device, int64_t bytes) {
  if (bytes > 0) std::memcpy(host, device, bytes);
}

}  // namespace tf_accum::rig
