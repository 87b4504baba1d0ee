#include "cc/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tf_accum::cpu {
namespace {

class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(Read()) { Write(saved_ | kFlags); }
  ~FlushSubnormals() { Write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t Read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode)); }
#else
  static constexpr uint64_t kFlags = 0;
  static uint64_t Read() { return 0; }
  static void Write(uint64_t) {}
#endif

  const uint64_t saved_;
};

// Each thread walks a share of its own, which keeps its memory accesses in one
// stream, and then helps with the others' shares. Helpers co-own the Work,
// since one may start after ParallelFor has returned; it then finds no task.
class Work {
 public:
  Work(size_t n, size_t threads, const std::function<void(size_t)>* task)
      : shares_(threads), task_(task), left_(n) {
    for (size_t i = 0; i < threads; ++i) {
      shares_[i].next = n * i / threads;
      shares_[i].end = n * (i + 1) / threads;
    }
  }

  void Run(size_t own_share) {
    FlushSubnormals flush;
    size_t done = 0;
    for (size_t k = 0; k < shares_.size(); ++k) {
      Share& share = shares_[(own_share + k) % shares_.size()];
      for (size_t i; (i = share.next++) < share.end; ++done) (*task_)(i);
    }
    if (done > 0 && left_.fetch_sub(done) == done) {
      std::lock_guard<std::mutex> lock(mutex_);
      finished_.notify_one();
    }
  }

  void Wait() {
    // The others are at most one task from done: less than a sleep would cost.
    for (int spin = 0; spin < 200; ++spin) {
      if (left_ == 0) return;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [this] { return left_ == 0; });
  }

 private:
  struct alignas(64) Share {
    std::atomic<size_t> next;
    size_t end;
  };

  std::vector<Share> shares_;
  const std::function<void(size_t)>* const task_;
  std::atomic<size_t> left_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void ParallelFor(const Threads& threads, size_t n,
                 const std::function<void(size_t)>& task) {
  // Waking a thread takes about as long as two tasks do.
  const size_t count = std::min<size_t>(std::max(threads.count, 1), n / 2);
  if (count <= 1) {
    FlushSubnormals flush;
    for (size_t i = 0; i < n; ++i) task(i);
    return;
  }
  auto work = std::make_shared<Work>(n, count, &task);
  try {
    for (size_t i = 1; i < count; ++i) {
      threads.schedule([work, i] { work->Run(i); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may be at work already, so finish with those that there are.
  }
  work->Run(0);
  work->Wait();
}

}  // namespace tf_accum::cpu
