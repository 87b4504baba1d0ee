// The arithmetic of cc/common/element.h on one pack, shared by the dense and
// the row kernels. `count` is the number of lanes in use. Holds no state.

#ifndef TF_ACCUM_CC_GPU_PACK_MATH_H_
#define TF_ACCUM_CC_GPU_PACK_MATH_H_

#include "cc/common/element.h"
#include "cc/gpu/pack.h"

namespace tf_accum::gpu {

// sum = (first ? 0 : sum) + scale * grad
template <typename T>
TF_ACCUM_KERNEL void AddPack(const Pack<T>& grad, SumOf<T> scale, bool first,
                             SumPack<T>& sum) {
  TF_ACCUM_UNROLL
  for (int k = 0; k < kLanes<T>; ++k) {
    const SumOf<T> term = Weighted(grad.lane[k], scale);
    sum.lane[k] = first ? term : sum.lane[k] + term;
  }
}

// Unused lanes are zero, so they add nothing.
template <typename T, int N>
TF_ACCUM_KERNEL double SquaredNorm(const Pack<T, N>& pack) {
  double total = 0;
  TF_ACCUM_UNROLL
  for (int k = 0; k < N; ++k) total += Squared(Widen(pack.lane[k]));
  return total;
}

// See DivideJob.
template <typename T>
TF_ACCUM_KERNEL void DividePack(const SumOf<T>* sum, SumOf<T> divisor, T* out,
                                int count) {
  Pack<T> result{};
  if (sum) {
    const SumPack<T> sums = Load<kLanes<T>>(sum, count);
    TF_ACCUM_UNROLL
    for (int k = 0; k < kLanes<T>; ++k) {
      result.lane[k] = Divided<T>(sums.lane[k], divisor);
    }
  }
  Store(result, out, count);
}

// Keeps a null pointer null.
template <typename T>
TF_ACCUM_INLINE T* Offset(T* base, int64_t elements) {
  return base ? base + elements : nullptr;
}

// See Total.
template <typename T>
TF_ACCUM_KERNEL Pack<T> LoadTotal(const T* sum, const T* grad, T scale,
                                  int count) {
  Pack<T> total{};
  if (sum) total = Load<kLanes<T>>(sum, count);
  if (grad) AddPack(Load<kLanes<T>>(grad, count), scale, !sum, total);
  return total;
}

// What an update writes, and the settings that are its variable's own.
template <typename T>
struct Target {
  T* variable;
  T* m;
  T* v;
  T factor;
  bool decay;
};

template <Rule kRule, typename T>
TF_ACCUM_KERNEL void UpdatePack(const Coefficients<T>& c, const Pack<T>& total,
                                const Target<T>& target, int64_t at,
                                int count) {
  constexpr int N = kLanes<T>;
  Pack<T> variable = Load<N>(target.variable + at, count), m{}, v{};
  if constexpr (kRule != Rule::kSgd) m = Load<N>(target.m + at, count);
  if constexpr (kRule == Rule::kAdam) v = Load<N>(target.v + at, count);
  TF_ACCUM_UNROLL
  for (int k = 0; k < N; ++k) {
    UpdateElement<kRule>(c, total.lane[k], target.factor, target.decay,
                         variable.lane[k], m.lane[k], v.lane[k]);
  }
  Store(variable, target.variable + at, count);
  if constexpr (kRule != Rule::kSgd) Store(m, target.m + at, count);
  if constexpr (kRule == Rule::kAdam) Store(v, target.v + at, count);
}

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_PACK_MATH_H_
