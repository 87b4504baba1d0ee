// Asks the system for huge pages of host memory. Holds no state.

#ifndef TF_ACCUM_CC_COMMON_HUGE_PAGES_H_
#define TF_ACCUM_CC_COMMON_HUGE_PAGES_H_

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_accum {

// With small pages, rows at random addresses cost a page walk each, and a new
// buffer a fault every 4 KiB. It is only advice, so failure does not matter.
inline void AdviseHugePages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kMask = (uintptr_t{2} << 20) - 1;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kMask) & ~kMask;
  const uintptr_t end = (start + bytes) & ~kMask;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

// A vector that may be large, and is used at random places.
template <typename T>
std::vector<T> HugeVector(size_t size, T value) {
  std::vector<T> result;
  result.reserve(size);
  AdviseHugePages(result.data(), size * sizeof(T));
  result.assign(size, value);
  return result;
}

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_COMMON_HUGE_PAGES_H_
