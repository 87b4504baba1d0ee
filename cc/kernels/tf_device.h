// Device and Buffer over TensorFlow's allocators, thread pool and stream, and
// the registration of a kernel for each device. A TfDevice borrows its
// OpKernelContext, and must go before the op is done.

#ifndef TF_ACCUM_CC_KERNELS_TF_DEVICE_H_
#define TF_ACCUM_CC_KERNELS_TF_DEVICE_H_

#include <memory>
#include <type_traits>
#include <utility>

#include "cc/common/huge_pages.h"
#include "cc/cpu/cpu_backend.h"
#include "cc/state/device.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef TF_ACCUM_WITH_CUDA
#include "cc/gpu/cuda_backend.h"
#include "xla/stream_executor/stream.h"
#endif

namespace tf_accum {

namespace tf = ::tensorflow;

inline tf::DataType ToTensorFlow(DType dtype) {
  constexpr tf::DataType kTypes[] = {tf::DT_HALF, tf::DT_BFLOAT16, tf::DT_FLOAT,
                                     tf::DT_DOUBLE};
  return kTypes[static_cast<int>(dtype)];
}

inline absl::Status ToTensorFlow(const Status& status) {
  return {static_cast<absl::StatusCode>(status.code), status.message};
}

inline Status FromTensorFlow(const absl::Status& status) {
  return {static_cast<Code>(status.code()), std::string(status.message())};
}

// Not validated for alignment, unlike Tensor::flat, which aborts on a slice.
inline void* DataOf(const tf::Tensor& tensor) { return tensor.data(); }

class TfBuffer : public Buffer {
 public:
  explicit TfBuffer(tf::Tensor tensor) : tensor_(std::move(tensor)) {}

  void* data() const override { return DataOf(tensor_); }
  int64_t size() const override { return tensor_.NumElements(); }
  bool exclusive() const override { return tensor_.RefCountIsOne(); }

  // The vector behind a buffer that a TfDevice made.
  static const tf::Tensor& TensorOf(const BufferPtr& buffer) {
    return static_cast<const TfBuffer&>(*buffer).tensor_;
  }

 private:
  const tf::Tensor tensor_;
};

// What the kernels are templated on.
struct Cpu {
  static std::unique_ptr<Backend> MakeBackend(tf::OpKernelContext* ctx) {
    const auto* threads = ctx->device()->tensorflow_cpu_worker_threads();
    return std::make_unique<cpu::CpuBackend>(cpu::Threads{
        threads->num_threads, [pool = threads->workers](auto function) {
          pool->Schedule(std::move(function));
        }});
  }
};

#ifdef TF_ACCUM_WITH_CUDA
// All of a GPU device's ops share one stream, and its allocator hands out freed
// memory only to work that comes later on that stream. So a buffer may be
// dropped as soon as the work that uses it is queued.
struct Gpu {
  static std::unique_ptr<Backend> MakeBackend(tf::OpKernelContext* ctx) {
    tf::Allocator* const allocator = ctx->device()->GetAllocator({});
    const auto scratch = [allocator](int64_t bytes) -> std::shared_ptr<void> {
      const auto tensor = std::make_shared<tf::Tensor>(
          allocator, tf::DT_UINT8, tf::TensorShape({bytes}));
      if (!tensor->IsInitialized()) return nullptr;
      return {tensor, DataOf(*tensor)};
    };
    return gpu::MakeCudaBackend(StreamOf(ctx), scratch);
  }

  // Null for a plug-in that calls its device a GPU. eigen_gpu_device() has the
  // same stream, but needs CUDA's headers.
  static void* StreamOf(tf::OpKernelContext* ctx) {
    tf::DeviceContext* const context = ctx->op_device_context();
    if (!context || context->IsPluggableDevice() || !context->stream()) {
      return nullptr;
    }
    return context->stream()->platform_specific_handle().stream;
  }
};
#endif

template <typename Target>
class TfDevice : public Device {
 public:
  explicit TfDevice(tf::OpKernelContext* ctx)
      : allocator_(ctx->device()->GetAllocator({})),
        backend_(Target::MakeBackend(ctx)) {}

  Backend& backend() override { return *backend_; }

 private:
  BufferPtr TryAllocate(DType dtype, int64_t size) override {
    tf::Tensor tensor(allocator_, ToTensorFlow(dtype), tf::TensorShape({size}));
    if (!tensor.IsInitialized()) return nullptr;
    if constexpr (std::is_same_v<Target, Cpu>) {
      AdviseHugePages(DataOf(tensor), tensor.TotalBytes());
    }
    return std::make_shared<TfBuffer>(std::move(tensor));
  }

  tf::Allocator* const allocator_;
  const std::unique_ptr<Backend> backend_;
};

// Registers Kernel<Cpu> and, in a CUDA build, Kernel<Gpu>. `on_host` is a chain
// of HostMemory calls for the arguments that stay on the host there.
#ifdef TF_ACCUM_WITH_CUDA
#define TF_ACCUM_REGISTER_GPU(name, Kernel, on_host) \
  REGISTER_KERNEL_BUILDER(                           \
      Name("TfAccum>" name).Device(tf::DEVICE_GPU).on_host, Kernel<Gpu>)
#else
#define TF_ACCUM_REGISTER_GPU(name, Kernel, on_host) static_assert(true)
#endif
#define TF_ACCUM_REGISTER(name, Kernel, on_host)                        \
  REGISTER_KERNEL_BUILDER(Name("TfAccum>" name).Device(tf::DEVICE_CPU), \
                          Kernel<Cpu>);                                 \
  TF_ACCUM_REGISTER_GPU(name, Kernel, on_host)

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_KERNELS_TF_DEVICE_H_
