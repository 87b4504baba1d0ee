// A Window that many threads share, with a queue of waiting takes.
//
// It must be owned by a shared_ptr. Every method is thread-safe: `mutex_`
// guards the window, the queue and the waiters in it, and is taken before any
// variable's lock. A waiting take holds no thread. Whichever call makes it
// ready does its work, and runs its `done` after releasing the lock.

#ifndef TF_ACCUM_CC_STATE_ACCUMULATOR_H_
#define TF_ACCUM_CC_STATE_ACCUMULATOR_H_

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "cc/state/fused_update.h"
#include "cc/state/snapshot.h"
#include "cc/state/timer.h"
#include "cc/state/window.h"

namespace tf_accum {

// One take. The caller fills in the public part and then leaves it alone.
class Waiter {
 public:
  int64_t num_required = 1;
  double timeout = 0;  // Seconds; infinity for none.
  std::vector<Kind> wanted;
  std::unique_ptr<Device> device;
  // Called at most once, on any thread, under the accumulator's lock.
  Receiver receive;
  // Called exactly once, on any thread, and then destroyed. If the status is
  // fine, the values that were received have been written.
  std::function<void(const Status&)> done;

 private:
  friend class Accumulator;
  void End(const Status& status);

  Status status_;
  std::optional<Timer::Id> alarm_;
  std::optional<std::list<std::shared_ptr<Waiter>>::iterator> place_;
  bool finished_ = false;
};

enum class Admission { kAdmitted = 0, kLate = 1, kRepeated = 2 };

class Accumulator : public std::enable_shared_from_this<Accumulator> {
 public:
  Accumulator(std::vector<TensorSpec> specs, Reduction reduction)
      : specs_(std::move(specs)), window_(specs_, reduction) {}

  // These two never change.
  const std::vector<TensorSpec>& specs() const { return specs_; }
  Reduction reduction() const { return window_.reduction(); }

  Counters counters();
  void SetGlobalStep(int64_t step);

  // Gives the counters as they were just after this micro-batch.
  Status Apply(Device& device, const MicroBatch& batch, bool* accepted,
               Counters* counters);
  Status Update(Device& device, const UpdateRequest& request,
                UpdateResult* result);

  // Takes are served in the order of these calls.
  void Take(const std::shared_ptr<Waiter>& waiter);
  // Ends a take with `status` unless it has ended. May come before Take.
  void Cancel(const std::shared_ptr<Waiter>& waiter, Status status);
  void Close();

  // Lets in at most `capacity` distinct ids for the current global step, and
  // counts the late ones as dropped. One verdict then serves every shard of a
  // gradient that is spread over several accumulators.
  Admission Admit(int64_t local_step, int64_t id, int64_t capacity);

  Status Export(Device& device, SnapshotHeader* header, BufferPtr* sums32,
                BufferPtr* sums64);
  Status Import(Device& device, const SnapshotHeader& header, Span sums32,
                Span sums64);

 private:
  using Queue = std::list<std::shared_ptr<Waiter>>;

  // Runs `change` under the lock, serves the takes that it made ready, and
  // tells every take that has ended.
  template <typename F>
  Status Change(F&& change);
  void ServeLocked();
  void FinishLocked(Waiter& waiter, Status status);
  Status SetAlarmLocked(const std::shared_ptr<Waiter>& waiter);
  Status CheckTake(const Waiter& waiter) const;
  Status CheckOpenLocked() const;

  const std::vector<TensorSpec> specs_;
  std::mutex mutex_;
  Window window_;
  bool closed_ = false;
  Queue waiting_;
  Queue finished_;
  std::unordered_set<int64_t> admitted_;
  int64_t admitted_step_ = 0;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_ACCUMULATOR_H_
