// A result that is either fine or an error with a message. A plain value.

#ifndef TF_ACCUM_CC_STATE_STATUS_H_
#define TF_ACCUM_CC_STATE_STATUS_H_

#include <cstdint>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace tf_accum {

// The numbers are TensorFlow's.
enum class Code {
  kOk = 0,
  kCancelled = 1,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kOutOfRange = 11,
  kInternal = 13,
};

struct [[nodiscard]] Status {
  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
};

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
Status Error(Code code, const Parts&... parts) {
  return {code, Text(parts...)};
}

template <typename... Parts>
Status Invalid(const Parts&... parts) {
  return Error(Code::kInvalidArgument, parts...);
}

// Adds to a refusal a sentence which says that nothing has changed. kInternal
// is no refusal, and makes no such promise.
inline Status Adding(Status status, const char* sentence) {
  if (!status.ok() && status.code != Code::kInternal) {
    status.message += std::string(" ") + sentence;
  }
  return status;
}

// Runs `f`, and reports a failed host allocation as an error.
template <typename F>
Status CatchingExhaustion(F&& f) {
  try {
    return f();
  } catch (const std::bad_alloc&) {
  } catch (const std::length_error&) {
  }
  return Error(Code::kResourceExhausted, "Out of host memory.");
}

#define TF_ACCUM_TRY(...)                       \
  do {                                          \
    ::tf_accum::Status status_ = (__VA_ARGS__); \
    if (!status_.ok()) return status_;          \
  } while (false)

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_STATUS_H_
