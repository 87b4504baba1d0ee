// The ops and their shape functions. docs/ops.md says what each one does.

#include <initializer_list>
#include <string>
#include <vector>

#include "cc/rules/rules.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_accum {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;
using Names = std::initializer_list<const char*>;

// A shape function for an op whose named inputs are scalars. Its outputs are
// scalars too, but for the named vectors and those of any shape.
auto Shapes(Names scalar_inputs, Names vectors = {}, Names unknown = {}) {
  using List = std::vector<const char*>;
  return [scalar_inputs = List(scalar_inputs), vectors = List(vectors),
          unknown = List(unknown)](InferenceContext* c) -> absl::Status {
    for (const char* name : scalar_inputs) {
      std::vector<ShapeHandle> shapes;
      TF_RETURN_IF_ERROR(c->input(name, &shapes));
      if (c->RankKnown(shapes[0]) && c->Rank(shapes[0]) != 0) {
        return absl::InvalidArgumentError(
            absl::StrCat(name, " must be a scalar (rank 0), but has shape ",
                         c->DebugString(shapes[0]), "."));
      }
    }
    for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
    for (const char* name : vectors) {
      TF_RETURN_IF_ERROR(c->set_output(name, {c->UnknownShapeOfRank(1)}));
    }
    for (const char* name : unknown) {
      std::vector<ShapeHandle> shapes;
      TF_RETURN_IF_ERROR(c->output(name, &shapes));
      for (ShapeHandle& shape : shapes) shape = c->UnknownShape();
      TF_RETURN_IF_ERROR(c->set_output(name, shapes));
    }
    return absl::OkStatus();
  };
}

REGISTER_OP("TfAccum>ConditionalAccumulator")
    .Output("handle: resource")
    .Attr("dtypes: list(type) >= 0")
    .Attr("shapes: list(shape) >= 0")
    .Attr("reduction: {'MEAN', 'SUM', 'ROW_MEAN'} = 'MEAN'")
    .Attr("labels: list(string) = []")
    .Attr("container: string = ''")
    .Attr("shared_name: string = ''")
    .Attr("owner: {'handle', 'node'} = 'handle'")
    .Attr("shapes_are_prefixes: bool = false")
    .SetIsStateful()
    .SetShapeFn(Shapes({}));

#define TF_ACCUM_MICRO_BATCH                       \
  Input("weight: double")                          \
      .Input("scale: double")                      \
      .Input("values: Tvalues")                    \
      .Input("indices: Tindices")                  \
      .Input("dense_shapes: Tshapes")              \
      .Attr("kinds: list(int) >= 0")               \
      .Attr("Tvalues: list(type) >= 0")            \
      .Attr("Tindices: list({int32, int64}) >= 0") \
      .Attr("Tshapes: list({int32, int64}) >= 0")  \
      .Attr("measure: bool = false")

REGISTER_OP("TfAccum>AccumulatorApply")
    .Input("handle: resource")
    .Input("local_step: int64")
    .TF_ACCUM_MICRO_BATCH.Output("accepted: bool")
    .Output("count: int64")
    .Output("total_weight: double")
    .Output("squared_norm: double")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "local_step", "weight", "scale"}));

std::string RuleAttribute() {
  std::string names;
  for (std::string_view name : rules::Names()) {
    names.append(names.empty() ? "'" : ", '").append(name).append("'");
  }
  return "rule: {" + names + "}";
}

REGISTER_OP("TfAccum>AccumulatorUpdate")
    .Input("handle: resource")
    .TF_ACCUM_MICRO_BATCH.Input("steps: int64")
    .Input("weight_per_update: double")
    .Input("variables: N * resource")
    .Input("slots: M * resource")
    .Input("iteration: int64")
    .Input("learning_rate: double")
    .Input("loss_scale: double")
    .Input("hyperparameters: double")
    .Output("outcome: int64")
    .Output("count: int64")
    .Output("total_weight: double")
    .Output("squared_norm: double")
    .Output("window_squared_norm: double")
    .Attr("N: int >= 0")
    .Attr("M: int >= 0")
    .Attr(RuleAttribute())
    .Attr("decay: list(bool) >= 0")
    .Attr("clip: {'none', 'value', 'norm', 'global_norm'} = 'none'")
    .Attr("skip_non_finite: bool = false")
    .Attr("flush: bool = false")
    .Attr("average: bool = false")
    .Attr("lazy: bool = false")
    .Attr("keep_slices: bool = false")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "weight", "scale", "steps",
                        "weight_per_update", "iteration", "learning_rate",
                        "loss_scale"}));

REGISTER_OP("TfAccum>AccumulatorTake")
    .Input("handle: resource")
    .Input("num_required: int64")
    .Input("timeout: double")
    .Output("values: dtypes")
    .Output("rows: int64")
    .Output("row_counts: int64")
    .Output("held_kinds: int64")
    .Output("count: int64")
    .Output("total_weight: double")
    .Attr("dtypes: list(type) >= 1")
    .Attr("kinds: list(int)")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "num_required", "timeout"},
                       {"rows", "row_counts", "held_kinds"}, {"values"}));

REGISTER_OP("TfAccum>AccumulatorSetGlobalStep")
    .Input("handle: resource")
    .Input("new_global_step: int64")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "new_global_step"}));

REGISTER_OP("TfAccum>AccumulatorNumAccumulated")
    .Input("handle: resource")
    .Output("num_accumulated: int32")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle"}));

REGISTER_OP("TfAccum>AccumulatorCounters")
    .Input("handle: resource")
    .Output("count: int64")
    .Output("dropped: int64")
    .Output("global_step: int64")
    .Output("total_weight: double")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle"}));

REGISTER_OP("TfAccum>AccumulatorAdmit")
    .Input("handle: resource")
    .Input("local_step: int64")
    .Input("gradient_id: int64")
    .Input("capacity: int64")
    .Output("verdict: int64")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "local_step", "gradient_id", "capacity"}));

REGISTER_OP("TfAccum>AccumulatorClose")
    .Input("handle: resource")
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle"}));

#define TF_ACCUM_STORED_WINDOW(Argument) \
  Argument("format_version: int64")      \
      .Argument("count: int64")          \
      .Argument("dropped: int64")        \
      .Argument("global_step: int64")    \
      .Argument("total_weight: double")  \
      .Argument("dtypes: int64")         \
      .Argument("ranks: int64")          \
      .Argument("dims: int64")           \
      .Argument("kinds: int64")          \
      .Argument("row_counts: int64")     \
      .Argument("rows: int64")           \
      .Argument("row_weights: double")   \
      .Argument("sums32: float")         \
      .Argument("sums64: double")

REGISTER_OP("TfAccum>AccumulatorExport")
    .Input("handle: resource")
    .TF_ACCUM_STORED_WINDOW(Output)
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle"},
                       {"dtypes", "ranks", "dims", "kinds", "row_counts",
                        "rows", "row_weights", "sums32", "sums64"}));

REGISTER_OP("TfAccum>AccumulatorImport")
    .Input("handle: resource")
    .TF_ACCUM_STORED_WINDOW(Input)
    .SetIsStateful()
    .SetShapeFn(Shapes({"handle", "format_version", "count", "dropped",
                        "global_step", "total_weight"}));

REGISTER_OP("TfAccum>CpuInstructionSet")
    .Output("current: string")
    .Output("available: string")
    .Attr("use: string = ''")
    .SetIsStateful()
    .SetShapeFn(Shapes({}, {"available"}));

}  // namespace
}  // namespace tf_accum
