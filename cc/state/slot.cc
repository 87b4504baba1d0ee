#include "cc/state/slot.h"

#include <algorithm>
#include <numeric>

namespace tf_accum {

const void* Slot::sums() const {
  if (kind_ == Kind::kDense) return dense_->data();
  return kind_ == Kind::kSparse && row_sums_ ? row_sums_->data() : nullptr;
}

int64_t Slot::size() const {
  if (kind_ == Kind::kNone) return 0;
  return kind_ == Kind::kDense ? Elements(shape_) : index_.size() * width();
}

Status Slot::Check(const Gradient& gradient) const {
  if (gradient.kind == Kind::kNone) return {};
  if (gradient.dtype != spec_.dtype) {
    return Invalid("Gradient ", spec_.label, " has dtype ",
                   NameOf(gradient.dtype), ", but the accumulator holds ",
                   NameOf(spec_.dtype), ".");
  }
  const Shape* expected = kind_ != Kind::kNone ? &shape_
                          : spec_.shape        ? &*spec_.shape
                                               : nullptr;
  PartialShape longer;
  if (spec_.is_prefix && kind_ == Kind::kNone && expected) {
    longer = spec_.ForRank(spec_.shape, gradient.shape.size());
    expected = &*longer;
  }
  if (gradient.kind == Kind::kSparse) return CheckSparse(gradient, expected);
  if (per_row_) {
    return Invalid("Gradient ", spec_.label,
                   " is dense, but ROW_MEAN takes only sparse gradients.");
  }
  if (expected && !Compatible(gradient.shape, *expected)) {
    return Invalid("Gradient ", spec_.label, " has shape ",
                   Describe(gradient.shape), ", but the accumulator expects ",
                   Describe(*expected), ".");
  }
  for (int64_t row : index_.rows()) {
    if (row >= gradient.shape[0]) {
      return Invalid("Gradient ", spec_.label, " has shape ",
                     Describe(gradient.shape),
                     ", but the window already holds row ", row, ".");
    }
  }
  return {};
}

Status Slot::CheckSparse(const Gradient& gradient,
                         const Shape* expected) const {
  const Shape& shape = gradient.shape;
  if (shape.empty() ||
      shape[0] != static_cast<int64_t>(gradient.indices.size())) {
    return Invalid("Gradient ", spec_.label, " has ", gradient.indices.size(),
                   " indices, but its values have shape ", Describe(shape),
                   "; expected one row for each index.");
  }
  if (expected && !Compatible(shape, *expected, 1)) {
    return Invalid("Gradient ", spec_.label, " has values of shape ",
                   Describe(shape), ", which are not rows of a ",
                   Describe(*expected), " tensor.");
  }
  int64_t limit = expected && (*expected)[0] >= 0 ? (*expected)[0] : kMaxInt64;
  if (gradient.dense_shape) {
    const Shape given = *spec_.ForRank(gradient.dense_shape, shape.size());
    if (!Compatible(given, shape, 1) || given[0] < -1 ||
        (expected && !Compatible(given, *expected))) {
      return Invalid("Gradient ", spec_.label, " has dense_shape ",
                     Describe(gradient.dense_shape),
                     ", but its values have shape ", Describe(shape),
                     " and the accumulator expects ",
                     expected ? Describe(*expected) : "any shape", ".");
    }
    if (given[0] >= 0) limit = given[0];
  }
  for (size_t i = 0; i < gradient.indices.size(); ++i) {
    const int64_t row = gradient.indices[i];
    if (row < 0 || row >= limit) {
      return Invalid("Gradient ", spec_.label, " has indices[", i, "] = ", row,
                     ", but rows must be in [0, ",
                     limit == kMaxInt64 ? "2^63 - 1" : Text(limit), ").");
    }
  }
  return {};
}

Status Slot::PlanAdd(Device& device, const Gradient& gradient, double weight,
                     AddPlan* plan) {
  if (gradient.kind == Kind::kNone) return {};
  shape_.reserve(gradient.shape.size());
  if (gradient.kind == Kind::kSparse) {
    return weight == 0 ? Status{} : PlanSparseAdd(device, gradient, plan);
  }
  if (kind_ == Kind::kDense) return {};
  const int64_t size = Elements(gradient.shape);
  // The caller may still hold the last result, so reuse its buffer only when we
  // are the sole owner.
  if (IsSoleOwner(dense_) && dense_->size() == size) return {};
  dense_.reset();
  return device.Allocate(sum_type(), size, &plan->buffer);
}

Status Slot::PlanSparseAdd(Device& device, const Gradient& gradient,
                           AddPlan* plan) {
  if (kind_ == Kind::kDense) {
    plan->groups = GroupByRow(gradient.indices);
    return {};
  }
  plan->first_new = index_.size();
  plan->pending = &index_;
  plan->groups = index_.Group(gradient.indices);
  const int64_t count = index_.size();
  if (per_row_ && static_cast<int64_t>(row_weights_.capacity()) < count) {
    row_weights_.reserve(2 * count);
  }
  const int64_t row_size = Elements(gradient.shape, 1);
  const int64_t held = row_sums_ ? row_sums_->size() : 0;
  if (Product(count, row_size) <= held) return {};
  int64_t capacity = std::max(Product(count, row_size), 2 * held);
  if (spec_.shape && (*spec_.shape)[0] >= 0) {
    capacity = std::min(capacity, Product((*spec_.shape)[0], row_size));
  }
  return device.Allocate(sum_type(), capacity, &plan->buffer);
}

void Slot::Add(Backend& backend, const Gradient& gradient, double weight,
               double scale, double* squared_norm, AddPlan& plan,
               DenseWork* work) {
  if (gradient.kind == Kind::kNone) return;
  if (gradient.kind == Kind::kSparse) {
    return AddSparse(backend, gradient, weight, scale, squared_norm, plan);
  }
  const bool first = kind_ == Kind::kNone;
  if (plan.buffer) dense_ = std::move(plan.buffer);
  if (kind_ == Kind::kSparse) {
    Scatter(backend, gradient.shape, sum_type(), dense_->data(), 1, nullptr);
    index_.Clear();
  }
  kind_ = Kind::kDense;
  shape_ = gradient.shape;
  if (weight != 0) {
    work->adds.push_back(
        {gradient.values, dense_->data(), dense_->size(), spec_.dtype, first});
  } else if (first) {
    work->divides.push_back(
        {nullptr, dense_->data(), dense_->size(), 1, sum_type()});
  }
}

void Slot::AddSparse(Backend& backend, const Gradient& gradient, double weight,
                     double scale, double* squared_norm, AddPlan& plan) {
  if (kind_ == Kind::kNone) {
    kind_ = Kind::kSparse;
    shape_ = gradient.shape;
    shape_[0] = spec_.shape ? (*spec_.shape)[0] : -1;
  }
  const RowGroups& groups = plan.groups;
  plan.pending = nullptr;
  if (groups.targets.empty()) return;
  int64_t sum_rows = shape_[0];
  if (kind_ == Kind::kSparse) {
    if (plan.buffer) {
      backend.Divide({{sums(), plan.buffer->data(), plan.first_new * width(), 1,
                       sum_type()}});
      row_sums_ = std::move(plan.buffer);
    }
    sum_rows = index_.size();
    if (per_row_) {
      row_weights_.resize(sum_rows);
      for (int64_t target : groups.targets) row_weights_[target] += weight;
    }
  }
  backend.AddRows(
      {gradient.values, const_cast<void*>(sums()), groups.targets.data(),
       groups.starts.data(), groups.sources.data(),
       static_cast<int64_t>(groups.targets.size()), width(), plan.first_new,
       gradient.shape[0], sum_rows, spec_.dtype},
      scale, squared_norm);
}

void Slot::Scatter(Backend& backend, const Shape& shape, DType dtype, void* out,
                   double divisor, const double* divisors) const {
  backend.Divide({{nullptr, out, Elements(shape), 1, dtype}});
  backend.MoveRows({sums(), out, index_.rows().data(), nullptr, divisors,
                    divisor, index_.size(), width(), index_.size(), shape[0],
                    dtype});
}

Status Slot::PlanTake(Device& device, Kind wanted, TakePlan* plan,
                      Taken* taken) {
  taken->kind = kind_;
  if (wanted == Kind::kAsHeld) wanted = kind_;
  if (wanted == Kind::kNone) {
    taken->shape = {0};
    if (kind_ == Kind::kNone) return {};
    return Error(Code::kFailedPrecondition, "The window holds gradient ",
                 spec_.label,
                 ", but this take was traced when that gradient had only ever "
                 "been None. Trace the take again.");
  }
  plan->sparse = wanted == Kind::kSparse;
  const PartialShape shape = kind_ == Kind::kNone ? spec_.shape : shape_;
  if (!shape || !KnownFrom(*shape, plan->sparse ? 1 : 0)) {
    return Error(Code::kFailedPrecondition, "Gradient ", spec_.label,
                 " cannot be taken as ", plan->sparse ? "rows" : "a tensor",
                 ", because its shape is ", Describe(shape), ".");
  }
  taken->shape = *shape;
  if (plan->sparse && kind_ == Kind::kDense) {
    taken->rows.resize(shape_[0]);
    std::iota(taken->rows.begin(), taken->rows.end(), 0);
  } else if (plan->sparse) {
    SortRows(index_.rows(), &taken->rows, &plan->positions);
    taken->shape[0] = index_.size();
    if (per_row_) {
      for (int64_t i : plan->positions) {
        plan->divisors.push_back(row_weights_[i]);
      }
    }
  }
  if (kind_ == Kind::kDense && spec_.dtype == sum_type()) {
    taken->values = dense_;
    return {};
  }
  return device.Allocate(spec_.dtype, Elements(taken->shape), &taken->values);
}

void Slot::Take(Backend& backend, double divisor, const TakePlan& plan,
                const Taken& taken, DenseWork* work) {
  if (!taken.values) return;
  void* out = taken.values->data();
  if (kind_ != Kind::kSparse) {
    if (taken.values == dense_ && divisor == 1) return;
    work->divides.push_back(
        {sums(), out, taken.values->size(), divisor, spec_.dtype});
  } else if (plan.sparse) {
    backend.MoveRows({sums(), out, nullptr, plan.positions.data(),
                      per_row_ ? plan.divisors.data() : nullptr, divisor,
                      index_.size(), width(), index_.size(), index_.size(),
                      spec_.dtype});
  } else {
    Scatter(backend, shape_, spec_.dtype, out, divisor,
            per_row_ ? row_weights_.data() : nullptr);
  }
}

Status Slot::Load(Device& device, Kind kind, Shape shape, const int64_t* rows,
                  const double* row_weights, int64_t num_rows, const void* sums,
                  DenseWork* work) {
  if (kind == Kind::kNone) return {};
  kind_ = kind;
  shape_ = std::move(shape);
  index_.Reserve(num_rows);
  for (int64_t i = 0; i < num_rows; ++i) {
    const bool in_range =
        rows[i] >= 0 && (shape_[0] < 0 || rows[i] < shape_[0]);
    if (!in_range || index_.Insert(rows[i]) != i) {
      return Invalid("The stored window is damaged: row ", rows[i],
                     " of tensor ", spec_.label,
                     " is repeated or out of range.");
    }
  }
  if (per_row_) row_weights_.assign(row_weights, row_weights + num_rows);
  BufferPtr& buffer = kind == Kind::kDense ? dense_ : row_sums_;
  TF_ACCUM_TRY(device.Allocate(sum_type(), size(), &buffer));
  work->divides.push_back({sums, buffer->data(), size(), 1, sum_type()});
  return {};
}

void Slot::Clear() {
  // Keep only what a window like this one would use again.
  if (kind_ == Kind::kSparse) dense_.reset();
  if (row_sums_ && (kind_ != Kind::kSparse || row_sums_->size() > 8 * size())) {
    row_sums_.reset();
  }
  kind_ = Kind::kNone;
  index_.Clear();
  row_weights_.clear();
}

}  // namespace tf_accum
