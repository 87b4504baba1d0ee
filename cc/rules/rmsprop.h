// RMSprop. `beta_1` is the momentum, and `beta_2` is rho. The slots are the
// mean square, then the velocity and the mean gradient where there are any.

#ifndef TF_ACCUM_CC_RULES_RMSPROP_H_
#define TF_ACCUM_CC_RULES_RMSPROP_H_

#include "cc/rules/rule.h"

namespace tf_accum::rules {

template <typename T, bool kMomentum, bool kCentered>
struct Rmsprop : Rule {
  static constexpr int kSlots = 1 + kMomentum + kCentered;

  Rmsprop() = default;
  explicit Rmsprop(const UpdateRule& r)
      : rate(r.learning_rate),
        momentum(r.beta_1),
        rho(r.beta_2),
        share(1 - r.beta_2),
        epsilon(r.epsilon) {}

  TF_ACCUM_INLINE void Step(T g, T square, T& variable, T* slots) const {
    T spread = slots[0] = rho * slots[0] + share * square;
    if constexpr (kCentered) {
      T& mean = slots[kSlots - 1];
      mean = rho * mean + share * g;
      spread -= mean * mean;
    }
    T descent = rate * g / SquareRoot(spread + epsilon);
    if constexpr (kMomentum) descent = slots[1] = momentum * slots[1] + descent;
    variable -= descent;
  }

  T rate, momentum, rho, share, epsilon;
};

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_RMSPROP_H_
