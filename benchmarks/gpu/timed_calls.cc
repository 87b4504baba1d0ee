// The calls that timing.py times, on float32 tensors that it owns. Each makes
// its backend and its jobs anew, as an op does, and returns an error or "",
// which lasts until the next call. One thread only.

#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "benchmarks/gpu/rig.h"

namespace tf_accum::rig {
namespace {

struct Tensor {
  int64_t size;
  void *grad, *sum, *variable, *m, *v;
};

template <typename F>
const char* Call(void* stream, const F& f) {
  static std::string error;
  const auto backend = MakeBackend(stream, std::numeric_limits<int>::max());
  f(*backend);
  error = backend->error();
  return error.c_str();
}

AddJob AddJobOf(const Tensor& t) {
  return {t.grad, t.sum, t.size, DType::kFloat32, false};
}

}  // namespace

extern "C" {

const char* add(void* stream, const void* list, int64_t count, double scale) {
  const Tensor* const tensors = static_cast<const Tensor*>(list);
  std::vector<AddJob> jobs;
  jobs.reserve(count);
  for (int64_t i = 0; i < count; ++i) jobs.push_back(AddJobOf(tensors[i]));
  return Call(stream, [&](Backend& b) { b.Add(jobs, scale, nullptr); });
}

const char* add_each(void* stream, const void* list, int64_t count,
                     double scale) {
  const Tensor* const tensors = static_cast<const Tensor*>(list);
  return Call(stream, [&](Backend& b) {
    for (int64_t i = 0; i < count; ++i) {
      b.Add({AddJobOf(tensors[i])}, scale, nullptr);
    }
  });
}

// Reads the gradient but no sum, which is the traffic of PyTorch's step.
const char* adamw(void* stream, const void* list, int64_t count, double rate) {
  const Tensor* const tensors = static_cast<const Tensor*>(list);
  std::vector<UpdateJob> jobs(count);
  for (int64_t i = 0; i < count; ++i) {
    const Tensor& t = tensors[i];
    UpdateJob& job = jobs[i];
    job.total = {nullptr, t.grad, t.size, DType::kFloat32};
    job.variable = t.variable;
    job.slots = {t.m, t.v};
    job.size = t.size;
    job.factor = 1;
    job.decay = true;
    job.layout = Layout::kDense;
  }
  const UpdateRule rule{"adam", rate,     0.01, 0.9, 0.999,
                        1e-8,   INFINITY, 1,    1,   1};
  return Call(stream, [&](Backend& b) { b.Update(jobs, rule); });
}

}  // extern "C"

}  // namespace tf_accum::rig
