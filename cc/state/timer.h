// One thread for all the timeouts of the process, started on first use.
// Thread-safe. Callbacks run on that thread with no lock held.

#ifndef TF_ACCUM_CC_STATE_TIMER_H_
#define TF_ACCUM_CC_STATE_TIMER_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

namespace tf_accum {

class Timer {
 public:
  using Clock = std::chrono::steady_clock;
  using Id = std::pair<Clock::time_point, uint64_t>;

  // Never destroyed, so that the thread need not be joined at exit.
  static Timer& Global();

  Id After(double seconds, std::function<void()> callback);
  // Does nothing if the callback has already started.
  void Cancel(const Id& id);

 private:
  Timer();
  void Run();

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::map<Id, std::function<void()>> pending_;
  uint64_t serial_ = 0;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_TIMER_H_
