// Reads op inputs without trusting them, and writes outputs. TensorFlow's own
// accessors abort on a wrong shape, so kernels go through these. Everything
// here borrows the OpKernelContext, and reads only inputs that are in host
// memory.

#ifndef TF_ACCUM_CC_KERNELS_ARGUMENTS_H_
#define TF_ACCUM_CC_KERNELS_ARGUMENTS_H_

#include <algorithm>
#include <string>
#include <vector>

#include "cc/kernels/tf_device.h"
#include "cc/state/accumulator.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tf_accum {

// The resource behind a handle. Waiting takes co-own the accumulator.
class ConditionalAccumulator : public tf::ResourceBase {
 public:
  ConditionalAccumulator(std::vector<TensorSpec> specs, Reduction reduction)
      : accumulator(
            std::make_shared<Accumulator>(std::move(specs), reduction)) {}

  // Nobody can apply any more, so a take that still waits would never end.
  ~ConditionalAccumulator() override { accumulator->Close(); }

  std::string DebugString() const override {
    return "TfAccum>ConditionalAccumulator";
  }

  const std::shared_ptr<Accumulator> accumulator;
};

template <typename... Parts>
absl::Status BadArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(Text(parts...));
}

inline absl::Status CheckRank(const tf::Tensor& tensor, const char* name,
                              int rank) {
  if (tensor.dims() == rank) return absl::OkStatus();
  return BadArgument(name, " must be a ", rank == 0 ? "scalar" : "vector",
                     ", but has shape ", tensor.shape().DebugString(), ".");
}

inline absl::Status Input(tf::OpKernelContext* ctx, const char* name, int rank,
                          const tf::Tensor** tensor) {
  TF_RETURN_IF_ERROR(ctx->input(name, tensor));
  return CheckRank(**tensor, name, rank);
}

template <typename T>
absl::Status Read(tf::OpKernelContext* ctx, const char* name, T* value) {
  const tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(Input(ctx, name, 0, &tensor));
  *value = *static_cast<const T*>(DataOf(*tensor));
  return absl::OkStatus();
}

template <typename T>
absl::Status Read(tf::OpKernelContext* ctx, const char* name,
                  std::vector<T>* values) {
  const tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(Input(ctx, name, 1, &tensor));
  const T* data = static_cast<const T*>(DataOf(*tensor));
  values->assign(data, data + tensor->NumElements());
  return absl::OkStatus();
}

template <typename T>
absl::Status Write(tf::OpKernelContext* ctx, const char* name, T value) {
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(ctx->allocate_output(name, {}, &tensor));
  *static_cast<T*>(DataOf(*tensor)) = value;
  return absl::OkStatus();
}

template <typename T>
absl::Status Write(tf::OpKernelContext* ctx, const char* name,
                   const std::vector<T>& values) {
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(ctx->allocate_output(
      name, {static_cast<int64_t>(values.size())}, &tensor));
  std::copy(values.begin(), values.end(), static_cast<T*>(DataOf(*tensor)));
  return absl::OkStatus();
}

// `what` is the kind of resource, for errors.
template <typename T>
absl::Status Lookup(tf::OpKernelContext* ctx, const tf::Tensor& tensor,
                    const char* name, const char* what,
                    tf::core::RefCountPtr<T>* resource) {
  TF_RETURN_IF_ERROR(CheckRank(tensor, name, 0));
  const auto& handle = *static_cast<const tf::ResourceHandle*>(DataOf(tensor));
  if (!handle.ValidateType<T>().ok()) {
    return BadArgument(name, " must refer to ", what, ", but refers to '",
                       handle.name(), "' of type ", handle.maybe_type_name(),
                       ".");
  }
  return tf::LookupResource(ctx, handle, resource);
}

// From the op's first input.
inline absl::Status FindAccumulator(tf::OpKernelContext* ctx,
                                    std::shared_ptr<Accumulator>* accumulator) {
  tf::core::RefCountPtr<ConditionalAccumulator> resource;
  TF_RETURN_IF_ERROR(Lookup(ctx, ctx->input(0), "handle",
                            "a tf_accum accumulator", &resource));
  *accumulator = resource->accumulator;
  return absl::OkStatus();
}

inline absl::Status FromTensorFlow(tf::DataType type, const char* name,
                                   size_t index, DType* dtype) {
  for (DType candidate :
       {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    *dtype = candidate;
    if (ToTensorFlow(candidate) == type) return absl::OkStatus();
  }
  return BadArgument(name, "[", index,
                     "] must be float16, bfloat16, float32 or float64, but is ",
                     tf::DataTypeString(type), ".");
}

inline absl::Status ReadKinds(tf::OpKernelConstruction* ctx, Kind largest,
                              std::vector<Kind>* kinds) {
  std::vector<int64_t> numbers;
  TF_RETURN_IF_ERROR(ctx->GetAttr("kinds", &numbers));
  for (int64_t number : numbers) {
    if (number < 0 || number > static_cast<int>(largest)) {
      return BadArgument("kinds must be from 0 to ", static_cast<int>(largest),
                         ", but one is ", number, ".");
    }
    kinds->push_back(static_cast<Kind>(number));
  }
  return absl::OkStatus();
}

// A kernel whose first input is an accumulator's handle.
class AccumulatorKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* ctx) final {
    std::shared_ptr<Accumulator> accumulator;
    OP_REQUIRES_OK(ctx, FindAccumulator(ctx, &accumulator));
    absl::Status status;
    const Status memory = CatchingExhaustion([&] {
      status = Run(ctx, *accumulator);
      return Status{};
    });
    OP_REQUIRES_OK(ctx, memory.ok() ? status : ToTensorFlow(memory));
  }

 private:
  virtual absl::Status Run(tf::OpKernelContext* ctx,
                           Accumulator& accumulator) = 0;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_KERNELS_ARGUMENTS_H_
