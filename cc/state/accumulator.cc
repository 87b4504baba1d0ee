#include "cc/state/accumulator.h"

#include <system_error>
#include <utility>

namespace tf_accum {
namespace {

// Longer timeouts would overflow the clock, and nobody will see them end.
constexpr double kForever = 1e9;

Status TimedOut(int64_t num_required, double timeout) {
  return Error(Code::kDeadlineExceeded, "The take of ", num_required,
               " gradients timed out after ", timeout,
               " seconds. Nothing was taken.");
}

}  // namespace

void Waiter::End(const Status& status) {
  if (alarm_) Timer::Global().Cancel(*alarm_);
  device.reset();
  std::exchange(done, nullptr)(status);
}

template <typename F>
Status Accumulator::Change(F&& change) {
  Status status;
  Queue finished;
  {
    std::lock_guard<std::mutex> lock(mutex_);
    status = CatchingExhaustion(change);
    ServeLocked();
    finished.swap(finished_);
  }
  for (const std::shared_ptr<Waiter>& waiter : finished) {
    waiter->End(waiter->status_);
  }
  return status;
}

void Accumulator::ServeLocked() {
  while (!waiting_.empty()) {
    Waiter& waiter = *waiting_.front();
    const int64_t count = window_.counters().count;
    if (count < waiter.num_required && !closed_) return;
    if (count == 0) {
      FinishLocked(waiter, Error(Code::kOutOfRange,
                                 "The accumulator is closed and empty."));
      continue;
    }
    const Status status = CatchingExhaustion([&] {
      return window_.Take(*waiter.device, waiter.wanted, waiter.receive);
    });
    FinishLocked(waiter, Adding(status, "Nothing was taken."));
  }
}

void Accumulator::FinishLocked(Waiter& waiter, Status status) {
  waiter.finished_ = true;
  waiter.status_ = std::move(status);
  if (waiter.place_) {
    finished_.splice(finished_.end(), waiting_, *waiter.place_);
  }
}

Status Accumulator::SetAlarmLocked(const std::shared_ptr<Waiter>& waiter) {
  const Status late = TimedOut(waiter->num_required, waiter->timeout);
  if (waiter->timeout == 0) {
    FinishLocked(*waiter, late);
    return {};
  }
  try {
    waiter->alarm_ = Timer::Global().After(
        waiter->timeout, [self = shared_from_this(), waiter, late] {
          self->Cancel(waiter, late);
        });
  } catch (const std::system_error& error) {
    return Error(
        Code::kResourceExhausted,
        "Cannot start the thread that watches timeouts: ", error.what(), ".");
  }
  return {};
}

Status Accumulator::CheckOpenLocked() const {
  return closed_ ? Error(Code::kCancelled, "The accumulator is closed.")
                 : Status{};
}

Status Accumulator::CheckTake(const Waiter& waiter) const {
  if (waiter.num_required < 1) {
    return Invalid("num_required must be at least 1, but is ",
                   waiter.num_required, ".");
  }
  if (!(waiter.timeout >= 0)) {
    return Invalid("timeout must be 0 or more seconds, but is ", waiter.timeout,
                   ".");
  }
  if (waiter.wanted.size() != specs_.size()) {
    return Invalid("kinds has ", waiter.wanted.size(),
                   " entries, but the accumulator holds ", specs_.size(),
                   " tensors.");
  }
  return {};
}

Counters Accumulator::counters() {
  std::lock_guard<std::mutex> lock(mutex_);
  return window_.counters();
}

void Accumulator::SetGlobalStep(int64_t step) {
  std::lock_guard<std::mutex> lock(mutex_);
  window_.set_global_step(step);
}

Status Accumulator::Apply(Device& device, const MicroBatch& batch,
                          bool* accepted, Counters* counters) {
  const Status status = Change([&]() -> Status {
    TF_ACCUM_TRY(CheckOpenLocked());
    TF_ACCUM_TRY(window_.Check(batch));
    *accepted = batch.local_step >= window_.counters().global_step;
    if (*accepted) {
      TF_ACCUM_TRY(window_.Add(device, batch));
    } else {
      window_.CountDropped();
    }
    *counters = window_.counters();
    return {};
  });
  return Adding(status, "Nothing was accumulated.");
}

Status Accumulator::Update(Device& device, const UpdateRequest& request,
                           UpdateResult* result) {
  const Status status = Change([&]() -> Status {
    if (request.batch) TF_ACCUM_TRY(CheckOpenLocked());
    return AddAndUpdate(device, request, &window_, result);
  });
  return Adding(status, "Nothing was accumulated.");
}

void Accumulator::Take(const std::shared_ptr<Waiter>& waiter) {
  const Status failure = Change([&]() -> Status {
    waiter->place_ = waiting_.insert(waiting_.end(), waiter);
    const Status refusal =
        waiter->finished_ ? waiter->status_ : CheckTake(*waiter);
    if (!refusal.ok()) FinishLocked(*waiter, refusal);
    ServeLocked();
    if (waiter->finished_ || waiter->timeout >= kForever) return {};
    return SetAlarmLocked(waiter);
  });
  if (failure.ok()) return;
  // Left alone, a take with no place in the queue or no alarm would never end.
  const Status status = Adding(failure, "Nothing was taken.");
  waiter->place_ ? Cancel(waiter, status) : waiter->End(status);
}

void Accumulator::Cancel(const std::shared_ptr<Waiter>& waiter, Status status) {
  (void)Change([&]() -> Status {
    if (!waiter->finished_) FinishLocked(*waiter, std::move(status));
    return {};
  });
}

void Accumulator::Close() {
  (void)Change([&]() -> Status {
    closed_ = true;
    return {};
  });
}

Admission Accumulator::Admit(int64_t local_step, int64_t id, int64_t capacity) {
  std::lock_guard<std::mutex> lock(mutex_);
  const int64_t step = window_.counters().global_step;
  if (std::exchange(admitted_step_, step) != step) admitted_.clear();
  if (admitted_.count(id)) return Admission::kRepeated;
  if (closed_ || local_step < step ||
      static_cast<int64_t>(admitted_.size()) >= capacity) {
    window_.CountDropped();
    return Admission::kLate;
  }
  admitted_.insert(id);
  return Admission::kAdmitted;
}

Status Accumulator::Export(Device& device, SnapshotHeader* header,
                           BufferPtr* sums32, BufferPtr* sums64) {
  return Change([&] {
    return tf_accum::Export(device, window_, header, sums32, sums64);
  });
}

Status Accumulator::Import(Device& device, const SnapshotHeader& header,
                           Span sums32, Span sums64) {
  const Status status = Change([&]() -> Status {
    TF_ACCUM_TRY(tf_accum::Import(device, header, sums32, sums64, &window_));
    // They went with the old window, and would keep the new one from filling.
    admitted_.clear();
    return {};
  });
  return Adding(status, "The live window is unchanged.");
}

}  // namespace tf_accum
