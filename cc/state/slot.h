// One tensor's part of a window: nothing yet, a dense sum, or sums of some
// rows.
//
// A Slot owns its buffers and keeps them from one window to the next. It is not
// thread-safe. Changes come in two phases, so that a window can refuse a whole
// micro-batch: Plan* does all that can fail and changes nothing that
// outlasts its plan, and the matching second phase cannot fail.

#ifndef TF_ACCUM_CC_STATE_SLOT_H_
#define TF_ACCUM_CC_STATE_SLOT_H_

#include <string>
#include <utility>
#include <vector>

#include "cc/state/device.h"
#include "cc/state/row_index.h"
#include "cc/state/shape.h"

namespace tf_accum {

// The first three numbers are part of the stored format.
enum class Kind { kNone = 0, kDense = 1, kSparse = 2, kAsHeld = 3 };

struct TensorSpec {
  DType dtype;
  PartialShape shape;
  std::string label;  // How errors name it, such as "3 (dense/kernel)".
  // Whether `shape`, and a gradient's dense_shape, give only the first sizes.
  bool is_prefix = false;

  // What such a shape asks of a tensor of `rank`.
  PartialShape ForRank(PartialShape given, size_t rank) const {
    if (is_prefix && given && given->size() < rank) given->resize(rank, -1);
    return given;
  }
};

// One tensor of a micro-batch. It borrows `values`, which is device memory.
struct Gradient {
  Kind kind = Kind::kNone;
  DType dtype = DType::kFloat32;
  Shape shape;  // Of `values`.
  const void* values = nullptr;
  std::vector<int64_t> indices;  // If sparse.
  PartialShape dense_shape;      // If sparse, and the caller gave one.
};

// One tensor of a take's result. `values` may be the slot's own dense buffer.
struct Taken {
  Kind kind = Kind::kNone;  // What the slot held.
  Shape shape;              // Of `values`.
  BufferPtr values;
  std::vector<int64_t> rows;  // If the result is sparse.
};

// Dense work from all slots, gathered so that it takes one pass.
struct DenseWork {
  std::vector<AddJob> adds;
  std::vector<DivideJob> divides;
};

class Slot {
 public:
  struct AddPlan {
    BufferPtr buffer;  // A new buffer to move to, if one is needed.
    RowGroups groups;
    // Grouping puts the new rows, from `first_new` on, into the slot's index.
    // Unless they are then added, they leave it when the plan goes.
    RowIndex* pending = nullptr;
    int64_t first_new = kMaxInt64;

    AddPlan() = default;
    AddPlan(const AddPlan&) = delete;
    ~AddPlan() {
      if (pending) pending->Truncate(first_new);
    }
  };

  struct TakePlan {
    bool sparse = false;
    std::vector<int64_t> positions;
    std::vector<double> divisors;
  };

  // `per_row` keeps each row's own weight.
  Slot(TensorSpec spec, bool per_row)
      : spec_(std::move(spec)), per_row_(per_row) {}

  const TensorSpec& spec() const { return spec_; }
  Kind kind() const { return kind_; }
  // Unless kind() is kNone. The first size may be unknown while it is sparse.
  const Shape& shape() const { return shape_; }
  int64_t width() const { return Elements(shape_, 1); }
  const RowIndex& index() const { return index_; }
  const std::vector<double>& row_weights() const { return row_weights_; }
  // The sums: dense, or one row for each of index().rows(). Null if none.
  const void* sums() const;
  int64_t size() const;

  Status Check(const Gradient& gradient) const;

  // `gradient` has passed Check. A weight of 0 counts its kind but adds
  // nothing.
  Status PlanAdd(Device& device, const Gradient& gradient, double weight,
                 AddPlan* plan);
  void Add(Backend& backend, const Gradient& gradient, double weight,
           double scale, double* squared_norm, AddPlan& plan, DenseWork* work);

  Status PlanTake(Device& device, Kind wanted, TakePlan* plan, Taken* taken);
  void Take(Backend& backend, double divisor, const TakePlan& plan,
            const Taken& taken, DenseWork* work);

  // Fills an empty slot from stored state. `sums` is copied by `work`.
  Status Load(Device& device, Kind kind, Shape shape, const int64_t* rows,
              const double* row_weights, int64_t num_rows, const void* sums,
              DenseWork* work);

  void Clear();

 private:
  DType sum_type() const { return SumType(spec_.dtype); }
  Status CheckSparse(const Gradient& gradient, const Shape* expected) const;
  Status PlanSparseAdd(Device& device, const Gradient& gradient, AddPlan* plan);
  void AddSparse(Backend& backend, const Gradient& gradient, double weight,
                 double scale, double* squared_norm, AddPlan& plan);
  // Writes the rows into `out`, a dense tensor of `shape`, and zeros the rest.
  void Scatter(Backend& backend, const Shape& shape, DType dtype, void* out,
               double divisor, const double* divisors) const;

  TensorSpec spec_;
  bool per_row_;
  Kind kind_ = Kind::kNone;
  Shape shape_;
  BufferPtr dense_;
  BufferPtr row_sums_;
  RowIndex index_;
  std::vector<double> row_weights_;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_SLOT_H_
