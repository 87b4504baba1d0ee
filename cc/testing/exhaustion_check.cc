// Fails each host allocation of each call in turn. The call must then succeed,
// refuse with the window unchanged, or say that it dropped the window.

#include <cstdio>
#include <cstdlib>
#include <map>
#include <new>

#include "cc/testing/random_window.h"

namespace {

// This thread's allocations until one fails. Negative for no failure.
thread_local int64_t allocations_left = -1;

}  // namespace

void* operator new(size_t bytes) {
  if (allocations_left >= 0 && allocations_left-- == 0) throw std::bad_alloc();
  return std::malloc(bytes);
}
void* operator new[](size_t bytes) { return operator new(bytes); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }
void operator delete[](void* block) noexcept { std::free(block); }
void operator delete[](void* block, size_t) noexcept { std::free(block); }

namespace tf_accum::testing {
namespace {

std::map<Code, int64_t> outcomes;

// `prepare` gives the call to make. Leaves the window as the call does when
// nothing fails.
template <typename F>
void FailEachAllocation(RandomWindow& window, F&& prepare) {
  Accumulator& accumulator = *window.accumulator;
  const Stored before(accumulator);
  const Code usual = prepare()();
  const Stored after(accumulator);
  for (int64_t n = 0;; ++n) {
    TF_ACCUM_CHECK(before.RestoreInto(accumulator));
    const auto call = prepare();
    allocations_left = n;
    const Code code = call();
    if (std::exchange(allocations_left, -1) >= 0) return;
    ++outcomes[code];
    if (code == Code::kInternal) {
      const Counters now = accumulator.counters();
      TF_ACCUM_CHECK(now.count == 0 && now.weight == 0);
      TF_ACCUM_CHECK(now.dropped >= before.header.counters.count);
      TF_ACCUM_CHECK(Stored(accumulator).header.kinds ==
                     Shape(window.specs.size(), 0));
    } else if (code == Code::kResourceExhausted) {
      TF_ACCUM_CHECK(Stored(accumulator) == before);
    } else {
      TF_ACCUM_CHECK(code == usual && Stored(accumulator) == after);
    }
  }
}

void CheckApply(RandomWindow& window, Device& device) {
  const MicroBatch batch = window.NextBatch();
  FailEachAllocation(window, [&] {
    return [&] {
      bool accepted;
      Counters counters;
      return window.accumulator->Apply(device, batch, &accepted, &counters)
          .code;
    };
  });
}

void CheckTake(RandomWindow& window, int64_t required, double timeout) {
  FailEachAllocation(window, [&] {
    auto take = std::make_shared<PendingTake>(
        std::vector<Kind>(window.specs.size(), Kind::kAsHeld), required,
        timeout);
    return [&window, take] {
      window.accumulator->Take(take->waiter);
      TF_ACCUM_CHECK(take->EndsWithin(60));
      return take->Wait();
    };
  });
}

void CheckUpdate(RandomWindow& window, Device& device) {
  const MicroBatch batch = window.NextBatch();
  UpdateRequest request = window.Request();
  request.batch = &batch;
  request.steps = 1;
  request.measure = true;
  FailEachAllocation(window, [&] {
    return [&] {
      UpdateResult result;
      return window.accumulator->Update(device, request, &result).code;
    };
  });
}

void CheckAccumulator(uint64_t seed, Pool& pool) {
  Random random(seed);
  HostDevice device(pool.threads());
  RandomWindow window(random, true);
  CheckApply(window, device);
  const Stored early(*window.accumulator);
  CheckApply(window, device);
  CheckTake(window, 9, 1e-4);
  CheckTake(window, 1, 0);
  FailEachAllocation(window, [&] {
    return [&] { return early.RestoreInto(*window.accumulator).code; };
  });
  CheckUpdate(window, device);
}

}  // namespace
}  // namespace tf_accum::testing

int main() {
  using namespace tf_accum;
  testing::Pool pool(2);
  for (int seed = 0; seed < 12; ++seed) testing::CheckAccumulator(seed, pool);
  const int64_t refused = testing::outcomes[Code::kResourceExhausted];
  const int64_t dropped = testing::outcomes[Code::kInternal];
  std::puts(Text("refused: ", refused, "\ndropped: ", dropped).c_str());
  TF_ACCUM_CHECK(refused > 0 && dropped > 0);
}
