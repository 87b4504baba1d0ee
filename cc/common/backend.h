// What a device must be able to compute, as lists of jobs on raw pointers.
//
// The caller owns all memory. Element pointers are in device memory and are
// aligned only to their element. Pointers marked "host" are in host memory and
// stay valid only until the call returns. Jobs of one call never write to the
// same element, and any job may be empty. Calls take effect in order, but a
// GPU's may return before the work is done. One thread uses a Backend at a
// time.

#ifndef TF_ACCUM_CC_COMMON_BACKEND_H_
#define TF_ACCUM_CC_COMMON_BACKEND_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cc/common/dtype.h"

namespace tf_accum {

// sum = (first ? 0 : sum) + scale * grad. `grad` has `dtype`, and `sum` has
// SumType(dtype).
struct AddJob {
  const void* grad;
  void* sum;
  int64_t size;
  DType dtype;
  bool first;
};

// out = sum / divisor, or zeros if `sum` is null. `out` has `dtype`, and may be
// the same memory as `sum`.
struct DivideJob {
  const void* sum;
  void* out;
  int64_t size;
  double divisor;
  DType dtype;
};

// For each group g, and in order each i in [starts[g], starts[g + 1]):
//   sum[targets[g], :] += scale * grad[sources[i], :]
// Targets are distinct. Those from `first_new` on start from zero.
struct AddRowsJob {
  const void* grad;
  void* sum;
  const int64_t* targets;  // host, [groups]
  const int64_t* starts;   // host, [groups + 1]
  const int64_t* sources;  // host, [starts[groups]]
  int64_t groups;
  int64_t width;
  int64_t first_new;
  int64_t grad_rows;  // Every source is below this,
  int64_t sum_rows;   // and every target below this.
  DType dtype;
};

// For each i: out[targets[i], :] = sum[sources[i], :] / divisor.
// A null `targets` or `sources` stands for 0, 1, 2, ... `out` has `dtype`.
struct MoveRowsJob {
  const void* sum;
  void* out;
  const int64_t* targets;  // host, [rows], distinct
  const int64_t* sources;  // host, [rows]
  const double* divisors;  // host, [rows]; if null, `divisor` serves all
  double divisor;
  int64_t rows;
  int64_t width;
  int64_t sum_rows;  // Every source is below this,
  int64_t out_rows;  // and every target below this.
  DType dtype;
};

// A window's total that is never stored: sum + scale * grad, where a null
// pointer stands for zeros. `dtype` is float32 or float64.
struct Total {
  const void* sum;
  const void* grad;
  int64_t size;
  DType dtype;
};

// One optimizer step. Each rule says what its betas mean.
struct UpdateRule {
  std::string_view name;  // One of those in cc/rules/rules.h.
  double learning_rate;
  double weight_decay;
  double beta_1;
  double beta_2;
  double epsilon;
  double clip_value;  // Infinity for none.
  int64_t step;       // Counts from 1.
  double scale;       // See Total.
  double divisor;     // gradient = total / divisor * factor, then clipped.
};

enum class Layout : uint8_t {
  // `total` and the variable have the same `size` elements.
  kDense,
  // Group i of the total is for the variable's rows[i]. Other rows are left
  // alone. `size` is num_rows * width.
  kListedRows,
  // Every row is updated, and `size` is the variable's. `rows` ascend; group
  // positions[i] of the total is for rows[i], and the rest get zeros.
  kAllRows,
};

constexpr int kMaxSlots = 3;

// `variable` and the slots that the rule has are of total.dtype. The other
// slots are null.
//
// Unless the layout is dense, the total is a matrix of slices, each `width`
// long. Group g is slice g if `starts` is null, and otherwise the slices
// sources[starts[g]] ... sources[starts[g + 1] - 1]. Those are clipped one by
// one and then added up, and so are their squares unless `squares_sum`.
struct UpdateJob {
  Total total;
  void* variable;
  std::array<void*, kMaxSlots> slots;
  int64_t size;
  double factor;
  bool decay;
  Layout layout;
  const int64_t* rows;       // host, [num_rows], distinct
  const int64_t* positions;  // host, [num_rows]
  int64_t num_rows;
  int64_t width;
  int64_t variable_rows;   // Every row is below this.
  const int64_t* starts;   // host, [num_rows + 1]
  const int64_t* sources;  // host, [starts[num_rows]]
  bool squares_sum;        // Whether the rule gets the square of a group's sum.
};

// average = momentum * average + (1 - momentum) * variable. Both have `dtype`,
// which is float32 or float64.
struct AverageJob {
  void* variable;
  void* average;
  int64_t size;
  DType dtype;
};

// Sums of squares are formed in float64 in a fixed order, so they repeat
// exactly, and for float32 are finite exactly when every element is.
class Backend {
 public:
  virtual ~Backend() = default;

  // Unless it is null, adds the sum of all grad^2 to `*squared_norm`, which is
  // in device memory.
  virtual void Add(const std::vector<AddJob>& jobs, double scale,
                   double* squared_norm) = 0;
  virtual void Divide(const std::vector<DivideJob>& jobs) = 0;
  // Likewise for `squared_norm`, which sees each group's own total.
  virtual void AddRows(const AddRowsJob& job, double scale,
                       double* squared_norm) = 0;
  virtual void MoveRows(const MoveRowsJob& job) = 0;
  // The sum of squares of each total. Waits for the device.
  virtual std::vector<double> SquaredNorms(const std::vector<Total>& totals,
                                           double scale) = 0;
  virtual void Update(const std::vector<UpdateJob>& jobs,
                      const UpdateRule& rule) = 0;
  // With `overwrite`, each variable then takes its average's value.
  virtual void Average(const std::vector<AverageJob>& jobs, double momentum,
                       bool overwrite) = 0;

  // The first failure of the device, or empty. Calls after one do nothing.
  virtual std::string error() const { return {}; }
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_BACKEND_H_
