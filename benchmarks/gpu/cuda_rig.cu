#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "benchmarks/gpu/rig.h"
#include "cc/gpu/cuda_backend.h"

namespace tf_accum::rig {
namespace {

void Check(cudaError_t code) {
  if (code == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(code));
}

cudaStream_t Queue() {
  // Like TensorFlow's, it is not ordered with the default stream, so work that
  // strays there gives wrong results.
  static const cudaStream_t stream = [] {
    cudaStream_t made;
    Check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    return made;
  }();
  return stream;
}

void Copy(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) Check(cudaMemcpyAsync(to, from, bytes, kind, Queue()));
  Check(cudaStreamSynchronize(Queue()));
}

}  // namespace

void* Stream() { return Queue(); }

std::unique_ptr<Backend> MakeBackend(void* stream, int max_blocks) {
  return gpu::MakeCudaBackend(stream, Allocate, max_blocks);
}

std::shared_ptr<void> Allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* address;
  Check(cudaMalloc(&address, bytes));
  const std::shared_ptr<void> memory(address, [](void* used) {
    cudaStreamSynchronize(Queue());
    cudaFree(used);
  });
  Check(cudaMemsetAsync(address, 0xff, bytes, Queue()));
  return memory;
}

void Upload(void* device, const void* host, int64_t bytes) {
  Copy(device, host, bytes, cudaMemcpyHostToDevice);
}

void Download(void* host, const void* device, int64_t bytes) {
  Copy(host, device, bytes, cudaMemcpyDeviceToHost);
}

}  // namespace tf_accum::rig
