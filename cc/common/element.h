// The arithmetic on one element, shared by the CPU and GPU paths. Holds no
// state.
//
// The build turns off fused multiply-add contraction, so that every instruction
// set rounds alike and a job can resume on another machine bit for bit.

#ifndef TF_ACCUM_CC_COMMON_ELEMENT_H_
#define TF_ACCUM_CC_COMMON_ELEMENT_H_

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

// What comes before any rule's step, in the variable's own precision, which is
// where Keras does this arithmetic too.
template <typename T>
struct Coefficients {
  Coefficients() = default;
  explicit Coefficients(const UpdateRule& r)
      : learning_rate(static_cast<T>(r.learning_rate)),
        weight_decay(static_cast<T>(r.weight_decay)),
        clip_value(static_cast<T>(r.clip_value)),
        scale(static_cast<T>(r.scale)),
        divisor(static_cast<T>(r.divisor)) {}

  TF_ACCUM_INLINE T Gradient(T total, T factor) const {
    T g = total / divisor * factor;
    // Written so that NaN passes through.
    g = g > clip_value ? clip_value : g;
    return g < -clip_value ? -clip_value : g;
  }

  TF_ACCUM_INLINE T Decayed(T variable, bool decay) const {
    const T decayed = variable - variable * weight_decay * learning_rate;
    return decay ? decayed : variable;
  }

  T learning_rate, weight_decay, clip_value, scale, divisor;
};

template <typename T>
TF_ACCUM_INLINE T Averaged(T average, T variable, T momentum) {
  return momentum * average + (1 - momentum) * variable;
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_ELEMENT_H_
