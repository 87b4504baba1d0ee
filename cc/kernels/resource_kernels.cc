// Kernels that make an accumulator, steer it, and store and restore it.

#include "cc/cpu/instruction_set.h"
#include "cc/kernels/arguments.h"

namespace tf_accum {
namespace {

template <typename Target>
class CreateKernel : public tf::OpKernel {
 public:
  explicit CreateKernel(tf::OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ReadAttributes(ctx));
  }

  ~CreateKernel() override {
    if (located_ && place_.resource_is_private_to_kernel()) {
      // A reset of the session may have deleted it already.
      place_.resource_manager()
          ->template Delete<ConditionalAccumulator>(place_.container(),
                                                    place_.name())
          .IgnoreError();
    }
  }

  void Compute(tf::OpKernelContext* ctx) override {
    tf::ResourceHandle handle;
    if (ref_counted_) {
      handle = tf::ResourceHandle::MakeRefCountingHandle(
          new ConditionalAccumulator(specs_, reduction_),
          ctx->device()->name());
    } else {
      OP_REQUIRES_OK(ctx, FindOrCreate(ctx, &handle));
    }
    OP_REQUIRES_OK(ctx, Write(ctx, "handle", handle));
  }

 private:
  absl::Status ReadAttributes(tf::OpKernelConstruction* ctx) {
    std::vector<tf::DataType> dtypes;
    std::vector<tf::PartialTensorShape> shapes;
    std::vector<std::string> labels;
    std::string reduction, shared_name, owner;
    bool prefixes;
    TF_RETURN_IF_ERROR(ctx->GetAttr("shapes_are_prefixes", &prefixes));
    TF_RETURN_IF_ERROR(ctx->GetAttr("dtypes", &dtypes));
    TF_RETURN_IF_ERROR(ctx->GetAttr("shapes", &shapes));
    TF_RETURN_IF_ERROR(ctx->GetAttr("labels", &labels));
    TF_RETURN_IF_ERROR(ctx->GetAttr("reduction", &reduction));
    TF_RETURN_IF_ERROR(ctx->GetAttr("shared_name", &shared_name));
    TF_RETURN_IF_ERROR(ctx->GetAttr("owner", &owner));
    ref_counted_ = shared_name.empty() && owner == "handle";
    reduction_ = reduction == "MEAN"  ? Reduction::kMean
                 : reduction == "SUM" ? Reduction::kSum
                                      : Reduction::kRowMean;
    if (shapes.size() != dtypes.size() ||
        (!labels.empty() && labels.size() != dtypes.size())) {
      return BadArgument(
          "dtypes, shapes and any labels must have one length, but have ",
          dtypes.size(), ", ", shapes.size(), " and ", labels.size(), ".");
    }
    specs_.resize(dtypes.size());
    for (size_t i = 0; i < specs_.size(); ++i) {
      TensorSpec& spec = specs_[i];
      TF_RETURN_IF_ERROR(FromTensorFlow(dtypes[i], "dtypes", i, &spec.dtype));
      if (!shapes[i].unknown_rank()) {
        const auto sizes = shapes[i].dim_sizes();
        spec.shape.emplace(sizes.begin(), sizes.end());
      }
      spec.is_prefix = prefixes;
      spec.label = labels.empty() ? Text(i) : Text(i, " (", labels[i], ")");
    }
    return absl::OkStatus();
  }

  absl::Status FindOrCreate(tf::OpKernelContext* ctx,
                            tf::ResourceHandle* handle) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!located_) {
      TF_RETURN_IF_ERROR(place_.Init(ctx->resource_manager(), def()));
      located_ = true;
    }
    *handle = tf::MakeResourceHandle<ConditionalAccumulator>(
        ctx, place_.container(), place_.name());
    tf::core::RefCountPtr<ConditionalAccumulator> resource;
    TF_RETURN_IF_ERROR(tf::LookupOrCreateResource<ConditionalAccumulator>(
        ctx, *handle, &resource, [this](ConditionalAccumulator** made) {
          *made = new ConditionalAccumulator(specs_, reduction_);
          return absl::OkStatus();
        }));
    const Accumulator& found = *resource->accumulator;
    const auto alike = [](const TensorSpec& a, const TensorSpec& b) {
      return a.dtype == b.dtype &&
             (!a.shape || !b.shape || Compatible(*a.shape, *b.shape));
    };
    const auto conflict = [&](const auto& theirs, const auto& ours) {
      return BadArgument("shared_name '", place_.name(),
                         "' already belongs to an accumulator with ", theirs,
                         ", but this one has ", ours, ".");
    };
    if (found.reduction() != reduction_) {
      return conflict(Text("reduction ", NameOf(found.reduction())),
                      NameOf(reduction_));
    }
    if (found.specs().size() != specs_.size()) {
      return conflict(Text(found.specs().size(), " tensors"), specs_.size());
    }
    for (size_t i = 0; i < specs_.size(); ++i) {
      const TensorSpec &theirs = found.specs()[i], &ours = specs_[i];
      if (alike(theirs, ours)) continue;
      return conflict(Text(NameOf(theirs.dtype), " ", Describe(theirs.shape),
                           " as tensor ", i),
                      Text(NameOf(ours.dtype), " ", Describe(ours.shape)));
    }
    return absl::OkStatus();
  }

  std::vector<TensorSpec> specs_;
  Reduction reduction_ = Reduction::kMean;
  bool ref_counted_ = false;
  std::mutex mutex_;  // Guards the rest.
  bool located_ = false;
  tf::ContainerInfo place_;
};
TF_ACCUM_REGISTER("ConditionalAccumulator", CreateKernel, HostMemory("handle"));

template <typename Target>
class SetGlobalStepKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    int64_t step;
    TF_RETURN_IF_ERROR(Read(ctx, "new_global_step", &step));
    accumulator.SetGlobalStep(step);
    return absl::OkStatus();
  }
};
TF_ACCUM_REGISTER("AccumulatorSetGlobalStep", SetGlobalStepKernel,
                  HostMemory("handle").HostMemory("new_global_step"));

template <typename Target>
class NumAccumulatedKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    const int64_t count = std::min<int64_t>(
        accumulator.counters().count, std::numeric_limits<int32_t>::max());
    return Write(ctx, "num_accumulated", static_cast<int32_t>(count));
  }
};
TF_ACCUM_REGISTER("AccumulatorNumAccumulated", NumAccumulatedKernel,
                  HostMemory("handle").HostMemory("num_accumulated"));

// Calls `visit` with the name and the place of each field, until one fails.
template <typename F>
absl::Status VisitCounters(Counters& counters, F&& visit) {
  TF_RETURN_IF_ERROR(visit("count", counters.count));
  TF_RETURN_IF_ERROR(visit("dropped", counters.dropped));
  TF_RETURN_IF_ERROR(visit("global_step", counters.global_step));
  return visit("total_weight", counters.weight);
}
#define TF_ACCUM_COUNTERS_ON_HOST \
  HostMemory("handle")            \
      .HostMemory("count")        \
      .HostMemory("dropped")      \
      .HostMemory("global_step")  \
      .HostMemory("total_weight")

template <typename F>
absl::Status VisitHeader(SnapshotHeader& header, F&& visit) {
  TF_RETURN_IF_ERROR(visit("format_version", header.format_version));
  TF_RETURN_IF_ERROR(VisitCounters(header.counters, visit));
  TF_RETURN_IF_ERROR(visit("dtypes", header.dtypes));
  TF_RETURN_IF_ERROR(visit("ranks", header.ranks));
  TF_RETURN_IF_ERROR(visit("dims", header.dims));
  TF_RETURN_IF_ERROR(visit("kinds", header.kinds));
  TF_RETURN_IF_ERROR(visit("row_counts", header.row_counts));
  TF_RETURN_IF_ERROR(visit("rows", header.rows));
  return visit("row_weights", header.row_weights);
}
#define TF_ACCUM_HEADER_ON_HOST                          \
  TF_ACCUM_COUNTERS_ON_HOST.HostMemory("format_version") \
      .HostMemory("dtypes")                              \
      .HostMemory("ranks")                               \
      .HostMemory("dims")                                \
      .HostMemory("kinds")                               \
      .HostMemory("row_counts")                          \
      .HostMemory("rows")                                \
      .HostMemory("row_weights")

auto Writer(tf::OpKernelContext* ctx) {
  return
      [ctx](const char* name, auto& value) { return Write(ctx, name, value); };
}

template <typename Target>
class CountersKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    Counters counters = accumulator.counters();
    return VisitCounters(counters, Writer(ctx));
  }
};
TF_ACCUM_REGISTER("AccumulatorCounters", CountersKernel,
                  TF_ACCUM_COUNTERS_ON_HOST);

template <typename Target>
class AdmitKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    int64_t local_step, id, capacity;
    TF_RETURN_IF_ERROR(Read(ctx, "local_step", &local_step));
    TF_RETURN_IF_ERROR(Read(ctx, "gradient_id", &id));
    TF_RETURN_IF_ERROR(Read(ctx, "capacity", &capacity));
    if (capacity < 1) {
      return BadArgument("capacity must be at least 1, but is ", capacity, ".");
    }
    const Admission verdict = accumulator.Admit(local_step, id, capacity);
    return Write(ctx, "verdict", static_cast<int64_t>(verdict));
  }
};
TF_ACCUM_REGISTER("AccumulatorAdmit", AdmitKernel,
                  HostMemory("handle")
                      .HostMemory("local_step")
                      .HostMemory("gradient_id")
                      .HostMemory("capacity")
                      .HostMemory("verdict"));

template <typename Target>
class CloseKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext*, Accumulator& accumulator) override {
    accumulator.Close();
    return absl::OkStatus();
  }
};
TF_ACCUM_REGISTER("AccumulatorClose", CloseKernel, HostMemory("handle"));

template <typename Target>
class ExportKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    TfDevice<Target> device(ctx);
    SnapshotHeader header;
    BufferPtr sums32, sums64;
    TF_RETURN_IF_ERROR(
        ToTensorFlow(accumulator.Export(device, &header, &sums32, &sums64)));
    TF_RETURN_IF_ERROR(ctx->set_output("sums32", TfBuffer::TensorOf(sums32)));
    TF_RETURN_IF_ERROR(ctx->set_output("sums64", TfBuffer::TensorOf(sums64)));
    return VisitHeader(header, Writer(ctx));
  }
};
TF_ACCUM_REGISTER("AccumulatorExport", ExportKernel, TF_ACCUM_HEADER_ON_HOST);

template <typename Target>
class ImportKernel : public AccumulatorKernel {
  using AccumulatorKernel::AccumulatorKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    SnapshotHeader header;
    TF_RETURN_IF_ERROR(
        VisitHeader(header, [ctx](const char* name, auto& value) {
          return Read(ctx, name, &value);
        }));
    const tf::Tensor *sums32, *sums64;
    TF_RETURN_IF_ERROR(Input(ctx, "sums32", 1, &sums32));
    TF_RETURN_IF_ERROR(Input(ctx, "sums64", 1, &sums64));
    TfDevice<Target> device(ctx);
    return ToTensorFlow(accumulator.Import(
        device, header, {DataOf(*sums32), sums32->NumElements()},
        {DataOf(*sums64), sums64->NumElements()}));
  }
};
TF_ACCUM_REGISTER("AccumulatorImport", ImportKernel, TF_ACCUM_HEADER_ON_HOST);

template <typename Target>
class InstructionSetKernel : public tf::OpKernel {
 public:
  explicit InstructionSetKernel(tf::OpKernelConstruction* ctx) : OpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ctx->GetAttr("use", &use_));
  }

  void Compute(tf::OpKernelContext* ctx) override {
    std::vector<tf::tstring> available;
    std::string listing;
    for (cpu::InstructionSet set : cpu::AvailableInstructionSets()) {
      available.emplace_back(cpu::NameOf(set));
      listing += Text(listing.empty() ? "" : ", ", cpu::NameOf(set));
    }
    OP_REQUIRES(
        ctx, use_.empty() || cpu::UseInstructionSet(use_),
        BadArgument("The instruction set must be one that this CPU has (",
                    listing, "), but is '", use_, "'."));
    const tf::tstring current = cpu::NameOf(cpu::CurrentInstructionSet());
    OP_REQUIRES_OK(ctx, Write(ctx, "current", current));
    OP_REQUIRES_OK(ctx, Write(ctx, "available", available));
  }

 private:
  std::string use_;
};
TF_ACCUM_REGISTER("CpuInstructionSet", InstructionSetKernel,
                  HostMemory("current").HostMemory("available"));

}  // namespace
}  // namespace tf_accum
