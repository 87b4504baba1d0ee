// Asks the system for huge pages. Holds no state.

#ifndef TF_ACCUM_CC_CPU_HUGE_PAGES_H_
#define TF_ACCUM_CC_CPU_HUGE_PAGES_H_

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace tf_accum::cpu {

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

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_HUGE_PAGES_H_
