// Lion. The slot is the momentum.

#ifndef TF_ACCUM_CC_RULES_LION_H_
#define TF_ACCUM_CC_RULES_LION_H_

#include "cc/rules/rule.h"

namespace tf_accum::rules {

template <typename T>
struct Lion : Rule {
  static constexpr int kSlots = 1;

  Lion() = default;
  explicit Lion(const UpdateRule& r)
      : rate(r.learning_rate), beta_1(r.beta_1), beta_2(r.beta_2) {}

  TF_ACCUM_INLINE void Step(T g, T, T& variable, T* slots) const {
    const T blend = slots[0] * beta_1 + g * (1 - beta_1);
    // Zero and NaN are their own signs.
    variable -= rate * (blend > 0 ? 1 : blend < 0 ? -1 : blend);
    slots[0] = slots[0] * beta_2 + g * (1 - beta_2);
  }

  T rate, beta_1, beta_2;
};

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_LION_H_
