// Locks resource variables for a fused update and makes them safe to write. One
// object serves one op call, on one thread, and unlocks when it goes.

#ifndef TF_ACCUM_CC_KERNELS_VARIABLES_H_
#define TF_ACCUM_CC_KERNELS_VARIABLES_H_

#include <algorithm>
#include <utility>
#include <vector>

#include "cc/kernels/arguments.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_accum {

class LockedVariables {
 public:
  LockedVariables(tf::OpKernelContext* ctx, Device& device)
      : ctx_(ctx), device_(device) {}

  ~LockedVariables() {
    for (size_t i = 0; i < locked_; ++i) entries_[i].variable->mu()->unlock();
  }

  // Lock() will set `*data` to the variable's memory.
  absl::Status Add(const tf::Tensor& handle, const char* argument,
                   const TensorSpec& spec, void** data) {
    Entry entry{nullptr, &spec, argument, data};
    TF_RETURN_IF_ERROR(
        Lookup(ctx_, handle, argument, "variables", &entry.variable));
    entries_.push_back(std::move(entry));
    return absl::OkStatus();
  }

  absl::Status Lock() {
    // TensorFlow's rule against deadlock is to lock in order of address.
    std::sort(entries_.begin(), entries_.end(), [](auto& a, auto& b) {
      return std::less<>()(a.variable->mu(), b.variable->mu());
    });
    for (size_t i = 1; i < entries_.size(); ++i) {
      if (entries_[i].variable == entries_[i - 1].variable) {
        return BadArgument("The variable for tensor ", entries_[i].spec->label,
                           " is given twice among variables and slots.");
      }
    }
    for (Entry& entry : entries_) {
      entry.variable->mu()->lock();
      ++locked_;
      TF_RETURN_IF_ERROR(Check(entry));
    }
    return Unshare();
  }

 private:
  struct Entry {
    tf::core::RefCountPtr<tf::Var> variable;
    const TensorSpec* spec;
    const char* argument;
    void** data;
  };

  static absl::Status Check(const Entry& entry) {
    const tf::Tensor& tensor = *entry.variable->tensor();
    const TensorSpec& spec = *entry.spec;
    if (!entry.variable->is_initialized) {
      return absl::FailedPreconditionError(Text(
          entry.argument, " for tensor ", spec.label, " is not initialized."));
    }
    const auto sizes = tensor.shape().dim_sizes();
    if (tensor.dtype() == ToTensorFlow(spec.dtype) &&
        std::equal(sizes.begin(), sizes.end(), spec.shape->begin(),
                   spec.shape->end())) {
      return absl::OkStatus();
    }
    return BadArgument(entry.argument, " for tensor ", spec.label, " must be ",
                       NameOf(spec.dtype), " ", Describe(*spec.shape),
                       ", but is ", tf::DataTypeString(tensor.dtype()), " ",
                       tensor.shape().DebugString(), ".");
  }

  // A tensor read from a variable shares its buffer, and must not change under
  // whoever holds it. Such a variable moves to a copy.
  absl::Status Unshare() {
    std::vector<std::pair<tf::Tensor*, BufferPtr>> moves;
    std::vector<DivideJob> copies;
    for (Entry& entry : entries_) {
      tf::Tensor* tensor = entry.variable->tensor();
      const int64_t size = tensor->NumElements();
      *entry.data = DataOf(*tensor);
      if (size == 0 || tensor->RefCountIsOne()) continue;
      BufferPtr copy;
      TF_RETURN_IF_ERROR(
          ToTensorFlow(device_.Allocate(entry.spec->dtype, size, &copy)));
      copies.push_back({*entry.data, copy->data(), size, 1, entry.spec->dtype});
      *entry.data = copy->data();
      moves.emplace_back(tensor, std::move(copy));
    }
    device_.backend().Divide(copies);
    TF_RETURN_IF_ERROR(ToTensorFlow(device_.status()));
    for (auto& [tensor, copy] : moves) {
      const tf::TensorShape shape = tensor->shape();
      TF_RETURN_IF_ERROR(tensor->BitcastFrom(TfBuffer::TensorOf(copy),
                                             tensor->dtype(), shape));
    }
    return absl::OkStatus();
  }

  tf::OpKernelContext* const ctx_;
  Device& device_;
  std::vector<Entry> entries_;
  size_t locked_ = 0;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_KERNELS_VARIABLES_H_
