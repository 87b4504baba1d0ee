// Checks what the backend asks of its stream. No kernel runs, so the tensors
// need no memory and can be of any size. Prints one line for each case.

#include <cstdio>
#include <string>
#include <type_traits>
#include <vector>

#include "cc/gpu/gpu_backend.h"

namespace tf_accum::gpu {
namespace {

struct Record {
  int launches = 0;
  int waits = 0;
  int64_t added = 0;  // Elements, so long as each chunk follows the last.
  bool broken = false;
};

// Never read.
float* const kBase = reinterpret_cast<float*>(uintptr_t{1} << 40);

struct RecordingStream {
  Record* record;

  template <typename Kernel>
  std::string Launch([[maybe_unused]] const Kernel& kernel, int) const {
    ++record->launches;
    if constexpr (std::is_same_v<Kernel, AddKernel>) {
      for (int i = 0; i < kernel.table.count; ++i) {
        if (kernel.table.entries[i].sum == kBase + record->added) {
          record->added += kernel.table.sizes[i];
        }
      }
    }
    return record->broken ? "The stream broke." : "";
  }

  std::string Copy(void*, const void*, size_t, bool) const {
    ++record->waits;
    return {};
  }
};

template <typename F>
void Case(const char* name, const F& f, bool broken = false, bool room = true) {
  Record record;
  record.broken = broken;
  GpuBackend<RecordingStream> backend({&record}, [room](int64_t) {
    return std::shared_ptr<void>(room ? kBase : nullptr, [](void*) {});
  });
  f(backend);
  std::printf("%s|%d|%d|%lld|%s\n", name, record.launches, record.waits,
              static_cast<long long>(record.added), backend.error().c_str());
}

auto Adding(int count, int64_t size, bool measure = false) {
  return [=](Backend& backend) {
    std::vector<AddJob> jobs;
    for (int i = 0; i < count; ++i) {
      jobs.push_back({kBase, kBase + i * size, size, DType::kFloat32, false});
    }
    backend.Add(jobs, 1, measure ? reinterpret_cast<double*>(kBase) : nullptr);
  };
}

void Take(Backend& backend) {
  backend.Divide({400, DivideJob{kBase, kBase, 6144, 2, DType::kFloat32}});
}

auto Updating(bool sparse_last) {
  return [=](Backend& backend) {
    UpdateJob job{};
    job.total = {kBase, nullptr, 6144, DType::kFloat32};
    job.variable = kBase;
    job.slots = {kBase, kBase};
    job.size = job.width = 6144;
    job.num_rows = job.variable_rows = 1;
    const int64_t row = 0;
    job.rows = &row;
    std::vector<UpdateJob> jobs(400, job);
    if (sparse_last) jobs.back().layout = Layout::kListedRows;
    backend.Update(jobs, {"adam", 1, 0, 0.9, 0.9, 1, 1, 1, 1, 1});
  };
}

void RunCases() {
  Case("add", Adding(400, 6144));
  Case("measured add", Adding(400, 6144, true));
  Case("empty add", Adding(400, 0, true));
  Case("huge add", Adding(2, (int64_t{1} << 32) + 5));
  Case("take", Take);
  Case("update", Updating(false));
  Case("broken stream", Adding(400, 6144), true);
  Case("add with no room", Adding(400, 6144, true), false, false);
  Case("update with no room", Updating(true), false, false);
}

}  // namespace
}  // namespace tf_accum::gpu

int main() { tf_accum::gpu::RunCases(); }
