// The arithmetic on one element, shared by the CPU and GPU paths. Holds no
// state.
//
// The build turns off fused multiply-add contraction, so that every instruction
// set rounds alike and a job can resume on another machine bit for bit.

#ifndef TF_ACCUM_CC_COMMON_ELEMENT_H_
#define TF_ACCUM_CC_COMMON_ELEMENT_H_

#include <cmath>

#include "cc/common/backend.h"
#include "cc/common/dtype.h"

namespace tf_accum {

template <typename T>
TF_ACCUM_INLINE SumOf<T> Weighted(T grad, SumOf<T> scale) {
  return scale * Widen(grad);
}

template <typename T>
TF_ACCUM_INLINE T Divided(SumOf<T> sum, SumOf<T> divisor) {
  return Narrow<T>(sum / divisor);
}

TF_ACCUM_INLINE double Squared(double x) { return x * x; }

// An UpdateRule in the variable's own precision, which is where Keras does this
// arithmetic too.
template <typename T>
struct Coefficients {
  Coefficients() = default;
  explicit Coefficients(const UpdateRule& r)
      : learning_rate(static_cast<T>(r.learning_rate)),
        weight_decay(static_cast<T>(r.weight_decay)),
        momentum(static_cast<T>(r.beta_1)),
        rate_1(static_cast<T>(1 - r.beta_1)),
        rate_2(static_cast<T>(1 - r.beta_2)),
        epsilon(static_cast<T>(r.epsilon)),
        clip_value(static_cast<T>(r.clip_value)),
        scale(static_cast<T>(r.scale)),
        divisor(static_cast<T>(r.divisor)) {
    const T step = static_cast<T>(r.step);
    const T bias_1 = 1 - std::pow(static_cast<T>(r.beta_1), step);
    const T bias_2 = 1 - std::pow(static_cast<T>(r.beta_2), step);
    alpha =
        r.rule == Rule::kAdam ? learning_rate * std::sqrt(bias_2) / bias_1 : 0;
  }

  T learning_rate, weight_decay, momentum, rate_1, rate_2, epsilon, clip_value,
      scale, divisor, alpha;
};

TF_ACCUM_INLINE float SquareRoot(float x) { return sqrtf(x); }
TF_ACCUM_INLINE double SquareRoot(double x) { return sqrt(x); }

// Moves `variable` one step. `m` and `v` are touched only by rules that have
// them.
template <Rule kRule, typename T>
TF_ACCUM_INLINE void UpdateElement(const Coefficients<T>& c, T total, T factor,
                                   bool decay, T& variable, T& m, T& v) {
  T g = total / c.divisor * factor;
  // Written so that NaN passes through.
  g = g > c.clip_value ? c.clip_value : g;
  g = g < -c.clip_value ? -c.clip_value : g;
  const T decayed = variable - variable * c.weight_decay * c.learning_rate;
  const T start = decay ? decayed : variable;
  if constexpr (kRule == Rule::kAdam) {
    m += (g - m) * c.rate_1;
    v += (g * g - v) * c.rate_2;
    variable = start - m * c.alpha / (SquareRoot(v) + c.epsilon);
  } else if constexpr (kRule == Rule::kSgd) {
    variable = start - g * c.learning_rate;
  } else {
    const T descent = g * c.learning_rate;
    m = m * c.momentum - descent;
    variable =
        start + (kRule == Rule::kNesterov ? m * c.momentum - descent : m);
  }
}

// Calls `f` with std::integral_constant<Rule, rule>.
template <typename F>
inline void WithRule(Rule rule, F&& f) {
  switch (rule) {
    case Rule::kSgd:
      return f(std::integral_constant<Rule, Rule::kSgd>{});
    case Rule::kMomentum:
      return f(std::integral_constant<Rule, Rule::kMomentum>{});
    case Rule::kNesterov:
      return f(std::integral_constant<Rule, Rule::kNesterov>{});
    case Rule::kAdam:
      return f(std::integral_constant<Rule, Rule::kAdam>{});
  }
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_ELEMENT_H_
