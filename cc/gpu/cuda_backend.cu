#include <cuda_runtime.h>

#include <string>
#include <utility>

#include "cc/gpu/context.h"
#include "cc/gpu/cuda_backend.h"
#include "cc/gpu/gpu_backend.h"

namespace tf_accum::gpu {
namespace {

struct CudaBlock {
  double* memory;

  TF_ACCUM_KERNEL int index() const { return blockIdx.x; }
  TF_ACCUM_KERNEL int count() const { return gridDim.x; }
  TF_ACCUM_KERNEL double* shared() const { return memory; }
  TF_ACCUM_KERNEL void Barrier() const { __syncthreads(); }
  template <typename F>
  TF_ACCUM_KERNEL void ForEachThread(const F& f) const {
    f(static_cast<int>(threadIdx.x));
  }
};

// Without __grid_constant__, each thread would copy the table to index it. Room
// for four blocks on a multiprocessor means at most 64 registers a thread.
template <typename Kernel>
__global__ void __launch_bounds__(kThreads, 4)
    RunKernel(const __grid_constant__ Kernel kernel) {
  __shared__ double memory[kThreads];
  CudaBlock block{memory};
  kernel.Run(block);
}

std::string Describe(const char* action, cudaError_t code) {
  if (code == cudaSuccess) return {};
  std::string text = std::string("CUDA failed to ") + action + ": " +
                     cudaGetErrorString(code) + " (" + cudaGetErrorName(code) +
                     ").";
  if (code == cudaErrorInsufficientDriver ||
      code == cudaErrorUnsupportedPtxVersion) {
    text += " The op library was built with CUDA " +
            std::to_string(CUDART_VERSION / 1000) + "." +
            std::to_string(CUDART_VERSION % 1000 / 10) +
            ". Update the NVIDIA driver, or delete the library and build it "
            "with NVCC set to an older nvcc.";
  } else if (code == cudaErrorNoKernelImageForDevice) {
    text += " The kernels need compute capability 7.5 or more.";
  }
  return text;
}

class CudaStream {
 public:
  explicit CudaStream(void* stream)
      : stream_(static_cast<cudaStream_t>(stream)) {}

  template <typename Kernel>
  std::string Launch(const Kernel& kernel, int blocks) const {
    const StreamContext context(stream_);
    if (!context.error().empty()) return context.error();
    // Unlike <<<>>> and cudaGetLastError, this reports on this launch alone.
    void* arguments[] = {const_cast<Kernel*>(&kernel)};
    return Describe("launch a kernel",
                    cudaLaunchKernel(RunKernel<Kernel>, dim3(blocks),
                                     dim3(kThreads), arguments, 0, stream_));
  }

  std::string Copy(void* to, const void* from, size_t bytes,
                   bool upload) const {
    const StreamContext context(stream_);
    if (!context.error().empty()) return context.error();
    cudaError_t code = cudaMemcpyAsync(
        to, from, bytes,
        upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, stream_);
    // CUDA does not promise to be done with pageable memory on return.
    if (code == cudaSuccess) code = cudaStreamSynchronize(stream_);
    return Describe(upload ? "copy rows to the GPU" : "read norms from the GPU",
                    code);
  }

 private:
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(void* stream, Scratch scratch,
                                         int max_blocks) {
  return std::make_unique<GpuBackend<CudaStream>>(
      CudaStream(stream), std::move(scratch), max_blocks);
}

}  // namespace tf_accum::gpu
