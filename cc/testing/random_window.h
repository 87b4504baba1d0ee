// A random accumulator, micro-batches for it, and the sums that it should hold.
// Values are small integers and weights are powers of two, so sums are exact in
// any order. Not thread-safe.

#ifndef TF_ACCUM_CC_TESTING_RANDOM_WINDOW_H_
#define TF_ACCUM_CC_TESTING_RANDOM_WINDOW_H_

#include <memory>
#include <random>
#include <vector>

#include "cc/rules/rules.h"
#include "cc/testing/calls.h"

namespace tf_accum::testing {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t Below(int64_t n) { return static_cast<int64_t>(engine_() % n); }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

class RandomWindow {
 public:
  // An `updatable` one has only types that a fused update takes.
  RandomWindow(Random& random, bool updatable) : random_(random) {
    // The last two are shared among threads.
    const std::vector<Shape> shapes{{},      {0},      {0, 3},   {3, 0},
                                    {1},     {67},     {9, 33},  {5, 2, 3},
                                    {40, 1}, {300, 7}, {150001}, {500, 301}};
    for (int64_t i = 0, n = 1 + random.Below(4); i < n; ++i) {
      const int64_t type = updatable ? 2 + random.Below(2) : random.Below(4);
      const int64_t choices = shapes.size() - (random.Below(4) ? 2 : 0);
      specs.push_back(
          {static_cast<DType>(type), shapes[random.Below(choices)], Text(i)});
    }
    accumulator = std::make_shared<Accumulator>(specs, Reduction::kMean);
    Forget();
  }

  // Counts the batch in `sums`. It is valid until the next call.
  MicroBatch NextBatch() {
    MicroBatch batch;
    batch.weight = random_.Pick<double>({0, 0.5, 1, 1, 2});
    weight += batch.weight;
    values_.clear();
    for (size_t i = 0; i < specs.size(); ++i) {
      batch.gradients.push_back(NextGradient(i, batch.weight));
    }
    return batch;
  }

  // Starts the next window.
  void Forget() {
    weight = 0;
    sums.clear();
    for (const TensorSpec& spec : specs)
      sums.emplace_back(Elements(*spec.shape));
    present.assign(specs.size(), false);
  }

  double divisor() const { return weight > 0 ? weight : 1; }

  // A request for any rule, on variables, slots and averages that start at 1.
  UpdateRequest Request() {
    state.clear();
    for (const TensorSpec& spec : specs) {
      const Numbers ones(Elements(*spec.shape), 1);
      for (int k = 0; k < kState; ++k)
        state.push_back(Encode(spec.dtype, ones));
    }
    UpdateRequest request;
    request.weight = kInfinity;
    request.rule = {
        random_.Pick(rules::Names()), 0.5, 0.5, 0.5, 0.75, 1, 0, 2, 0, 0};
    if (random_.Below(2)) request.averaging = Averaging{0.25, 3};
    const int slots = rules::FactsOf(request.rule).slots;
    request.acquire = [this, slots](const auto&, auto* parameters) {
      for (size_t i = 0; i < specs.size(); ++i) {
        const BufferPtr* own = &state[kState * i];
        Parameter& p = (*parameters)[i];
        p = {own[0]->data(), {}, own[1]->data(), Decays(i)};
        for (int k = 0; k < slots; ++k) p.slots[k] = own[2 + k]->data();
      }
      return Status{};
    };
    return request;
  }

  static bool Decays(size_t i) { return i % 2 == 1; }

  std::vector<TensorSpec> specs;
  std::shared_ptr<Accumulator> accumulator;
  std::vector<Numbers> sums;
  std::vector<bool> present;
  double weight = 0;
  // For each tensor, its variable, its average and its slots.
  static constexpr int kState = 2 + kMaxSlots;
  std::vector<BufferPtr> state;

 private:
  Gradient NextGradient(size_t i, double batch_weight) {
    Gradient gradient;
    gradient.kind = random_.Pick<Kind>(
        {Kind::kNone, Kind::kDense, Kind::kSparse, Kind::kSparse});
    if (gradient.kind == Kind::kNone) return gradient;
    present[i] = true;
    gradient.dtype = specs[i].dtype;
    Shape& shape = gradient.shape = *specs[i].shape;
    if (shape.empty()) gradient.kind = Kind::kDense;
    const bool sparse = gradient.kind == Kind::kSparse;
    if (sparse) {
      gradient.indices.resize(random_.Below(shape[0] + 1));
      for (int64_t& row : gradient.indices) row = random_.Below(shape[0]);
      shape[0] = gradient.indices.size();
    }
    const int64_t width = Elements(shape, 1);
    Numbers numbers(Elements(shape));
    for (size_t k = 0; k < numbers.size(); ++k) {
      numbers[k] = random_.Below(17) - 8;
      sums[i][sparse ? gradient.indices[k / width] * width + k % width : k] +=
          batch_weight * numbers[k];
    }
    values_.push_back(Encode(gradient.dtype, numbers));
    gradient.values = values_.back()->data();
    return gradient;
  }

  Random& random_;
  std::vector<BufferPtr> values_;
};

}  // namespace tf_accum::testing

#endif  // TF_ACCUM_CC_TESTING_RANDOM_WINDOW_H_
