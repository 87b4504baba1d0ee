// A Device without TensorFlow, and a thread pool for it. Each buffer is a heap
// block of its exact size, so that AddressSanitizer sees any step outside it.

#ifndef TF_ACCUM_CC_TESTING_HOST_DEVICE_H_
#define TF_ACCUM_CC_TESTING_HOST_DEVICE_H_

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "cc/cpu/cpu_backend.h"
#include "cc/state/device.h"

namespace tf_accum::testing {

// Thread-safe. It runs all that was scheduled before it goes.
class Pool {
 public:
  explicit Pool(int size) {
    for (int i = 0; i < size; ++i) workers_.emplace_back([this] { Work(); });
  }

  ~Pool() {
    for (size_t i = 0; i < workers_.size(); ++i) Schedule(nullptr);
    for (std::thread& worker : workers_) worker.join();
  }

  cpu::Threads threads() {
    return {static_cast<int>(workers_.size()) + 1,
            [this](std::function<void()> task) { Schedule(std::move(task)); }};
  }

 private:
  // A null task stops one worker.
  void Schedule(std::function<void()> task) {
    std::lock_guard<std::mutex> lock(mutex_);
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

  void Work() {
    while (true) {
      std::unique_lock<std::mutex> lock(mutex_);
      changed_.wait(lock, [this] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  std::mutex mutex_;  // Guards `tasks_`.
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> workers_;
};

class HostBuffer : public Buffer {
 public:
  HostBuffer(DType dtype, int64_t size)
      : size_(size), bytes_(new char[size * SizeOf(dtype)]) {
    // NaN in every type, so that a read before the first write shows.
    std::memset(bytes_.get(), 0xff, size * SizeOf(dtype));
  }

  void* data() const override { return bytes_.get(); }
  int64_t size() const override { return size_; }
  // Holders share the BufferPtr itself, whose count the state looks at.
  bool exclusive() const override { return true; }

 private:
  const int64_t size_;
  const std::unique_ptr<char[]> bytes_;
};

class HostDevice : public Device {
 public:
  explicit HostDevice(cpu::Threads threads = {})
      : backend_(std::move(threads)) {}

  Backend& backend() override { return backend_; }

 private:
  BufferPtr TryAllocate(DType dtype, int64_t size) override {
    constexpr int64_t kCapacity = 1 << 26;
    if (size > kCapacity) return nullptr;
    return std::make_shared<HostBuffer>(dtype, size);
  }

  cpu::CpuBackend backend_;
};

}  // namespace tf_accum::testing

#endif  // TF_ACCUM_CC_TESTING_HOST_DEVICE_H_
