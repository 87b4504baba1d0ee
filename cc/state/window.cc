#include "cc/state/window.h"

#include <algorithm>
#include <cmath>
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
  if (batch.weight != 0 && !InRange(std::abs(batch.weight * batch.scale))) {
    return Invalid(
        "weight * scale must be from 1e-30 to 1e30 in size, but weight is ",
        batch.weight, " and scale is ", batch.scale, ".");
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

  return Commit(device, [&] {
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
  });
}

Status Window::Take(Device& device, const std::vector<Kind>& wanted,
                    const Receiver& receive) {
  std::vector<Slot::TakePlan> plans(slots_.size());
  TakeResult result{std::vector<Taken>(slots_.size()), counters_};
  DenseWork work;
  work.divides.reserve(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    TF_ACCUM_TRY(
        slots_[i].PlanTake(device, wanted[i], &plans[i], &result.tensors[i]));
  }
  TF_ACCUM_TRY(receive(result));

  return Commit(device, [&] {
    for (size_t i = 0; i < slots_.size(); ++i) {
      slots_[i].Take(device.backend(), divisor(), plans[i], result.tensors[i],
                     &work);
    }
    device.backend().Divide(work.divides);
    Advance();
  });
}

void Window::Advance() {
  Empty();
  counters_.global_step = Next(counters_.global_step);
}

Status Window::Abandon(int64_t lost, const char* cause) {
  Empty();
  counters_.dropped += std::min(lost, kMaxInt64 - counters_.dropped);
  return Error(Code::kInternal, cause, " The window's ", lost,
               " micro-batches were dropped.");
}

void Window::Empty() {
  for (Slot& slot : slots_) slot.Clear();
  counters_.count = 0;
  counters_.weight = 0;
}

void Window::Replace(std::vector<Slot> slots, const Counters& counters) {
  slots_ = std::move(slots);
  counters_ = counters;
}

}  // namespace tf_accum
