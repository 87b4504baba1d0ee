// SGD. `beta_1` is the momentum, and the slot is the velocity.

#ifndef TF_ACCUM_CC_RULES_SGD_H_
#define TF_ACCUM_CC_RULES_SGD_H_

#include "cc/rules/rule.h"

namespace tf_accum::rules {

template <typename T, bool kMomentum, bool kNesterov>
struct Sgd : Rule {
  static constexpr int kSlots = kMomentum;
  static bool IgnoresZeros(const UpdateRule&) { return !kMomentum; }

  Sgd() = default;
  explicit Sgd(const UpdateRule& r)
      : rate(r.learning_rate), momentum(r.beta_1) {}

  TF_ACCUM_INLINE void Step(T g, T, T& variable,
                            [[maybe_unused]] T* slots) const {
    const T descent = g * rate;
    if constexpr (kMomentum) {
      const T velocity = slots[0] = slots[0] * momentum - descent;
      variable += kNesterov ? velocity * momentum - descent : velocity;
    } else {
      variable -= descent;
    }
  }

  T rate, momentum;
};

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_SGD_H_
