// All that a window needs from the device it lives on: memory and arithmetic.
// Through this the state knows neither TensorFlow nor CUDA.

#ifndef TF_ACCUM_CC_STATE_DEVICE_H_
#define TF_ACCUM_CC_STATE_DEVICE_H_

#include <cstdint>
#include <memory>

#include "cc/common/backend.h"
#include "cc/state/status.h"

namespace tf_accum {

// Uninitialised device memory. It outlives the Device that made it.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;
  virtual int64_t size() const = 0;
  // False while a tensor that was handed to a user shares the memory.
  virtual bool exclusive() const = 0;
};

using BufferPtr = std::shared_ptr<Buffer>;

// Whether `buffer` may be written, because nobody else can see it.
inline bool IsSoleOwner(const BufferPtr& buffer) {
  // use_count() alone is a relaxed read. Releasing a copy is what orders our
  // writes after the reads of an owner on another thread that has just let go.
  return BufferPtr(buffer).use_count() == 2 && buffer->exclusive();
}

// Made for one op call, and used by one thread at a time.
class Device {
 public:
  virtual ~Device() = default;
  virtual Backend& backend() = 0;

  Status Allocate(DType dtype, int64_t size, BufferPtr* buffer) {
    // Far above any real memory, and far below overflow in bytes.
    constexpr int64_t kLimit = int64_t{1} << 48;
    *buffer = size >= 0 && size <= kLimit ? TryAllocate(dtype, size) : nullptr;
    if (*buffer) return {};
    return Error(Code::kResourceExhausted, "Cannot allocate ", size, " ",
                 NameOf(dtype), " elements.");
  }

  // Whether the backend's work was accepted by the device.
  Status status() {
    const std::string error = backend().error();
    return error.empty() ? Status{} : Error(Code::kInternal, error);
  }

 private:
  // Null if there is no room.
  virtual BufferPtr TryAllocate(DType dtype, int64_t size) = 0;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_DEVICE_H_
