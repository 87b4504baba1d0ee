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

// One step from variable = m = v = 1, with the settings of Request.
double Stepped(Rule rule, double g, bool decay) {
  const double start = decay ? 0.75 : 1, velocity = 0.5 - 0.5 * g;
  switch (rule) {
    case Rule::kSgd:
      return start - 0.5 * g;
    case Rule::kMomentum:
      return start + velocity;
    case Rule::kNesterov:
      return start + 0.5 * velocity - 0.5 * g;
    default:
      return start - 0.25 * (1 + g) / std::sqrt(0.75 + 0.25 * g * g);
  }
}

void CheckUpdate(RandomWindow& window, Random& random, Device& device) {
  const Rule rule = static_cast<Rule>(random.Below(4));
  UpdateRequest request = window.Request(rule);
  MicroBatch batch;
  if (random.Below(4)) request.batch = &(batch = window.NextBatch());
  request.steps = 1;
  request.measure = random.Below(2);
  UpdateResult result;
  TF_ACCUM_CHECK(window.accumulator->Update(device, request, &result));
  TF_ACCUM_CHECK(result.outcome == Outcome::kUpdated);
  double squared_norm = 0;
  for (size_t i = 0; i < window.specs.size(); ++i) {
    const Numbers actual = Decode(window.specs[i].dtype, window.state[3 * i]);
    for (size_t k = 0; k < actual.size(); ++k) {
      const double g = window.sums[i][k] / window.divisor();
      const double expected =
          window.present[i] ? Stepped(rule, g, window.Decays(i)) : 1;
      TF_ACCUM_CHECK(std::abs(actual[k] - expected) < 1e-4);
      if (request.measure) squared_norm += g * g;
    }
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
