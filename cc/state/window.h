// The sums and counters of one window, over any number of tensors.
//
// A Window is not thread-safe; Accumulator holds the lock. A method that
// returns an error has changed nothing, unless the error is kInternal: the
// device itself failed, or see Commit.

#ifndef TF_ACCUM_CC_STATE_WINDOW_H_
#define TF_ACCUM_CC_STATE_WINDOW_H_

#include <functional>
#include <vector>

#include "cc/state/slot.h"

namespace tf_accum {

enum class Reduction { kMean, kSum, kRowMean };

inline const char* NameOf(Reduction reduction) {
  static constexpr const char* kNames[] = {"MEAN", "SUM", "ROW_MEAN"};
  return kNames[static_cast<int>(reduction)];
}

// Adds weight * scale * gradient to the sums, and weight to the window's.
struct MicroBatch {
  std::vector<Gradient> gradients;
  double weight = 1;
  double scale = 1;
  int64_t local_step = kMaxInt64;
  // If not null, device memory that gets the gradients' squared norm added.
  double* squared_norm = nullptr;
};

struct Counters {
  int64_t count = 0;
  int64_t dropped = 0;
  int64_t global_step = 0;
  double weight = 0;
};

// Counts on, and sticks at the largest value rather than overflow.
inline int64_t Next(int64_t n) { return n == kMaxInt64 ? n : n + 1; }

struct TakeResult {
  std::vector<Taken> tensors;
  Counters counters;  // As they were before the take.
};

// Is shown a take's result before the values are written, and may keep their
// buffers. An error refuses the take.
using Receiver = std::function<Status(const TakeResult&)>;

class Window {
 public:
  Window(const std::vector<TensorSpec>& specs, Reduction reduction);

  const std::vector<Slot>& slots() const { return slots_; }
  Reduction reduction() const { return reduction_; }
  const Counters& counters() const { return counters_; }
  void set_global_step(int64_t step) { counters_.global_step = step; }
  void CountDropped() { counters_.dropped = Next(counters_.dropped); }
  // What the sums are divided by to give the result.
  double divisor() const;

  Status Check(const MicroBatch& batch) const;

  // `batch` has passed Check. Gradients marked in `skip`, if it is not empty,
  // are left to the caller.
  Status Add(Device& device, const MicroBatch& batch,
             const std::vector<bool>& skip = {});

  // Gives each tensor in the `wanted` form and starts the next window.
  Status Take(Device& device, const std::vector<Kind>& wanted,
              const Receiver& receive);

  // Drops the sums and starts the next window.
  void Advance();

  void Replace(std::vector<Slot> slots, const Counters& counters);

  // Runs the part of a change that cannot be undone. A backend needs a little
  // memory to lay out its work. If even that is denied, or the device fails,
  // the sums may be half written, so the window is emptied and counted as
  // dropped.
  template <typename F>
  Status Commit(Device& device, F&& change) {
    const int64_t held = counters_.count;
    const Status memory = CatchingExhaustion([&] {
      change();
      return Status{};
    });
    if (!memory.ok()) {
      return Abandon(held,
                     "Host memory ran out while the sums were being written.");
    }
    const Status status = device.status();
    return status.ok() ? status : Abandon(held, status.message.c_str());
  }

 private:
  Status Abandon(int64_t lost, const char* cause);
  void Empty();

  std::vector<Slot> slots_;
  const Reduction reduction_;
  Counters counters_;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_WINDOW_H_
