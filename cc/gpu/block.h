// What the kernels know of the machine that runs them. Holds no state.
//
// A kernel is a struct that is passed by value, with a method
//   template <typename Block> void Run(Block& block) const
// A Block has:
//   index(), count()   its place in the launch, and the launch's size
//   ForEachThread(f)   calls f(thread) on each of kThreads threads
//   Barrier()          orders what those calls wrote before the next ones
//   shared()           kThreads doubles that belong to the block
// Nothing here is CUDA's, so tests run the same kernels on the host.

#ifndef TF_ACCUM_CC_GPU_BLOCK_H_
#define TF_ACCUM_CC_GPU_BLOCK_H_

#include <cstdint>

#include "cc/common/dtype.h"

#ifdef __CUDACC__
#define TF_ACCUM_KERNEL __device__ __forceinline__
#else
#define TF_ACCUM_KERNEL inline
#endif

namespace tf_accum::gpu {

constexpr int kThreads = 256;

// Calls f(thread) on each thread. Unless `sums` is null, the sum of the results
// goes to sums[block.index()]. Atomics would be shorter, but their order, and
// so the rounding, would vary.
template <typename Block, typename F>
TF_ACCUM_KERNEL void RunAndSum(Block& block, double* sums, const F& f) {
  double* const shared = block.shared();
  block.ForEachThread([&](int thread) {
    const double result = f(thread);
    if (sums) shared[thread] = result;
  });
  if (!sums) return;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    block.Barrier();
    block.ForEachThread([&](int thread) {
      if (thread < half) shared[thread] += shared[thread + half];
    });
  }
  block.ForEachThread([&](int thread) {
    if (thread == 0) sums[block.index()] = shared[0];
  });
}

// Adds parts[0], ..., parts[count - 1] to `*total`. Launched as one block.
struct TotalKernel {
  const double* parts;
  int64_t count;
  double* total;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    RunAndSum(block, total, [&](int thread) {
      double sum = thread == 0 ? *total : 0;
      for (int64_t i = thread; i < count; i += kThreads) sum += parts[i];
      return sum;
    });
  }
};

// WithType, for device code.
template <typename F>
TF_ACCUM_KERNEL auto WithKernelType(DType dtype, const F& f) {
  if (dtype == DType::kFloat32) return f(float{});
  if (dtype == DType::kFloat16) return f(Float16{});
  if (dtype == DType::kBFloat16) return f(BFloat16{});
  return f(double{});
}

// The first i in [0, count) with values[i] > key, or `count`. `values` ascend.
template <typename T>
TF_ACCUM_KERNEL T FirstAbove(const T* values, T count, T key) {
  T low = 0, high = count;
  while (low < high) {
    const T middle = low + (high - low) / 2;
    if (values[middle] > key) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_BLOCK_H_
