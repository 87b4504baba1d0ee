#include "cc/state/timer.h"

#include <thread>

namespace tf_accum {

Timer& Timer::Global() {
  static Timer* const timer = new Timer;
  return *timer;
}

Timer::Timer() { std::thread(&Timer::Run, this).detach(); }

Timer::Id Timer::After(double seconds, std::function<void()> callback) {
  const auto delay = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(seconds));
  std::lock_guard<std::mutex> lock(mutex_);
  const Id id{Clock::now() + delay, serial_++};
  pending_.emplace(id, std::move(callback));
  changed_.notify_one();
  return id;
}

void Timer::Cancel(const Id& id) {
  std::lock_guard<std::mutex> lock(mutex_);
  pending_.erase(id);
}

void Timer::Run() {
  std::unique_lock<std::mutex> lock(mutex_);
  while (true) {
    if (pending_.empty()) {
      changed_.wait(lock);
    } else if (const Clock::time_point due = pending_.begin()->first.first;
               Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else {
      auto entry = pending_.extract(pending_.begin());
      lock.unlock();
      entry.mapped()();
      entry = {};
      lock.lock();
    }
  }
}

}  // namespace tf_accum
