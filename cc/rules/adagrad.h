// Adagrad. The slot is the sum of squares.

#ifndef TF_ACCUM_CC_RULES_ADAGRAD_H_
#define TF_ACCUM_CC_RULES_ADAGRAD_H_

#include "cc/rules/rule.h"

namespace tf_accum::rules {

template <typename T>
struct Adagrad : Rule {
  static constexpr int kSlots = 1;
  // Without an epsilon, a row that was never used may divide zero by zero.
  static bool IgnoresZeros(const UpdateRule& r) { return r.epsilon > 0; }

  Adagrad() = default;
  explicit Adagrad(const UpdateRule& r)
      : rate(r.learning_rate), epsilon(r.epsilon) {}

  TF_ACCUM_INLINE void Step(T g, T square, T& variable, T* slots) const {
    slots[0] += square;
    variable -= rate * g / SquareRoot(slots[0] + epsilon);
  }

  T rate, epsilon;
};

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_ADAGRAD_H_
