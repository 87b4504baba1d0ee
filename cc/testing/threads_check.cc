// Sixteen threads on one accumulator: every gradient must end in exactly one
// take, be counted as dropped, or be refused. Unlike a TensorFlow step, a take
// here keeps its result when a cancellation comes too late, so the two can
// race.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <deque>
#include <numeric>

#include "cc/testing/random_window.h"

namespace tf_accum::testing {
namespace {

const std::vector<Kind> kWanted{Kind::kSparse, Kind::kDense};

std::shared_ptr<Accumulator> NewAccumulator() {
  return std::make_shared<Accumulator>(
      std::vector<TensorSpec>{{DType::kFloat64, Shape{-1}, "0"},
                              {DType::kFloat64, Shape{}, "1"}},
      Reduction::kSum);
}

// Gradient n adds 1 to row n of one tensor and n to the other.
Status Offer(Accumulator& accumulator, int64_t n, int64_t step,
             bool* accepted) {
  const double one = 1, value = n;
  MicroBatch batch;
  batch.gradients = {{Kind::kSparse, DType::kFloat64, {1}, &one, {n}, {}},
                     {Kind::kDense, DType::kFloat64, {}, &value, {}, {}}};
  batch.local_step = step;
  HostDevice device;
  Counters counters;
  return accumulator.Apply(device, batch, accepted, &counters);
}

// The two tensors' sums, end to end, for a window of the gradients `rows`.
Numbers SumsOf(const std::vector<int64_t>& rows) {
  Numbers sums(rows.size(), 1);
  if (!rows.empty()) {
    sums.push_back(std::accumulate(rows.begin(), rows.end(), 0.0));
  }
  return sums;
}

void CheckOrder() {
  auto accumulator = NewAccumulator();
  std::deque<PendingTake> takes;
  for (int64_t required : {3, 9, 1, 2, 5, 1}) {
    accumulator->Take(takes.emplace_back(kWanted, required, kInfinity).waiter);
  }
  bool accepted;
  for (int64_t n = 0; n < 7; ++n) {
    TF_ACCUM_CHECK(Offer(*accumulator, n, kMaxInt64, &accepted));
    if (n != 3) continue;
    TF_ACCUM_CHECK(!takes[2].EndsWithin(0));
    accumulator->Cancel(takes[1].waiter, Error(Code::kCancelled, "No."));
    TF_ACCUM_CHECK(takes[2].EndsWithin(0));
  }
  accumulator->Close();
  const auto got = [&](int i, const Shape& rows) {
    return takes[i].Wait() == Code::kOk &&
           takes[i].result.tensors[0].rows == rows;
  };
  TF_ACCUM_CHECK(got(0, {0, 1, 2}) && got(2, {3}) && got(3, {4, 5}) &&
                 got(4, {6}));
  TF_ACCUM_CHECK(takes[1].Wait() == Code::kCancelled);
  TF_ACCUM_CHECK(takes[5].Wait() == Code::kOutOfRange);
}

void Pause() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

struct Totals {
  std::atomic<int64_t> taken{0}, dropped{0}, refused{0}, timeouts{0},
      cancellations{0}, snapshots{0};
};

// The accumulator is closed when nine tenths have been offered.
class Round {
 public:
  Round(int64_t applies, Totals& totals) : ends_(applies), totals_(totals) {}

  void Run(uint64_t seed) {
    std::vector<std::thread> threads;
    for (int i = 0; i < 16; ++i) {
      threads.emplace_back([this, i, seed] {
        Random random(16 * seed + i);
        if (i < 10) return Apply(random);
        if (i < 14) return Take(random);
        return i == 14 ? ChangeSteps(random) : Snapshot();
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (const auto& ends : ends_) TF_ACCUM_CHECK(ends == 1);
    const Counters counters = accumulator_->counters();
    TF_ACCUM_CHECK(counters.count == 0 && counters.dropped == dropped_);
    totals_.dropped += dropped_;
    // An alarm that was left set would keep the accumulator alive.
    for (int i = 0; accumulator_.use_count() > 1; ++i, Pause()) {
      TF_ACCUM_CHECK(i < 100000);
    }
  }

 private:
  void Apply(Random& random) {
    const int64_t applies = ends_.size();
    for (int64_t n; (n = next_++) < applies;) {
      if (n == applies * 9 / 10) {
        accumulator_->Close();
        closed_ = true;
      }
      // Without a pause the appliers would leave the others few turns.
      if (random.Below(20) == 0) Pause();
      const int64_t step =
          random.Below(4)
              ? kMaxInt64
              : accumulator_->counters().global_step - random.Below(2);
      bool accepted = false;
      const Status status = Offer(*accumulator_, n, step, &accepted);
      TF_ACCUM_CHECK(status.ok() || status.code == Code::kCancelled);
      if (status.ok() && accepted) continue;
      ++(status.ok() ? dropped_ : totals_.refused);
      ++ends_[n];
    }
  }

  void Take(Random& random) {
    while (true) {
      const int64_t required = 1 + random.Below(60);
      PendingTake take(kWanted, required,
                       random.Pick<double>({0, 1e-5, 1e-3, 1e6, kInfinity}));
      const auto cancel = [&] {
        accumulator_->Cancel(take.waiter, Error(Code::kCancelled, "No."));
      };
      if (random.Below(50) == 0) cancel();
      accumulator_->Take(take.waiter);
      if (random.Below(3) == 0 && !take.EndsWithin(1e-4)) cancel();
      const Code code = take.Wait();
      if (code == Code::kOutOfRange) return;
      if (code == Code::kOk) {
        Record(take.result);
      } else {
        TF_ACCUM_CHECK(code == Code::kCancelled ||
                       code == Code::kDeadlineExceeded);
        ++(code == Code::kCancelled ? totals_.cancellations : totals_.timeouts);
      }
    }
  }

  void Record(const TakeResult& result) {
    const std::vector<int64_t>& rows = result.tensors[0].rows;
    Numbers sums = Decode(DType::kFloat64, result.tensors[0].values);
    sums.push_back(Decode(DType::kFloat64, result.tensors[1].values)[0]);
    TF_ACCUM_CHECK(sums == SumsOf(rows));
    TF_ACCUM_CHECK(result.counters.count == static_cast<int64_t>(rows.size()));
    for (int64_t row : rows) ++ends_[row];
    totals_.taken += rows.size();
  }

  void ChangeSteps(Random& random) {
    for (; !closed_; Pause()) {
      accumulator_->SetGlobalStep(accumulator_->counters().global_step +
                                  random.Below(5) - 2);
    }
  }

  void Snapshot() {
    auto copy = NewAccumulator();
    for (; !closed_; Pause(), ++totals_.snapshots) {
      const Stored stored(*accumulator_);
      TF_ACCUM_CHECK(stored.header.counters.weight ==
                     stored.header.rows.size());
      TF_ACCUM_CHECK(Decode(DType::kFloat64, stored.sums64) ==
                     SumsOf(stored.header.rows));
      TF_ACCUM_CHECK(stored.RestoreInto(*copy));
    }
  }

  const std::shared_ptr<Accumulator> accumulator_ = NewAccumulator();
  // How often each gradient was taken, dropped or refused.
  std::vector<std::atomic<int>> ends_;
  std::atomic<int64_t> next_{0}, dropped_{0};
  std::atomic<bool> closed_{false};
  Totals& totals_;
};

}  // namespace
}  // namespace tf_accum::testing

int main() {
  using namespace tf_accum::testing;
  CheckOrder();
  Totals totals;
  for (int seed = 0; seed < 100; ++seed) Round(10000, totals).Run(seed);
  for (const auto& [name, count] : {std::pair{"taken", &totals.taken},
                                    {"dropped", &totals.dropped},
                                    {"refused", &totals.refused},
                                    {"timeouts", &totals.timeouts},
                                    {"cancellations", &totals.cancellations},
                                    {"snapshots", &totals.snapshots}}) {
    std::puts(tf_accum::Text(name, ": ", count->load()).c_str());
    TF_ACCUM_CHECK(*count > 0);
  }
}
