// Drives every loop through random windows, on each instruction set, and
// offers damaged snapshots. Meant to run under the sanitizers.

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "cc/cpu/instruction_set.h"
#include "cc/testing/random_window.h"

namespace tf_accum::testing {
namespace {

void Apply(RandomWindow& window, Device& device, bool measure) {
  MicroBatch batch = window.NextBatch();
  double squared_norm = 0;
  if (measure) batch.squared_norm = &squared_norm;
  bool accepted;
  Counters counters;
  TF_ACCUM_CHECK(
      window.accumulator->Apply(device, batch, &accepted, &counters));
  TF_ACCUM_CHECK(accepted && counters.weight == window.weight);
  TF_ACCUM_CHECK(std::isfinite(squared_norm));
}

void CheckTake(RandomWindow& window, Random& random, Pool& pool) {
  std::vector<Kind> wanted;
  for (const TensorSpec& spec : window.specs) {
    const bool rows = !spec.shape->empty() && random.Below(2);
    wanted.push_back(rows ? Kind::kSparse : Kind::kDense);
  }
  PendingTake take(wanted, 1, 0, pool.threads());
  window.accumulator->Take(take.waiter);
  TF_ACCUM_CHECK(take.Wait() == Code::kOk);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const DType dtype = window.specs[i].dtype;
    const Taken& taken = take.result.tensors[i];
    TF_ACCUM_CHECK((taken.kind != Kind::kNone) == window.present[i]);
    Numbers expected = window.sums[i], actual = Decode(dtype, taken.values);
    for (double& x : expected) x /= window.divisor();
    if (wanted[i] == Kind::kSparse) {
      TF_ACCUM_CHECK(std::is_sorted(taken.rows.begin(), taken.rows.end()));
      const int64_t width = Elements(taken.shape, 1);
      Numbers dense(expected.size());
      for (size_t k = 0; k < actual.size(); ++k) {
        dense[taken.rows[k / width] * width + k % width] = actual[k];
      }
      actual = dense;
    }
    TF_ACCUM_CHECK(actual == Decode(dtype, Encode(dtype, expected)));
  }
}

void CheckUpdate(RandomWindow& window, Random& random, Device& device) {
  UpdateRequest request = window.Request();
  MicroBatch batch;
  if (random.Below(4)) request.batch = &(batch = window.NextBatch());
  request.steps = 1;
  request.measure = random.Below(2);
  UpdateResult result;
  TF_ACCUM_CHECK(window.accumulator->Update(device, request, &result));
  TF_ACCUM_CHECK(result.outcome == Outcome::kUpdated);
  double squared_norm = 0;
  for (size_t i = 0; i < window.specs.size(); ++i) {
    const BufferPtr* state = &window.state[RandomWindow::kState * i];
    const Numbers actual = Decode(window.specs[i].dtype, state[0]);
    const Numbers average = Decode(window.specs[i].dtype, state[1]);
    rules::With<double>(request.rule, [&](auto rule) {
      for (size_t k = 0; k < actual.size(); ++k) {
        const double g = window.sums[i][k] / window.divisor();
        double expected = 1, slots[kMaxSlots];
        std::fill_n(slots, kMaxSlots, 1);
        if (window.present[i]) {
          if (window.Decays(i)) expected = 0.75;
          rule.Step(g, g * g, expected, slots);
        }
        const double mean = request.averaging ? 0.25 + 0.75 * expected : 1;
        TF_ACCUM_CHECK(std::abs(actual[k] - expected) < 1e-4);
        TF_ACCUM_CHECK(std::abs(average[k] - mean) < 1e-4);
        if (request.measure) squared_norm += g * g;
      }
    });
  }
  TF_ACCUM_CHECK(std::abs(result.squared_norm - squared_norm) <=
                 1e-9 * squared_norm);
}

void Damage(SnapshotHeader& header, Random& random) {
  Shape& field =
      *random.Pick<Shape*>({&header.dtypes, &header.ranks, &header.dims,
                            &header.kinds, &header.row_counts, &header.rows});
  const int64_t value = random.Pick<int64_t>(
      {-kMaxInt64 - 1, -2, -1, 0, 1, 2, 3, 254, int64_t{1} << 32, kMaxInt64});
  if (field.empty() || random.Below(8) == 0) {
    field.resize(random.Below(field.size() + 2), value);
  } else {
    field[random.Below(field.size())] = value;
  }
}

// An accumulator of unknown shapes lets the most through. What it lets in must
// be safe to take.
void OfferDamage(const RandomWindow& window, Random& random) {
  std::vector<TensorSpec> specs = window.specs;
  for (TensorSpec& spec : specs) spec.shape.reset();
  auto open = std::make_shared<Accumulator>(specs, Reduction::kMean);
  const Stored good(*window.accumulator);
  for (int i = 0; i < 10; ++i) {
    Stored damaged = good;
    for (int64_t k = random.Below(3); k >= 0; --k) {
      Damage(damaged.header, random);
    }
    const Stored before(*open);
    if (!damaged.RestoreInto(*open).ok()) {
      TF_ACCUM_CHECK(Stored(*open) == before);
      continue;
    }
    const Kind kind = random.Below(2) ? Kind::kDense : Kind::kAsHeld;
    PendingTake take(std::vector<Kind>(specs.size(), kind), 1, 0);
    open->Take(take.waiter);
    TF_ACCUM_CHECK(take.Wait() != Code::kInternal);
  }
}

void CheckAccumulator(uint64_t seed, Pool& pool) {
  Random random(seed);
  HostDevice device(pool.threads());
  const bool updatable = random.Below(2);
  RandomWindow window(random, updatable);
  for (int turn = 0; turn < 4; ++turn) {
    for (int64_t k = random.Below(4); k >= 0; --k) {
      Apply(window, device, random.Below(2));
      if (random.Below(4)) continue;
      OfferDamage(window, random);
      TF_ACCUM_CHECK(
          Stored(*window.accumulator).RestoreInto(*window.accumulator));
    }
    if (updatable && random.Below(3)) {
      CheckUpdate(window, random, device);
    } else {
      CheckTake(window, random, pool);
    }
    window.Forget();
  }
}

}  // namespace
}  // namespace tf_accum::testing

int main() {
  namespace cpu = tf_accum::cpu;
  constexpr int kAccumulators = 300;
  tf_accum::testing::Pool pool(3);
  for (cpu::InstructionSet set : cpu::AvailableInstructionSets()) {
    TF_ACCUM_CHECK(cpu::UseInstructionSet(cpu::NameOf(set)));
    for (int seed = 0; seed < kAccumulators; ++seed) {
      tf_accum::testing::CheckAccumulator(seed, pool);
    }
    std::printf("%s: %d accumulators\n", cpu::NameOf(set), kAccumulators);
  }
}
