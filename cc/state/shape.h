// Shapes, in which -1 is an unknown size. Plain values.

#ifndef TF_ACCUM_CC_STATE_SHAPE_H_
#define TF_ACCUM_CC_STATE_SHAPE_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

namespace tf_accum {

using Shape = std::vector<int64_t>;
// Empty if even the rank is unknown.
using PartialShape = std::optional<Shape>;

inline constexpr int64_t kMaxInt64 = std::numeric_limits<int64_t>::max();

// Sticks at kMaxInt64, which no allocation grants, rather than overflow.
inline int64_t Product(int64_t a, int64_t b) {
  int64_t result;
  return __builtin_mul_overflow(a, b, &result) ? kMaxInt64 : result;
}

// The product of the sizes from `axis` on, which must be known.
inline int64_t Elements(const Shape& shape, size_t axis = 0) {
  int64_t result = 1;
  for (; axis < shape.size(); ++axis) result = Product(result, shape[axis]);
  return result;
}

inline bool KnownFrom(const Shape& shape, size_t axis) {
  return axis <= shape.size() &&
         std::all_of(shape.begin() + axis, shape.end(),
                     [](int64_t size) { return size >= 0; });
}

// Compares the ranks, and the sizes from `axis` on.
inline bool Compatible(const Shape& a, const Shape& b, size_t axis = 0) {
  if (a.size() != b.size()) return false;
  for (; axis < a.size(); ++axis) {
    if (a[axis] != b[axis] && a[axis] != -1 && b[axis] != -1) return false;
  }
  return true;
}

inline std::string Describe(const Shape& shape) {
  std::string text = "[";
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i > 0) text += ", ";
    text += shape[i] == -1 ? "?" : std::to_string(shape[i]);
  }
  return text + "]";
}

inline std::string Describe(const PartialShape& shape) {
  return shape ? Describe(*shape) : "<unknown>";
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_SHAPE_H_
