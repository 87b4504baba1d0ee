// The element types, and conversions that vectorise and also run on a GPU.
// Holds no state.

#ifndef TF_ACCUM_CC_COMMON_DTYPE_H_
#define TF_ACCUM_CC_COMMON_DTYPE_H_

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define TF_ACCUM_INLINE __host__ __device__ __forceinline__
#else
#define TF_ACCUM_INLINE inline __attribute__((always_inline))
#endif

namespace tf_accum {

// The numbers are part of the stored format.
enum class DType : uint8_t {
  kFloat16 = 0,
  kBFloat16 = 1,
  kFloat32 = 2,
  kFloat64 = 3,
};

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which gradients of type T are summed.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

TF_ACCUM_INLINE DType SumType(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

TF_ACCUM_INLINE int SizeOf(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

inline const char* NameOf(DType dtype) {
  static constexpr const char* kNames[] = {"float16", "bfloat16", "float32",
                                           "float64"};
  return kNames[static_cast<int>(dtype)];
}

// Calls `f` with a value of the C++ type that `dtype` stands for.
template <typename F>
inline auto WithType(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat16:
      return f(Float16{});
    case DType::kBFloat16:
      return f(BFloat16{});
    case DType::kFloat32:
      return f(float{});
    default:
      return f(double{});
  }
}

template <typename To, typename From>
TF_ACCUM_INLINE To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

TF_ACCUM_INLINE float Widen(float x) { return x; }
TF_ACCUM_INLINE double Widen(double x) { return x; }
TF_ACCUM_INLINE float Widen(BFloat16 x) {
  return BitCast<float>(static_cast<uint32_t>(x.bits) << 16);
}

// No step makes a subnormal float, which TensorFlow's threads flush to zero.
TF_ACCUM_INLINE float Widen(Float16 x) {
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t bias = magnitude >= 0x7c00u ? 224u << 23 : 112u << 23;
  const uint32_t normal = (magnitude << 13) + bias;
  const uint32_t tiny = BitCast<uint32_t>(
      static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  const uint32_t sign = (x.bits & 0x8000u) << 16;
  return BitCast<float>(sign | (magnitude < 0x400u ? tiny : normal));
}

// Rounds to the nearest T, ties to even.
template <typename T>
TF_ACCUM_INLINE T Narrow(SumOf<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = BitCast<uint32_t>(x);
    const uint32_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    const bool nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return {static_cast<uint16_t>(nan ? 0x7fc0u : rounded)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const uint32_t bits = BitCast<uint32_t>(x);
    const uint32_t magnitude = bits & 0x7fffffffu;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this
    // addition does the rounding.
    const uint32_t tiny =
        BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000u;
    const uint32_t normal =
        (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
    const uint32_t huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    const uint32_t finite = magnitude < (113u << 23) ? tiny : normal;
    const uint32_t result = magnitude >= (143u << 23) ? huge : finite;
    return {static_cast<uint16_t>(result | ((bits >> 16) & 0x8000u))};
  } else {
    return x;
  }
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_DTYPE_H_
