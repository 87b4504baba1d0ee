// A pack is the few neighbouring elements that one thread handles at a time.
// Holds no state.
//
// Which thread gets an element never depends on an address, so a slice gives
// the same bits as an aligned tensor. Only the width of the accesses differs.

#ifndef TF_ACCUM_CC_GPU_PACK_H_
#define TF_ACCUM_CC_GPU_PACK_H_

#include <cstdint>

#include "cc/common/dtype.h"
#include "cc/gpu/block.h"

#ifdef __CUDACC__
#define TF_ACCUM_UNROLL _Pragma("unroll")
#else
#define TF_ACCUM_UNROLL
#endif

namespace tf_accum::gpu {

constexpr int kAccessBytes = 16;

template <typename T>
constexpr int kLanes = kAccessBytes / sizeof(T);

template <typename T, int N = kLanes<T>>
struct alignas(kAccessBytes) Pack {
  T lane[N];
};

// The sums that go with a Pack<T>.
template <typename T>
using SumPack = Pack<SumOf<T>, kLanes<T>>;

// The unit of a wide access.
#ifdef __CUDACC__
using Access = uint4;
// nvcc merges a plain assignment with the narrow stores beside it, and so
// splits it into lanes.
TF_ACCUM_KERNEL void StoreWide(Access access, Access* to) {
  __stwb(to, access);
}
#else
struct __attribute__((aligned(kAccessBytes), may_alias)) Access {
  unsigned char bytes[kAccessBytes];
};
inline void StoreWide(Access access, Access* to) { *to = access; }
#endif

template <int N>
TF_ACCUM_KERNEL bool IsWide(const void* address, int count) {
  return count == N && reinterpret_cast<uintptr_t>(address) % kAccessBytes == 0;
}

// Reads `count` elements, which is at most N. The other lanes are zero.
template <int N, typename T>
TF_ACCUM_KERNEL Pack<T, N> Load(const T* from, int count) {
  Pack<T, N> pack;
  if (IsWide<N>(from, count)) {
    TF_ACCUM_UNROLL
    for (int k = 0; k < N; k += kLanes<T>) {
      const Access access = *reinterpret_cast<const Access*>(from + k);
      memcpy(pack.lane + k, &access, kAccessBytes);
    }
  } else {
    TF_ACCUM_UNROLL
    for (int k = 0; k < N; ++k) pack.lane[k] = k < count ? from[k] : T{};
  }
  return pack;
}

template <int N, typename T>
TF_ACCUM_KERNEL void Store(const Pack<T, N>& pack, T* to, int count) {
  if (IsWide<N>(to, count)) {
    TF_ACCUM_UNROLL
    for (int k = 0; k < N; k += kLanes<T>) {
      Access access;
      memcpy(&access, pack.lane + k, kAccessBytes);
      StoreWide(access, reinterpret_cast<Access*>(to + k));
    }
  } else {
    TF_ACCUM_UNROLL
    for (int k = 0; k < N; ++k) {
      if (k < count) to[k] = pack.lane[k];
    }
  }
}

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_PACK_H_
