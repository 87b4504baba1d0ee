// What every rule has. A rule is one optimizer's arithmetic on one element, for
// the CPU and the GPU alike. It is a plain value, templated on the variable's
// type T, with:
//
//   kSlots                            how many tensors it keeps for a variable
//   a constructor from an UpdateRule  runs on the host, once an update
//   Step(g, square, variable, slots)  moves one element and its slots
//
// `g` is the clipped gradient, and `variable` has had its weight decay. Use
// `square` for g * g: it differs where slices are kept apart. Round as Keras
// does, by taking its operations in its order and in T.

#ifndef TF_ACCUM_CC_RULES_RULE_H_
#define TF_ACCUM_CC_RULES_RULE_H_

#include <cmath>
#include <string>

#include "cc/common/backend.h"
#include "cc/common/dtype.h"

namespace tf_accum::rules {

// A rule hides those of these that do not suit it.
struct Rule {
  // Whether a zero gradient leaves the variable and its slots as they are, so
  // that the rows which a sparse gradient lacks can be passed over.
  static bool IgnoresZeros(const UpdateRule&) { return false; }
  // What is wrong with hyperparameters that are finite, or nothing.
  static std::string Fault(const UpdateRule&) { return {}; }
};

TF_ACCUM_INLINE float SquareRoot(float x) { return sqrtf(x); }
TF_ACCUM_INLINE double SquareRoot(double x) { return sqrt(x); }

}  // namespace tf_accum::rules

#endif  // TF_ACCUM_CC_RULES_RULE_H_
