// Drives the same random windows through the CPU's backend and the emulated
// GPU's, so that the GPU's sees the jobs that cc/state really makes.

#include <cstdio>

#include "benchmarks/gpu/rig.h"
#include "cc/testing/random_window.h"

namespace tf_accum::testing {
namespace {

class EmulatedDevice : public HostDevice {
 public:
  Backend& backend() override { return *backend_; }

 private:
  const std::unique_ptr<Backend> backend_ = rig::MakeBackend(nullptr, 5);
};

Status Apply(RandomWindow& window, Device& device) {
  MicroBatch batch = window.NextBatch();
  // Not a power of two, so that rounding and the order of additions matter.
  batch.scale = 0.3;
  bool accepted;
  Counters counters;
  return window.accumulator->Apply(device, batch, &accepted, &counters);
}

// All that a few windows give.
template <typename Target>
std::vector<Numbers> Results(uint64_t seed) {
  Random random(seed);
  Target device;
  const bool updatable = random.Below(2);
  RandomWindow window(random, updatable);
  std::vector<Numbers> results;
  for (int turn = 0; turn < 3; ++turn) {
    const bool updates = updatable && random.Below(3);
    const bool keeps_slices = updates && random.Below(3) == 0;
    for (int64_t k = random.Below(4); k >= 0 && !keeps_slices; --k) {
      TF_ACCUM_CHECK(Apply(window, device));
    }
    if (updates) {
      UpdateRequest request = window.Request();
      const MicroBatch batch = window.NextBatch();
      request.batch = &batch;
      request.steps = 1;
      request.keep_slices = keeps_slices;
      UpdateResult result;
      TF_ACCUM_CHECK(window.accumulator->Update(device, request, &result));
      for (size_t i = 0; i < window.state.size(); ++i) {
        results.push_back(Decode(window.specs[i / RandomWindow::kState].dtype,
                                 window.state[i]));
      }
      continue;
    }
    const Kind kind = random.Below(2) ? Kind::kDense : Kind::kAsHeld;
    PendingTake take(std::vector<Kind>(window.specs.size(), kind), 1, 0);
    take.waiter->device = std::make_unique<Target>();
    window.accumulator->Take(take.waiter);
    TF_ACCUM_CHECK(take.Wait() == Code::kOk);
    for (size_t i = 0; i < window.specs.size(); ++i) {
      results.push_back(
          Decode(window.specs[i].dtype, take.result.tensors[i].values));
    }
  }
  return results;
}

// Sums that a failed device left unwritten must never reach a take.
void CheckFailure() {
  Random random(0);
  RandomWindow window(random, false);
  EmulatedDevice device;
  TF_ACCUM_CHECK(Apply(window, device));
  MoveRowsJob wrong{};
  wrong.rows = wrong.width = 1;
  device.backend().MoveRows(wrong);
  const Status status = Apply(window, device);
  TF_ACCUM_CHECK(status.code == Code::kInternal);
  TF_ACCUM_CHECK(status.message.find(device.backend().error()) == 0);
  const Counters counters = window.accumulator->counters();
  TF_ACCUM_CHECK(counters.count == 0 && counters.dropped == 1);
}

}  // namespace
}  // namespace tf_accum::testing

int main() {
  using namespace tf_accum::testing;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    TF_ACCUM_CHECK(Results<EmulatedDevice>(seed) == Results<HostDevice>(seed));
  }
  CheckFailure();
  std::puts("ok");
}
