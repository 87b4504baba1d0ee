#include "cc/state/window.h"

#include <utility>

namespace tf_accum {
namespace {

// Sums are float32, which a factor outside this range would turn into zeros or
// infinities.
bool InRange(double factor) { return factor >= 1e-30 && factor <= 1e30; }

}  // namespace

Window::Window(const std::vector<TensorSpec>& specs, Reduction reduction)
    : reduction_(reduction) {
  for (const TensorSpec& spec : specs) {
    slots_.emplace_back(spec, reduction == Reduction::kRowMean);
  }
}

double Window::divisor() const {
  const bool mean = reduction_ == Reduction::kMean && counters_.weight > 0;
  return mean ? counters_.weight : 1;
}

Status Window::Check(const MicroBatch& batch) const {
  if (batch.weight != 0 && !InRange(batch.weight)) {
    return Invalid(
        "weight must be finite and not negative (0, or from 1e-30 to 1e30), "
        "but is ",
        batch.weight, ".");
  }
  if (batch.weight != 0 && !InRange(batch.weight * batch.scale)) {
    return Invalid("weight * scale must be from 1e-30 to 1e30, but scale is ",
                   batch.scale, ".");
  }
  if (batch.gradients.size() != slots_.size()) {
    return Invalid("Got ", batch.gradients.size(),
                   " gradients, but the accumulator holds ", slots_.size(),
                   ".");
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    TF_ACCUM_TRY(slots_[i].Check(batch.gradients[i]));
  }
  return {};
}

Status Window::Add(Device& device, const MicroBatch& batch,
                   const std::vector<bool>& skip) {
  std::vector<Slot::AddPlan> plans(slots_.size());
  DenseWork work;
  work.adds.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!skip.empty() && skip[i]) continue;
    TF_ACCUM_TRY(
        slots_[i].PlanAdd(device, batch.gradients[i], batch.weight, &plans[i]));
  }

  Backend& backend = device.backend();
  const double scale = batch.weight * batch.scale;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!skip.empty() && skip[i]) continue;
    slots_[i].Add(backend, batch.gradients[i], batch.weight, scale,
                  batch.squared_norm, plans[i], &work);
  }
  backend.Divide(work.divides);
  backend.Add(work.adds, scale, batch.squared_norm);
  counters_.count = Next(counters_.count);
  counters_.weight += batch.weight;
  return device.status();
}

Status Window::Take(Device& device, const std::vector<Kind>& wanted,
                    TakeResult* result) {
  std::vector<Slot::TakePlan> plans(slots_.size());
  result->tensors.resize(slots_.size());
  DenseWork work;
  work.divides.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    TF_ACCUM_TRY(
        slots_[i].PlanTake(device, wanted[i], &plans[i], &result->tensors[i]));
  }

  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].Take(device.backend(), divisor(), plans[i], result->tensors[i],
                   &work);
  }
  device.backend().Divide(work.divides);
  result->counters = counters_;
  Advance();
  return device.status();
}

void Window::Advance() {
  for (Slot& slot : slots_) slot.Clear();
  counters_.count = 0;
  counters_.weight = 0;
  counters_.global_step = Next(counters_.global_step);
}

void Window::Replace(std::vector<Slot> slots, const Counters& counters) {
  slots_ = std::move(slots);
  counters_ = counters;
}

}  // namespace tf_accum
