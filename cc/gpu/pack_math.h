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

// What an update by the rule R writes, and its variable's own settings.
template <typename R, typename T>
struct Target {
  T* tensors[1 + R::kSlots];  // The variable, then its slots.
  T factor;
  bool decay;
};

// The gradients that a rule gets, and their squares.
template <typename T>
struct Gradients {
  Pack<T> g, square;

  // Takes in one slice's total. See UpdateJob.
  TF_ACCUM_KERNEL void Include(const Coefficients<T>& c, const Pack<T>& total,
                               T factor, bool first, bool squares_sum) {
    TF_ACCUM_UNROLL
    for (int k = 0; k < kLanes<T>; ++k) {
      const T own = c.Gradient(total.lane[k], factor);
      const T sum = g.lane[k] = first ? own : g.lane[k] + own;
      square.lane[k] =
          first || squares_sum ? sum * sum : square.lane[k] + own * own;
    }
  }
};

template <typename R, typename T>
TF_ACCUM_KERNEL void UpdatePack(const R& rule, const Coefficients<T>& c,
                                const Gradients<T>& gradients,
                                const Target<R, T>& target, int64_t at,
                                int count) {
  constexpr int N = kLanes<T>, kTensors = 1 + R::kSlots;
  Pack<T> packs[kTensors];
  TF_ACCUM_UNROLL
  for (int t = 0; t < kTensors; ++t)
    packs[t] = Load<N>(target.tensors[t] + at, count);
  TF_ACCUM_UNROLL
  for (int k = 0; k < N; ++k) {
    T own[kTensors];
    TF_ACCUM_UNROLL
    for (int t = 0; t < kTensors; ++t) own[t] = packs[t].lane[k];
    own[0] = c.Decayed(own[0], target.decay);
    rule.Step(gradients.g.lane[k], gradients.square.lane[k], own[0], own + 1);
    TF_ACCUM_UNROLL
    for (int t = 0; t < kTensors; ++t) packs[t].lane[k] = own[t];
  }
  TF_ACCUM_UNROLL
  for (int t = 0; t < kTensors; ++t)
    Store(packs[t], target.tensors[t] + at, count);
}

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_PACK_MATH_H_
