// Makes a stream's CUDA context current on this thread while the object lives.
//
// TensorFlow does that around an op, but a waiting take is served by whichever
// thread makes it ready, which may be the timer's. cudaSetDevice will not do:
// it cannot give a thread back its lack of a context, and trying to would claim
// memory on GPU 0.

#ifndef TF_ACCUM_CC_GPU_CONTEXT_H_
#define TF_ACCUM_CC_GPU_CONTEXT_H_

#include <dlfcn.h>

#include <string>

namespace tf_accum::gpu {

class StreamContext {
 public:
  explicit StreamContext(void* stream) {
    // Work on the default stream would race with the caller's.
    if (!stream) {
      error_ = "This GPU has no CUDA stream. Put the accumulator on the CPU.";
      return;
    }
    const Driver& driver = Driver::Get();
    if (!driver.context_of || !driver.push || !driver.pop) {
      error_ = "Cannot load libcuda.so.1. Install the NVIDIA driver.";
      return;
    }
    void* context = nullptr;
    int code = driver.context_of(stream, &context);
    if (code == 0) code = driver.push(context);
    pushed_ = code == 0;
    if (!pushed_) {
      error_ = "CUDA failed to enter the stream's context (driver error " +
               std::to_string(code) + ").";
    }
  }

  StreamContext(const StreamContext&) = delete;
  StreamContext& operator=(const StreamContext&) = delete;

  ~StreamContext() {
    void* context;
    if (pushed_) Driver::Get().pop(&context);
  }

  const std::string& error() const { return error_; }

 private:
  // Found at run time, so that the library loads where there is no driver.
  struct Driver {
    int (*context_of)(void* stream, void** context) = nullptr;
    int (*push)(void* context) = nullptr;
    int (*pop)(void** context) = nullptr;

    Driver() {
      void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
      if (!library) return;
      Find(library, "cuStreamGetCtx", context_of);
      Find(library, "cuCtxPushCurrent_v2", push);
      Find(library, "cuCtxPopCurrent_v2", pop);
    }

    template <typename Function>
    static void Find(void* library, const char* name, Function& function) {
      function = reinterpret_cast<Function>(dlsym(library, name));
    }

    static const Driver& Get() {
      static const Driver driver;
      return driver;
    }
  };

  bool pushed_ = false;
  std::string error_;
};

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_CONTEXT_H_
