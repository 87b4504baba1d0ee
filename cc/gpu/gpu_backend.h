// The Backend for GPUs: turns jobs into launches. It keeps nothing between
// calls but its first error.
//
// A Stream runs work in order. Each of its methods returns what went wrong, or
// an empty string:
//   Launch(kernel, blocks)           does not wait
//   Copy(to, from, bytes, upload)    waits, so the host's side may then go
// The real one is in cuda_backend.cu, and tests have one that runs on the host.

#ifndef TF_ACCUM_CC_GPU_GPU_BACKEND_H_
#define TF_ACCUM_CC_GPU_GPU_BACKEND_H_

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cc/common/backend.h"
#include "cc/common/chunks.h"
#include "cc/gpu/dense_kernels.h"
#include "cc/gpu/row_checks.h"
#include "cc/gpu/row_kernels.h"
#include "cc/gpu/scratch.h"
#include "cc/rules/rules.h"

namespace tf_accum::gpu {

// Keeps the offsets within a chunk, which kernels hold as int, below 2^30.
constexpr int kMaxBlocks = (1 << 30) / kTile;

template <typename Stream>
class GpuBackend : public Backend {
 public:
  // `max_blocks` caps a launch. With a low one, small tensors span launches.
  GpuBackend(Stream stream, Scratch scratch, int max_blocks = kMaxBlocks)
      : stream_(std::move(stream)),
        scratch_(std::move(scratch)),
        max_blocks_(std::clamp(max_blocks, 1, kMaxBlocks)) {}

  void Add(const std::vector<AddJob>& jobs, double scale,
           double* squared_norm) override {
    const int64_t blocks = squared_norm ? CountBlocks(jobs) : 0;
    const std::shared_ptr<double> squares = Allocate<double>(blocks);
    AddKernel kernel{};
    kernel.scale = scale;
    LaunchChunks(
        kernel, jobs,
        [](const AddJob& job, int64_t at) -> AddKernel::Entry {
          return {Skip(job.grad, at, job.dtype),
                  Skip(job.sum, at, SumType(job.dtype)), job.dtype, job.first};
        },
        [&](int64_t done) { kernel.squares = Offset(squares.get(), done); });
    if (squares) Launch(TotalKernel{squares.get(), blocks, squared_norm}, 1);
  }

  void Divide(const std::vector<DivideJob>& jobs) override {
    DivideKernel kernel{};
    LaunchChunks(kernel, jobs,
                 [](const DivideJob& job, int64_t at) -> DivideKernel::Entry {
                   return {Skip(job.sum, at, SumType(job.dtype)),
                           Skip(job.out, at, job.dtype), job.divisor,
                           job.dtype};
                 });
  }

  void AddRows(const AddRowsJob& job, double scale,
               double* squared_norm) override {
    if (job.groups <= 0 || job.width <= 0 || !Check(CheckRows(job))) return;
    const Lists lists = Upload({{job.targets, job.groups},
                                {job.starts, job.groups + 1},
                                {job.sources, job.starts[job.groups]}});
    WithType(job.dtype, [&](auto type) {
      using T = decltype(type);
      const RowGrid<T> grid{job.groups, job.width};
      const int blocks = CountBlocks(grid);
      const auto squares = Allocate<double>(squared_norm ? blocks : 0);
      Launch(AddRowsKernel<T>{grid, static_cast<const T*>(job.grad),
                              static_cast<SumOf<T>*>(job.sum), lists.at[0],
                              lists.at[1], lists.at[2], job.first_new,
                              static_cast<SumOf<T>>(scale), squares.get()},
             blocks);
      if (squares) Launch(TotalKernel{squares.get(), blocks, squared_norm}, 1);
    });
  }

  void MoveRows(const MoveRowsJob& job) override {
    if (job.rows <= 0 || job.width <= 0 || !Check(CheckRows(job))) return;
    const Lists lists = Upload({{job.targets, job.rows},
                                {job.sources, job.rows},
                                {job.divisors, job.rows}});
    WithType(job.dtype, [&](auto type) {
      using T = decltype(type);
      const RowGrid<T> grid{job.rows, job.width};
      Launch(
          MoveRowsKernel<T>{grid, static_cast<const SumOf<T>*>(job.sum),
                            static_cast<T*>(job.out), lists.at[0], lists.at[1],
                            reinterpret_cast<const double*>(lists.at[2]),
                            job.divisor},
          CountBlocks(grid));
    });
  }

  std::vector<double> SquaredNorms(const std::vector<Total>& totals,
                                   double scale) override {
    std::vector<double> parts(CountBlocks(totals)), norms(totals.size());
    const std::shared_ptr<double> squares = Allocate<double>(parts.size());
    if (!squares) return norms;
    NormKernel kernel{};
    kernel.scale = scale;
    LaunchChunks(
        kernel, totals,
        [](const Total& total, int64_t at) -> NormKernel::Entry {
          return {Skip(total.sum, at, total.dtype),
                  Skip(total.grad, at, total.dtype), total.dtype};
        },
        [&](int64_t done) { kernel.squares = squares.get() + done; });
    Copy(parts.data(), squares.get(), parts.size() * sizeof(double), false);
    size_t next = 0;
    for (size_t i = 0; i < totals.size(); ++i) {
      const size_t end = next + Pieces(totals[i].size, kTile);
      while (next < end) norms[i] += parts[next++];
    }
    return norms;
  }

  void Update(const std::vector<UpdateJob>& jobs,
              const UpdateRule& rule) override {
    // All that can be refused comes first, so that no variable moves alone.
    std::vector<Lists> lists(jobs.size());
    for (size_t i = 0; i < jobs.size(); ++i) {
      const UpdateJob& job = jobs[i];
      if (job.layout == Layout::kDense || job.size == 0) continue;
      if (!Check(CheckRows(job))) return;
      lists[i] =
          Upload({{job.rows, job.num_rows},
                  {job.positions, job.num_rows},
                  {job.starts, job.num_rows + 1},
                  {job.sources, job.starts ? job.starts[job.num_rows] : 0}});
    }
    const auto update = [&](auto type, DType dtype) {
      using T = decltype(type);
      rules::With<T>(rule, [&](auto own) {
        this->UpdateType(jobs, lists, dtype, own, Coefficients<T>(rule));
      });
    };
    update(0.0f, DType::kFloat32);
    update(0.0, DType::kFloat64);
  }

  void Average(const std::vector<AverageJob>& jobs, double momentum,
               bool overwrite) override {
    AverageKernel kernel{};
    kernel.momentum = momentum;
    kernel.overwrite = overwrite;
    LaunchChunks(kernel, jobs,
                 [](const AverageJob& job, int64_t at) -> AverageKernel::Entry {
                   return {Skip(job.variable, at, job.dtype),
                           Skip(job.average, at, job.dtype), job.dtype};
                 });
  }

  std::string error() const override { return error_; }

 private:
  // A host array of 8-byte elements, or null.
  struct HostList {
    const void* data;
    int64_t size;
  };

  // Device copies of host lists. Null stays null.
  struct Lists {
    std::shared_ptr<int64_t> memory;
    std::vector<const int64_t*> at;
  };

  template <typename Void>
  static Void* Skip(Void* base, int64_t elements, DType dtype) {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return Offset(static_cast<Byte*>(base), elements * SizeOf(dtype));
  }

  template <typename R, typename T>
  static Target<R, T> TargetOf(const UpdateJob& job, int64_t at) {
    Target<R, T> target{{}, static_cast<T>(job.factor), job.decay};
    for (int t = 0; t <= R::kSlots; ++t) {
      target.tensors[t] =
          static_cast<T*>(t ? job.slots[t - 1] : job.variable) + at;
    }
    return target;
  }

  template <typename Job>
  static int64_t CountBlocks(const std::vector<Job>& jobs) {
    int64_t blocks = 0;
    for (const Job& job : jobs) blocks += Pieces(job.size, kTile);
    return blocks;
  }

  template <typename T>
  int CountBlocks(const RowGrid<T>& grid) const {
    return std::min<int64_t>(Pieces(grid.packs(), kThreads), max_blocks_);
  }

  // Records the first fault, and tells whether there has been none.
  bool Check(std::string fault) {
    if (error_.empty()) error_ = std::move(fault);
    return error_.empty();
  }

  // Null if `size` is 0, and after a fault.
  template <typename T>
  std::shared_ptr<T> Allocate(int64_t size) {
    if (size == 0 || !error_.empty()) return nullptr;
    const int64_t bytes = size * sizeof(T);
    std::shared_ptr<void> memory = scratch_(bytes);
    if (!memory) {
      Check("The GPU has no room for " + std::to_string(bytes) +
            " bytes of working memory.");
    }
    return std::static_pointer_cast<T>(memory);
  }

  void Copy(void* to, const void* from, size_t bytes, bool upload) {
    if (error_.empty()) Check(stream_.Copy(to, from, bytes, upload));
  }

  // Joins the lists, because each copy waits for the device.
  Lists Upload(std::initializer_list<HostList> lists) {
    int64_t size = 0;
    for (const HostList& list : lists) size += list.data ? list.size : 0;
    Lists result{Allocate<int64_t>(size), {}};
    std::vector<int64_t> joined(size);
    int64_t next = 0;
    for (const HostList& list : lists) {
      const bool used = result.memory && list.data && list.size > 0;
      result.at.push_back(used ? result.memory.get() + next : nullptr);
      if (!used) continue;
      std::memcpy(&joined[next], list.data, list.size * sizeof(int64_t));
      next += list.size;
    }
    if (next > 0) {
      Copy(result.memory.get(), joined.data(), next * sizeof(int64_t), true);
    }
    return result;
  }

  template <typename Kernel>
  void Launch(const Kernel& kernel, int blocks) {
    static_assert(sizeof(Kernel) <= kArgumentBytes);
    if (error_.empty()) Check(stream_.Launch(kernel, blocks));
  }

  // Launches `kernel` as often as its table needs to cover `jobs`.
  // entry(job, offset) describes a chunk, and prepare(blocks so far) runs
  // before each launch.
  template <typename Kernel, typename Job, typename MakeEntry,
            typename Prepare = void (*)(int64_t)>
  void LaunchChunks(
      Kernel& kernel, const std::vector<Job>& jobs, const MakeEntry& entry,
      const Prepare& prepare = [](int64_t) {}) {
    auto& table = kernel.table;
    constexpr size_t kCapacity = decltype(kernel.table)::kCapacity;
    const ChunkPlan plan = PlanChunks(jobs, {kTile, max_blocks_, kCapacity});
    int64_t done = 0;
    for (size_t batch = 0; batch < plan.batches(); ++batch) {
      table.count = 0;
      for (size_t i = plan.starts[batch]; i < plan.starts[batch + 1]; ++i) {
        const Chunk& chunk = plan.chunks[i];
        table.Append(entry(jobs[chunk.job], chunk.begin),
                     static_cast<int>(chunk.size));
      }
      prepare(done);
      Launch(kernel, table.blocks());
      done += table.blocks();
    }
  }

  // Runs the jobs that have `dtype`, which T stands for.
  template <typename R, typename T>
  void UpdateType(const std::vector<UpdateJob>& jobs,
                  const std::vector<Lists>& lists, DType dtype, const R& rule,
                  const Coefficients<T>& coefficients) {
    std::vector<UpdateJob> dense;
    for (size_t i = 0; i < jobs.size(); ++i) {
      const UpdateJob& job = jobs[i];
      if (job.total.dtype != dtype || job.size == 0) continue;
      if (job.layout == Layout::kDense) {
        dense.push_back(job);
        continue;
      }
      const bool all_rows = job.layout == Layout::kAllRows;
      const RowGrid<T> grid{all_rows ? job.variable_rows : job.num_rows,
                            job.width};
      const std::vector<const int64_t*>& at = lists[i].at;
      Launch(UpdateRowsKernel<R, T>{grid, static_cast<const T*>(job.total.sum),
                                    static_cast<const T*>(job.total.grad),
                                    TargetOf<R, T>(job, 0), at[0], at[1], at[2],
                                    at[3], job.num_rows, all_rows,
                                    job.squares_sum, coefficients, rule},
             CountBlocks(grid));
    }
    using Kernel = UpdateKernel<R, T>;
    Kernel kernel{};
    kernel.coefficients = coefficients;
    kernel.rule = rule;
    LaunchChunks(kernel, dense, [](const UpdateJob& job, int64_t at) {
      return typename Kernel::Entry{
          Offset(static_cast<const T*>(job.total.sum), at),
          Offset(static_cast<const T*>(job.total.grad), at),
          TargetOf<R, T>(job, at)};
    });
  }

  Stream stream_;
  const Scratch scratch_;
  const int max_blocks_;
  std::string error_;
};

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_GPU_BACKEND_H_
