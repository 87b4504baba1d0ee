// A device array beside the float64 values that it ought to hold. Mismatches
// are thrown as std::runtime_error. One thread only.

#ifndef TF_ACCUM_BENCHMARKS_GPU_ARRAY_H_
#define TF_ACCUM_BENCHMARKS_GPU_ARRAY_H_

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>
#include <vector>

#include "benchmarks/gpu/rig.h"
#include "cc/state/status.h"

namespace tf_accum::rig {

template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) throw std::runtime_error(Text(parts...));
}

inline std::mt19937_64& Random() {
  static std::mt19937_64 engine(1);
  return engine;
}

// What a result of size about 1 may be off by: one rounding for the 16-bit
// types, and a few for the others.
inline double Tolerance(DType dtype) {
  constexpr double kTolerances[] = {0x1.1p-11, 0x1.1p-8, 0x1p-20, 0x1p-48};
  return kTolerances[static_cast<int>(dtype)];
}

inline bool Near(double actual, double expected, double tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <=
         tolerance * std::max(1.0, std::abs(expected));
}

// Written apart from Widen, which is under test.
inline double Decode(uint16_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const double sign = bits >> 15 ? -1 : 1;
  if (exponent == top) return fraction ? NAN : sign * INFINITY;
  return sign * std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                           std::max(exponent, 1) - top / 2 - fraction_bits);
}
inline double Decode(Float16 x) { return Decode(x.bits, 10); }
inline double Decode(BFloat16 x) { return Decode(x.bits, 7); }
inline double Decode(double x) { return x; }

class Array {
 public:
  // Random values in [low, high), starting `offset` elements past an aligned
  // address, as a slice does.
  Array(DType dtype, int64_t size, int offset = 0, double low = -1,
        double high = 1)
      : expected(size),
        dtype_(dtype),
        lead_(offset * SizeOf(dtype)),
        memory_(Allocate(lead_ + size * SizeOf(dtype))) {
    std::uniform_real_distribution<double> uniform(low, high);
    for (double& value : expected) value = uniform(Random());
    Store();
  }

  void* data() const { return static_cast<char*>(memory_.get()) + lead_; }
  int64_t size() const { return static_cast<int64_t>(expected.size()); }
  DType dtype() const { return dtype_; }

  // Rounds `expected` to the array's type, and puts it on the device.
  void Store() {
    WithType(dtype_, [&](auto type) {
      using T = decltype(type);
      std::vector<T> values(expected.size());
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = Narrow<T>(static_cast<SumOf<T>>(expected[i]));
        expected[i] = Decode(values[i]);
      }
      Upload(data(), values.data(), values.size() * sizeof(T));
    });
  }

  // For memory that a kernel must write without reading.
  void Poison() {
    std::fill(expected.begin(), expected.end(), NAN);
    Store();
  }

  std::vector<double> Read() const {
    return WithType(dtype_, [&](auto type) {
      std::vector<decltype(type)> values(expected.size());
      Download(values.data(), data(), values.size() * sizeof(type));
      std::vector<double> result;
      for (auto value : values) result.push_back(Decode(value));
      return result;
    });
  }

  // `slack` multiplies the tolerance, for results of many operations.
  void Verify(const char* name, double slack = 1) const {
    const std::vector<double> actual = Read();
    const double tolerance = slack * Tolerance(dtype_);
    for (size_t i = 0; i < actual.size(); ++i) {
      if (Near(actual[i], expected[i], tolerance)) continue;
      Require(false, name, "[", i, "] of ", size(), " ", NameOf(dtype_), " is ",
              actual[i], ", which is off by ", actual[i] - expected[i], ".");
    }
    std::vector<unsigned char> lead(lead_);
    Download(lead.data(), memory_.get(), lead_);
    Require(std::count(lead.begin(), lead.end(), 0xff) == lead_,
            "The memory before ", name, " was written.");
  }

  std::vector<double> expected;

 private:
  DType dtype_;
  int lead_;
  std::shared_ptr<void> memory_;
};

}  // namespace tf_accum::rig

#endif  // TF_ACCUM_BENCHMARKS_GPU_ARRAY_H_
