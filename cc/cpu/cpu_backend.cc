#include "cc/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cc/common/chunks.h"
#include "cc/cpu/instruction_set.h"
#include "cc/cpu/loops.h"

namespace tf_accum::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;
constexpr ChunkLimits kLimits{64, kTaskElements / 64, 256};
// Rows lie at random addresses, so they are fetched this many turns early.
constexpr int64_t kRowsAhead = 8;

template <typename T>
const T* At(const void* base, int64_t offset) {
  return base ? static_cast<const T*>(base) + offset : nullptr;
}
template <typename T>
T* At(void* base, int64_t offset) {
  return base ? static_cast<T*>(base) + offset : nullptr;
}

template <typename T>
TF_ACCUM_INLINE void PrefetchRow(const T* row, int64_t width) {
  const int64_t bytes = std::min<int64_t>(width * sizeof(T), 512);
  for (int64_t i = 0; i < bytes; i += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + i);
  }
}

// Calls f(index, chunk) for each chunk, vectorised and in parallel.
template <typename F>
void ForEachChunk(const Threads& threads, const ChunkPlan& plan, const F& f) {
  const InstructionSet set = CurrentInstructionSet();
  ParallelFor(threads, plan.batches(), [&](size_t batch) {
    RunAs(set, [&] {
      for (size_t i = plan.starts[batch]; i < plan.starts[batch + 1]; ++i) {
        f(i, plan.chunks[i]);
      }
    });
  });
}

// Calls f(row) for each row, vectorised and in parallel.
template <typename F>
void ForEachRow(const Threads& threads, int64_t rows, int64_t width,
                const F& f) {
  if (rows == 0 || width == 0) return;
  const InstructionSet set = CurrentInstructionSet();
  const int64_t per_task = std::max<int64_t>(kTaskElements / (width + 16), 1);
  ParallelFor(threads, (rows + per_task - 1) / per_task, [&](size_t task) {
    RunAs(set, [&] {
      const int64_t begin = static_cast<int64_t>(task) * per_task;
      const int64_t end = std::min(rows, begin + per_task);
      for (int64_t row = begin; row < end; ++row) f(row);
    });
  });
}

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

// Cuts a chunk of `job` into runs that are contiguous both in the variable and
// in the total, and calls f(variable offset, total offset or -1, size) for
// each.
template <typename T, typename F>
void ForEachRun(const UpdateJob& job, const Chunk& chunk, const F& f) {
  const int64_t end = chunk.begin + chunk.size;
  const bool all_rows = job.layout == Layout::kAllRows;
  int64_t next = 0;
  if (all_rows) {
    next = std::lower_bound(job.rows, job.rows + job.num_rows,
                            chunk.begin / job.width) -
           job.rows;
  }
  for (int64_t at = chunk.begin; at < end;) {
    int64_t offset = at, source = at, size = end - at;
    if (job.layout != Layout::kDense) {
      const int64_t row = at / job.width, column = at % job.width;
      if (!all_rows) {
        if (row + kRowsAhead < job.num_rows) {
          PrefetchRow(
              At<T>(job.variable, job.rows[row + kRowsAhead] * job.width),
              job.width);
        }
        offset = job.rows[row] * job.width + column;
        size = std::min(size, job.width - column);
      } else if (next < job.num_rows && job.rows[next] == row) {
        source = job.positions[next++] * job.width + column;
        size = std::min(size, job.width - column);
      } else {
        source = -1;
        if (next < job.num_rows) {
          size = std::min(size, job.rows[next] * job.width - at);
        }
      }
    }
    f(offset, source, size);
    at += size;
  }
}

template <Rule kRule, typename T>
void UpdateChunk(const UpdateJob& job, const Chunk& chunk,
                 const Coefficients<T>& c) {
  ForEachRun<T>(job, chunk, [&](int64_t at, int64_t source, int64_t size) {
    UpdateLoop<kRule, T>(c, source < 0 ? nullptr : At<T>(job.total.sum, source),
                         At<T>(job.total.grad, at), At<T>(job.variable, at),
                         At<T>(job.m, at), At<T>(job.v, at), size,
                         static_cast<T>(job.factor), job.decay);
  });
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

void CpuBackend::Update(const std::vector<UpdateJob>& jobs,
                        const UpdateRule& rule) {
  const ChunkPlan plan = PlanChunks(jobs, kLimits);
  const Coefficients<float> single(rule);
  const Coefficients<double> twice(rule);
  WithRule(rule.rule, [&](auto constant) {
    constexpr Rule kRule = decltype(constant)::value;
    ForEachChunk(threads_, plan, [&](size_t, const Chunk& chunk) {
      const UpdateJob& job = jobs[chunk.job];
      if (job.total.dtype == DType::kFloat64) {
        UpdateChunk<kRule>(job, chunk, twice);
      } else {
        UpdateChunk<kRule>(job, chunk, single);
      }
    });
  });
}

}  // namespace tf_accum::cpu
