// Adam. The slots are the first moment, the second and, for AMSGrad, the
// largest second moment so far.

#ifndef TF_ACCUM_CC_RULES_ADAM_H_
#define TF_ACCUM_CC_RULES_ADAM_H_

#include <sstream>

#include "cc/rules/rule.h"

namespace tf_accum::rules {

template <typename T, bool kAmsgrad>
struct Adam : Rule {
  static constexpr int kSlots = 2 + kAmsgrad;

  static std::string Fault(const UpdateRule& r) {
    const auto is_rate = [](double beta) { return beta >= 0 && beta < 1; };
    if (is_rate(r.beta_1) && is_rate(r.beta_2)) return {};
    std::ostringstream text;
    text << "Adam's beta_1 and beta_2 must be in [0, 1), but are " << r.beta_1
         << " and " << r.beta_2 << ".";
    return text.str();
  }

  Adam() = default;
  explicit Adam(const UpdateRule& r)
      : share_1(1 - r.beta_1), share_2(1 - r.beta_2), epsilon(r.epsilon) {
    const T step = static_cast<T>(r.step);
    const T bias_1 = 1 - std::pow(static_cast<T>(r.beta_1), step);
    const T bias_2 = 1 - std::pow(static_cast<T>(r.beta_2), step);
    rate = static_cast<T>(r.learning_rate) * std::sqrt(bias_2) / bias_1;
  }

  TF_ACCUM_INLINE void Step(T g, T square, T& variable, T* slots) const {
    const T m = slots[0] += (g - slots[0]) * share_1;
    T v = slots[1] += (square - slots[1]) * share_2;
    // Written so that NaN passes through.
    if constexpr (kAmsgrad) v = slots[2] = slots[2] > v ? slots[2] : v;
    variable -= m * rate / (SquareRoot(v) + epsilon);
  }

  T share_1, share_2, epsilon, rate;
};

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_ADAM_H_
