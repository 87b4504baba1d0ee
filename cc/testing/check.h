// Assertions for the programs in this folder. They stay on under NDEBUG.

#ifndef TF_ACCUM_CC_TESTING_CHECK_H_
#define TF_ACCUM_CC_TESTING_CHECK_H_

#include <cstdio>
#include <cstdlib>

#include "cc/state/status.h"

namespace tf_accum::testing {

inline void Check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  std::abort();
}

inline void Check(const Status& status, const char*, const char* file,
                  int line) {
  Check(status.ok(), status.message.c_str(), file, line);
}

}  // namespace tf_accum::testing

// Takes a condition or a Status.
#define TF_ACCUM_CHECK(...) \
  ::tf_accum::testing::Check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

#endif  // TF_ACCUM_CC_TESTING_CHECK_H_
