// The inner loops, written so that the compiler vectorises them for whichever
// instruction set they are inlined into. They own nothing.

#ifndef TF_ACCUM_CC_CPU_LOOPS_H_
#define TF_ACCUM_CC_CPU_LOOPS_H_

#include <cstdint>
#include <type_traits>

#include "cc/common/element.h"

namespace tf_accum::cpu {

// Calls `f` with std::true_type or std::false_type, to keep a test out of a
// loop.
template <typename F>
inline auto WithFlag(bool flag, F&& f) {
  return flag ? f(std::true_type{}) : f(std::false_type{});
}

// The sum of element(i)^2. A fixed number of lanes gives every instruction set
// the same order of additions.
template <typename F>
inline double SumOfSquares(int64_t size, F&& element) {
  constexpr int kLanes = 32;
  double lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
#pragma GCC unroll 1
#pragma GCC ivdep
    for (int k = 0; k < kLanes; ++k) lanes[k] += Squared(element(i + k));
  }
  double total = 0;
  for (; i < size; ++i) total += Squared(element(i));
  // In halves, since one chain of additions would be most of a short row's
  // time.
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) lanes[k] += lanes[k + half];
  }
  return total + lanes[0];
}

// Returns the sum of grad^2 if `measure`, and otherwise 0.
template <typename T>
inline double AddLoop(const T* __restrict grad, SumOf<T>* __restrict sum,
                      int64_t size, SumOf<T> scale, bool first, bool measure) {
  return WithFlag(first, [=](auto is_first) {
    const auto add = [=](int64_t i) {
      const T element = grad[i];
      const SumOf<T> term = Weighted(element, scale);
      sum[i] = is_first ? term : sum[i] + term;
      return Widen(element);
    };
    if (measure) return SumOfSquares(size, add);
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) add(i);
    return 0.0;
  });
}

// `out` is either the same memory as `sum` or apart from it.
template <typename T>
inline void DivideLoop(const SumOf<T>* sum, T* out, int64_t size,
                       SumOf<T> divisor) {
#pragma GCC ivdep
  for (int64_t i = 0; i < size; ++i) out[i] = Divided<T>(sum[i], divisor);
}

// Calls `f` with a function from i to element i of a Total.
template <typename T, typename F>
inline auto WithTotal(const T* sum, const T* grad, T scale, F&& f) {
  if (sum && grad) {
    return f([=](int64_t i) { return sum[i] + Weighted(grad[i], scale); });
  }
  if (sum) return f([=](int64_t i) { return sum[i]; });
  if (grad) return f([=](int64_t i) { return Weighted(grad[i], scale); });
  return f([](int64_t) { return T{0}; });
}

template <typename T>
inline void AverageLoop(T* __restrict variable, T* __restrict average,
                        int64_t size, T momentum, bool overwrite) {
  WithFlag(overwrite, [=](auto overwrites) {
    for (int64_t i = 0; i < size; ++i) {
      average[i] = Averaged(average[i], variable[i], momentum);
      if (overwrites) variable[i] = average[i];
    }
  });
}

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_LOOPS_H_
