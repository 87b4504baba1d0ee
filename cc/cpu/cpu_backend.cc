#include "cc/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cc/cpu/loops.h"
#include "cc/cpu/tasks.h"

namespace tf_accum::cpu {
namespace {

// The squared norm of the total of one group's rows.
template <typename T>
double GroupSquaredNorm(const AddRowsJob& job, int64_t group) {
  constexpr int64_t kBlock = 256;
  const int64_t start = job.starts[group];
  if (job.starts[group + 1] == start + 1) {
    const T* row = At<T>(job.grad, job.sources[start] * job.width);
    return SumOfSquares(job.width, [=](int64_t i) { return Widen(row[i]); });
  }
  double result = 0;
  for (int64_t column = 0; column < job.width; column += kBlock) {
    const int64_t size = std::min(kBlock, job.width - column);
    SumOf<T> total[kBlock];
    for (int64_t i = start; i < job.starts[group + 1]; ++i) {
      AddLoop<T>(At<T>(job.grad, job.sources[i] * job.width + column), total,
                 size, 1, i == start, false);
    }
    result += SumOfSquares(size, [&](int64_t i) { return total[i]; });
  }
  return result;
}

}  // namespace

void CpuBackend::Add(const std::vector<AddJob>& jobs, double scale,
                     double* squared_norm) {
  const ChunkPlan plan = PlanChunks(jobs, kLimits);
  std::vector<double> parts(squared_norm ? plan.chunks.size() : 0);
  ForEachChunk(threads_, plan, [&](size_t i, const Chunk& chunk) {
    const AddJob& job = jobs[chunk.job];
    const double part = WithType(job.dtype, [&](auto type) {
      using T = decltype(type);
      return AddLoop<T>(At<T>(job.grad, chunk.begin),
                        At<SumOf<T>>(job.sum, chunk.begin), chunk.size,
                        static_cast<SumOf<T>>(scale), job.first, squared_norm);
    });
    if (squared_norm) parts[i] = part;
  });
  if (squared_norm) {
    *squared_norm += std::accumulate(parts.begin(), parts.end(), 0.0);
  }
}

void CpuBackend::Divide(const std::vector<DivideJob>& jobs) {
  const ChunkPlan plan = PlanChunks(jobs, kLimits);
  ForEachChunk(threads_, plan, [&](size_t, const Chunk& chunk) {
    const DivideJob& job = jobs[chunk.job];
    WithType(job.dtype, [&](auto type) {
      using T = decltype(type);
      T* out = static_cast<T*>(job.out) + chunk.begin;
      if (job.sum) {
        DivideLoop<T>(At<SumOf<T>>(job.sum, chunk.begin), out, chunk.size,
                      static_cast<SumOf<T>>(job.divisor));
      } else {
        std::memset(out, 0, chunk.size * sizeof(T));
      }
    });
  });
}

void CpuBackend::AddRows(const AddRowsJob& job, double scale,
                         double* squared_norm) {
  std::vector<double> parts(squared_norm ? job.groups : 0);
  WithType(job.dtype, [&](auto type) {
    using T = decltype(type);
    using Sum = SumOf<T>;
    ForEachRow(threads_, job.groups, job.width, [&](int64_t g) {
      if (g + kRowsAhead < job.groups) {
        PrefetchRow(At<Sum>(job.sum, job.targets[g + kRowsAhead] * job.width),
                    job.width);
      }
      bool first = job.targets[g] >= job.first_new;
      for (int64_t i = job.starts[g]; i < job.starts[g + 1]; ++i) {
        AddLoop<T>(At<T>(job.grad, job.sources[i] * job.width),
                   At<Sum>(job.sum, job.targets[g] * job.width), job.width,
                   static_cast<Sum>(scale), first, false);
        first = false;
      }
      if (squared_norm) parts[g] = GroupSquaredNorm<T>(job, g);
    });
  });
  if (squared_norm) {
    *squared_norm += std::accumulate(parts.begin(), parts.end(), 0.0);
  }
}

void CpuBackend::MoveRows(const MoveRowsJob& job) {
  WithType(job.dtype, [&](auto type) {
    using T = decltype(type);
    using Sum = SumOf<T>;
    ForEachRow(threads_, job.rows, job.width, [&](int64_t i) {
      if (job.sources && i + kRowsAhead < job.rows) {
        PrefetchRow(At<Sum>(job.sum, job.sources[i + kRowsAhead] * job.width),
                    job.width);
      }
      if (!job.targets && i + kRowsAhead < job.rows) {
        PrefetchRow(At<T>(job.out, (i + kRowsAhead) * job.width), job.width);
      }
      const int64_t source = job.sources ? job.sources[i] : i;
      const int64_t target = job.targets ? job.targets[i] : i;
      const double divisor = job.divisors ? job.divisors[i] : job.divisor;
      DivideLoop<T>(At<Sum>(job.sum, source * job.width),
                    At<T>(job.out, target * job.width), job.width,
                    static_cast<Sum>(divisor));
    });
  });
}

std::vector<double> CpuBackend::SquaredNorms(const std::vector<Total>& totals,
                                             double scale) {
  const ChunkPlan plan = PlanChunks(totals, kLimits);
  std::vector<double> parts(plan.chunks.size());
  ForEachChunk(threads_, plan, [&](size_t i, const Chunk& chunk) {
    const Total& total = totals[chunk.job];
    const auto norm = [&](auto type) {
      using T = decltype(type);
      return WithTotal(
          At<T>(total.sum, chunk.begin), At<T>(total.grad, chunk.begin),
          static_cast<T>(scale),
          [&](auto element) { return SumOfSquares(chunk.size, element); });
    };
    parts[i] = total.dtype == DType::kFloat64 ? norm(0.0) : norm(0.0f);
  });
  std::vector<double> norms(totals.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    norms[plan.chunks[i].job] += parts[i];
  }
  return norms;
}

void CpuBackend::Average(const std::vector<AverageJob>& jobs, double momentum,
                         bool overwrite) {
  const ChunkPlan plan = PlanChunks(jobs, kLimits);
  ForEachChunk(threads_, plan, [&](size_t, const Chunk& chunk) {
    const AverageJob& job = jobs[chunk.job];
    const auto average = [&](auto type) {
      using T = decltype(type);
      AverageLoop(At<T>(job.variable, chunk.begin),
                  At<T>(job.average, chunk.begin), chunk.size,
                  static_cast<T>(momentum), overwrite);
    };
    job.dtype == DType::kFloat64 ? average(0.0) : average(0.0f);
  });
}

}  // namespace tf_accum::cpu
