// Kernels that move gradients: into a window, out of it, or on into variables.

#include "cc/kernels/arguments.h"
#include "cc/kernels/variables.h"
#include "cc/rules/rules.h"

namespace tf_accum {
namespace {

absl::Status ReadIntegers(const tf::OpInputList& list, const char* name,
                          int index, std::vector<int64_t>* values) {
  const tf::Tensor& tensor = list[index];
  if (tensor.dims() != 1) {
    return CheckRank(tensor, Text(name, "[", index, "]").c_str(), 1);
  }
  const auto copy = [&](const auto* data) {
    values->assign(data, data + tensor.NumElements());
  };
  if (tensor.dtype() == tf::DT_INT32) {
    copy(static_cast<const int32_t*>(DataOf(tensor)));
  } else {
    copy(static_cast<const int64_t*>(DataOf(tensor)));
  }
  return absl::OkStatus();
}

// A kernel that is given a micro-batch.
class MicroBatchKernel : public AccumulatorKernel {
 public:
  explicit MicroBatchKernel(tf::OpKernelConstruction* ctx)
      : AccumulatorKernel(ctx) {
    OP_REQUIRES_OK(ctx, ReadKinds(ctx, Kind::kSparse, &kinds_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("measure", &measure_));
  }

 protected:
  // Also makes the `squared_norm` output.
  absl::Status ReadBatch(tf::OpKernelContext* ctx, Device& device,
                         MicroBatch* batch) const {
    TF_RETURN_IF_ERROR(Read(ctx, "weight", &batch->weight));
    TF_RETURN_IF_ERROR(Read(ctx, "scale", &batch->scale));
    TF_RETURN_IF_ERROR(ReadGradients(ctx, &batch->gradients));
    tf::Tensor* norm;
    TF_RETURN_IF_ERROR(ctx->allocate_output("squared_norm", {}, &norm));
    device.backend().Divide({{nullptr, DataOf(*norm), 1, 1, DType::kFloat64}});
    if (measure_) batch->squared_norm = static_cast<double*>(DataOf(*norm));
    return ToTensorFlow(device.status());
  }

  static absl::Status WriteProgress(tf::OpKernelContext* ctx,
                                    const Counters& counters) {
    TF_RETURN_IF_ERROR(Write(ctx, "count", counters.count));
    return Write(ctx, "total_weight", counters.weight);
  }

  bool measure_ = false;

 private:
  absl::Status ReadGradients(tf::OpKernelContext* ctx,
                             std::vector<Gradient>* gradients) const {
    tf::OpInputList values, indices, dense_shapes;
    TF_RETURN_IF_ERROR(ctx->input_list("values", &values));
    TF_RETURN_IF_ERROR(ctx->input_list("indices", &indices));
    TF_RETURN_IF_ERROR(ctx->input_list("dense_shapes", &dense_shapes));
    const int sparse = std::count(kinds_.begin(), kinds_.end(), Kind::kSparse);
    const int dense = std::count(kinds_.begin(), kinds_.end(), Kind::kDense);
    if (values.size() != dense + sparse || indices.size() != sparse ||
        (dense_shapes.size() != 0 && dense_shapes.size() != sparse)) {
      return BadArgument("kinds calls for ", dense + sparse, " values, ",
                         sparse, " indices and 0 or ", sparse,
                         " dense_shapes, but got ", values.size(), ", ",
                         indices.size(), " and ", dense_shapes.size(), ".");
    }
    gradients->resize(kinds_.size());
    int next = 0, next_sparse = 0;
    for (size_t i = 0; i < kinds_.size(); ++i) {
      Gradient& gradient = (*gradients)[i];
      gradient.kind = kinds_[i];
      if (gradient.kind == Kind::kNone) continue;
      const tf::Tensor& tensor = values[next];
      TF_RETURN_IF_ERROR(
          FromTensorFlow(tensor.dtype(), "values", next++, &gradient.dtype));
      const auto sizes = tensor.shape().dim_sizes();
      gradient.shape.assign(sizes.begin(), sizes.end());
      gradient.values = DataOf(tensor);
      if (gradient.kind == Kind::kDense) continue;
      TF_RETURN_IF_ERROR(
          ReadIntegers(indices, "indices", next_sparse, &gradient.indices));
      if (dense_shapes.size() > 0) {
        TF_RETURN_IF_ERROR(ReadIntegers(dense_shapes, "dense_shapes",
                                        next_sparse,
                                        &gradient.dense_shape.emplace()));
      }
      ++next_sparse;
    }
    return absl::OkStatus();
  }

  std::vector<Kind> kinds_;
};
#define TF_ACCUM_MICRO_BATCH_ON_HOST \
  HostMemory("handle")               \
      .HostMemory("weight")          \
      .HostMemory("scale")           \
      .HostMemory("indices")         \
      .HostMemory("dense_shapes")    \
      .HostMemory("count")           \
      .HostMemory("total_weight")

template <typename Target>
class ApplyKernel : public MicroBatchKernel {
  using MicroBatchKernel::MicroBatchKernel;
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    TfDevice<Target> device(ctx);
    MicroBatch batch;
    TF_RETURN_IF_ERROR(Read(ctx, "local_step", &batch.local_step));
    TF_RETURN_IF_ERROR(ReadBatch(ctx, device, &batch));
    bool accepted;
    Counters counters;
    TF_RETURN_IF_ERROR(
        ToTensorFlow(accumulator.Apply(device, batch, &accepted, &counters)));
    TF_RETURN_IF_ERROR(Write(ctx, "accepted", accepted));
    return WriteProgress(ctx, counters);
  }
};
TF_ACCUM_REGISTER("AccumulatorApply", ApplyKernel,
                  TF_ACCUM_MICRO_BATCH_ON_HOST.HostMemory("local_step")
                      .HostMemory("accepted"));

template <typename Target>
class UpdateKernel : public MicroBatchKernel {
 public:
  explicit UpdateKernel(tf::OpKernelConstruction* ctx) : MicroBatchKernel(ctx) {
    std::string clip;
    OP_REQUIRES_OK(ctx, ctx->GetAttr("rule", &rule_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("clip", &clip));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("decay", &decay_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("skip_non_finite", &skip_non_finite_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("flush", &flush_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("average", &average_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("lazy", &lazy_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("keep_slices", &keep_slices_));
    clip_ = clip == "value"         ? Clip::kValue
            : clip == "norm"        ? Clip::kNorm
            : clip == "global_norm" ? Clip::kGlobalNorm
                                    : Clip::kNone;
  }

 private:
  absl::Status Run(tf::OpKernelContext* ctx,
                   Accumulator& accumulator) override {
    TfDevice<Target> device(ctx);
    MicroBatch batch;
    UpdateRequest request;
    TF_RETURN_IF_ERROR(ReadBatch(ctx, device, &batch));
    TF_RETURN_IF_ERROR(ReadRequest(ctx, &request));
    if (flush_ && !batch.gradients.empty()) {
      return BadArgument("kinds must be empty with flush, but has ",
                         batch.gradients.size(), " entries.");
    }
    if (!flush_) request.batch = &batch;

    tf::OpInputList variables, slots;
    TF_RETURN_IF_ERROR(ctx->input_list("variables", &variables));
    TF_RETURN_IF_ERROR(ctx->input_list("slots", &slots));
    const std::vector<TensorSpec>& specs = accumulator.specs();
    const int n = static_cast<int>(specs.size());
    const int own = rules::FactsOf(request.rule).slots, per = own + average_;
    if (variables.size() != n || slots.size() != per * n ||
        decay_.size() != specs.size()) {
      return BadArgument("Expected ", n, " variables, ", per * n, " slots and ",
                         n, " decay flags, but got ", variables.size(), ", ",
                         slots.size(), " and ", decay_.size(), ".");
    }
    LockedVariables locked(ctx, device);
    const auto acquire = [&](const std::vector<bool>& present,
                             std::vector<Parameter>& parameters) {
      for (int i = 0; i < n; ++i) {
        if (!present[i] && !average_) continue;
        Parameter& p = parameters[i];
        p.decay = decay_[i];
        TF_RETURN_IF_ERROR(
            locked.Add(variables[i], "variables", specs[i], &p.variable));
        for (int k = present[i] ? 0 : own; k < per; ++k) {
          TF_RETURN_IF_ERROR(locked.Add(slots[k * n + i], "slots", specs[i],
                                        k < own ? &p.slots[k] : &p.average));
        }
      }
      return locked.Lock();
    };
    request.acquire = [&](const auto& present, auto* parameters) {
      return FromTensorFlow(acquire(present, *parameters));
    };

    UpdateResult result;
    TF_RETURN_IF_ERROR(
        ToTensorFlow(accumulator.Update(device, request, &result)));
    TF_RETURN_IF_ERROR(
        Write(ctx, "outcome", static_cast<int64_t>(result.outcome)));
    TF_RETURN_IF_ERROR(Write(ctx, "window_squared_norm", result.squared_norm));
    return WriteProgress(ctx, result.counters);
  }

  absl::Status ReadRequest(tf::OpKernelContext* ctx,
                           UpdateRequest* request) const {
    UpdateRule& rule = request->rule;
    std::vector<double> values;
    TF_RETURN_IF_ERROR(Read(ctx, "steps", &request->steps));
    TF_RETURN_IF_ERROR(Read(ctx, "weight_per_update", &request->weight));
    TF_RETURN_IF_ERROR(Read(ctx, "loss_scale", &request->loss_scale));
    TF_RETURN_IF_ERROR(Read(ctx, "iteration", &rule.step));
    TF_RETURN_IF_ERROR(Read(ctx, "learning_rate", &rule.learning_rate));
    TF_RETURN_IF_ERROR(Read(ctx, "hyperparameters", &values));
    if (rule.step < 0) {
      return BadArgument("iteration must be 0 or more, but is ", rule.step,
                         ".");
    }
    if (values.size() != (average_ ? 7 : 5)) {
      return BadArgument(
          "hyperparameters must be [beta_1, beta_2, epsilon, weight_decay, "
          "clip limit",
          average_ ? ", the average's momentum, updates between overwrites"
                   : "",
          "], but has ", values.size(), " entries.");
    }
    if (average_) request->averaging = Averaging{values[5], values[6]};
    rule.name = rule_;
    rule.step = Next(rule.step);
    rule.beta_1 = values[0];
    rule.beta_2 = values[1];
    rule.epsilon = values[2];
    rule.weight_decay = values[3];
    request->clip_limit = values[4];
    request->clip = clip_;
    request->skip_non_finite = skip_non_finite_;
    request->measure = measure_;
    request->lazy = lazy_;
    request->keep_slices = keep_slices_;
    return absl::OkStatus();
  }

  std::string rule_;
  Clip clip_ = Clip::kNone;
  std::vector<bool> decay_;
  bool skip_non_finite_ = false;
  bool flush_ = false;
  bool average_ = false;
  bool lazy_ = false;
  bool keep_slices_ = false;
};
TF_ACCUM_REGISTER("AccumulatorUpdate", UpdateKernel,
                  TF_ACCUM_MICRO_BATCH_ON_HOST.HostMemory("steps")
                      .HostMemory("weight_per_update")
                      .HostMemory("variables")
                      .HostMemory("slots")
                      .HostMemory("iteration")
                      .HostMemory("learning_rate")
                      .HostMemory("loss_scale")
                      .HostMemory("hyperparameters")
                      .HostMemory("outcome")
                      .HostMemory("window_squared_norm"));

absl::Status WriteTaken(tf::OpKernelContext* ctx, const TakeResult& result) {
  std::vector<int64_t> rows, row_counts, kinds;
  for (size_t i = 0; i < result.tensors.size(); ++i) {
    const Taken& taken = result.tensors[i];
    const tf::DataType dtype = ctx->expected_output_dtype(i);
    tf::Tensor tensor(dtype);
    if (taken.values) {
      tf::TensorShape shape;
      if (!tf::TensorShape::BuildTensorShape(taken.shape, &shape).ok()) {
        return absl::ResourceExhaustedError(
            Text("values[", i, "] would have shape ", Describe(taken.shape),
                 ", which no tensor can have."));
      }
      TF_RETURN_IF_ERROR(
          tensor.BitcastFrom(TfBuffer::TensorOf(taken.values), dtype, shape));
    }
    ctx->set_output(i, std::move(tensor));
    rows.insert(rows.end(), taken.rows.begin(), taken.rows.end());
    row_counts.push_back(static_cast<int64_t>(taken.rows.size()));
    kinds.push_back(static_cast<int64_t>(taken.kind));
  }
  TF_RETURN_IF_ERROR(Write(ctx, "rows", rows));
  TF_RETURN_IF_ERROR(Write(ctx, "row_counts", row_counts));
  TF_RETURN_IF_ERROR(Write(ctx, "held_kinds", kinds));
  TF_RETURN_IF_ERROR(Write(ctx, "count", result.counters.count));
  return Write(ctx, "total_weight", result.counters.weight);
}

template <typename Target>
class TakeKernel : public tf::AsyncOpKernel {
 public:
  explicit TakeKernel(tf::OpKernelConstruction* ctx) : AsyncOpKernel(ctx) {
    OP_REQUIRES_OK(ctx, ReadKinds(ctx, Kind::kAsHeld, &kinds_));
    OP_REQUIRES_OK(ctx, ctx->GetAttr("dtypes", &dtypes_));
  }

  void ComputeAsync(tf::OpKernelContext* ctx, DoneCallback done) override {
    std::shared_ptr<Accumulator> accumulator;
    auto waiter = std::make_shared<Waiter>();
    OP_REQUIRES_OK_ASYNC(ctx, FindAccumulator(ctx, &accumulator), done);
    OP_REQUIRES_OK_ASYNC(ctx, Prepare(ctx, *accumulator, waiter.get()), done);

    tf::CancellationManager* manager = ctx->cancellation_manager();
    const tf::CancellationToken token =
        manager ? manager->get_cancellation_token() : 0;
    waiter->receive = [ctx](const TakeResult& result) {
      return FromTensorFlow(WriteTaken(ctx, result));
    };
    waiter->done = [ctx, manager, token,
                    done = std::move(done)](const Status& status) {
      // The blocking kind would deadlock when called from the callback below.
      if (manager) manager->TryDeregisterCallback(token);
      ctx->SetStatus(ToTensorFlow(status));
      done();
    };
    const auto cancel = [accumulator, waiter] {
      accumulator->Cancel(waiter, Error(Code::kCancelled,
                                        "The take was cancelled. Nothing was "
                                        "taken."));
    };
    if (manager && !manager->RegisterCallback(token, cancel)) cancel();
    accumulator->Take(waiter);
  }

 private:
  absl::Status Prepare(tf::OpKernelContext* ctx, const Accumulator& accumulator,
                       Waiter* waiter) const {
    TF_RETURN_IF_ERROR(Read(ctx, "num_required", &waiter->num_required));
    TF_RETURN_IF_ERROR(Read(ctx, "timeout", &waiter->timeout));
    const std::vector<TensorSpec>& specs = accumulator.specs();
    if (dtypes_.size() != specs.size()) {
      return BadArgument("dtypes has ", dtypes_.size(),
                         " entries, but the accumulator holds ", specs.size(),
                         " tensors.");
    }
    for (size_t i = 0; i < specs.size(); ++i) {
      if (dtypes_[i] != ToTensorFlow(specs[i].dtype)) {
        return BadArgument(
            "dtypes[", i, "] is ", tf::DataTypeString(dtypes_[i]),
            ", but the accumulator holds ", NameOf(specs[i].dtype), ".");
      }
    }
    waiter->wanted = kinds_;
    waiter->device = std::make_unique<TfDevice<Target>>(ctx);
    return absl::OkStatus();
  }

  std::vector<Kind> kinds_;
  std::vector<tf::DataType> dtypes_;
};
TF_ACCUM_REGISTER("AccumulatorTake", TakeKernel,
                  HostMemory("handle")
                      .HostMemory("num_required")
                      .HostMemory("timeout")
                      .HostMemory("rows")
                      .HostMemory("row_counts")
                      .HostMemory("held_kinds")
                      .HostMemory("count")
                      .HostMemory("total_weight"));

}  // namespace
}  // namespace tf_accum
