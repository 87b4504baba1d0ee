// The CPU's update. It forms a short block of gradients, which stays in the
// nearest cache, and then has the rule step through it. So a rule costs one
// loop, whatever the layout.

#include <functional>

#include "cc/cpu/cpu_backend.h"
#include "cc/cpu/loops.h"
#include "cc/cpu/tasks.h"
#include "cc/rules/rules.h"

namespace tf_accum::cpu {
namespace {

constexpr int64_t kBlockSize = 64;
// Each block leaves some tensors unread for a while, and the processor then
// stops fetching them by itself.
constexpr int64_t kElementsAhead = 4 * kBlockSize;

// The gradients of a variable's elements [at, at + size), and their squares.
template <typename T>
struct Block {
  alignas(64) T g[kBlockSize];
  alignas(64) T square[kBlockSize];
  int64_t at, size;
};

template <typename R, typename T>
inline void StepLoop(const R rule, const Coefficients<T> c,
                     const UpdateJob& job, const Block<T>& block) {
  T* const variable = At<T>(job.variable, block.at);
  T* slots[kMaxSlots] = {};
  for (int k = 0; k < R::kSlots; ++k) slots[k] = At<T>(job.slots[k], block.at);
  const int64_t size = block.size;
  WithFlag(job.decay, [&](auto decays) {
#pragma GCC ivdep
    for (int64_t i = 0; i < size; ++i) {
      T x = c.Decayed(variable[i], decays), own[kMaxSlots];
      for (int k = 0; k < R::kSlots; ++k) own[k] = slots[k][i];
      rule.Step(block.g[i], block.square[i], x, own);
      for (int k = 0; k < R::kSlots; ++k) slots[k][i] = own[k];
      variable[i] = x;
    }
  });
}

template <typename T>
TF_ACCUM_INLINE void PrefetchState(const UpdateJob& job, int64_t at,
                                   int64_t size) {
  PrefetchRow(At<T>(job.variable, at), size);
  for (const void* slot : job.slots) {
    if (slot) PrefetchRow(At<T>(slot, at), size);
  }
}

// Cuts a chunk of `job` into runs that are contiguous both in the variable and
// in the total, and calls f(offset in the variable, size, group, offset in the
// group) for each. A dense total is one group, and -1 stands for zeros.
template <typename T, typename F>
void ForEachRun(const UpdateJob& job, const Chunk& chunk, const F& f) {
  const int64_t end = chunk.begin + chunk.size, width = job.width;
  const bool all_rows = job.layout == Layout::kAllRows;
  int64_t next = 0;
  if (all_rows) {
    next = std::lower_bound(job.rows, job.rows + job.num_rows,
                            chunk.begin / width) -
           job.rows;
  }
  for (int64_t at = chunk.begin; at < end;) {
    int64_t offset = at, size = end - at, group = 0, column = at;
    if (job.layout != Layout::kDense) {
      const int64_t row = at / width;
      column = at % width;
      if (!all_rows) {
        if (row + kRowsAhead < job.num_rows) {
          PrefetchState<T>(job, job.rows[row + kRowsAhead] * width, width);
        }
        group = row;
        offset = job.rows[row] * width + column;
      } else if (next < job.num_rows && job.rows[next] == row) {
        group = job.positions[next++];
      } else {
        group = -1;
      }
      if (group >= 0) {
        size = std::min(size, width - column);
      } else if (next < job.num_rows) {
        size = std::min(size, job.rows[next] * width - at);
      }
    }
    f(offset, size, group, column);
    at += size;
  }
}

// Updates the variables of one type.
template <typename T>
class Updater {
 public:
  explicit Updater(const UpdateRule& update) : c_(update) {
    rules::With<T>(update, [&](auto rule) {
      step_ = [rule, c = c_, set = CurrentInstructionSet()](
                  const UpdateJob& job, const Block<T>& block) {
        RunAs(set, [&] { StepLoop(rule, c, job, block); });
      };
    });
  }

  void Run(const UpdateJob& job, const Chunk& chunk) const {
    Block<T> block;
    ForEachRun<T>(job, chunk,
                  [&](int64_t at, int64_t size, int64_t group, int64_t column) {
                    for (int64_t done = 0; done < size; done += kBlockSize) {
                      block.at = at + done;
                      block.size = std::min(size - done, kBlockSize);
                      if (done + kElementsAhead < size) {
                        PrefetchState<T>(job, block.at + kElementsAhead,
                                         kBlockSize);
                        if (job.layout == Layout::kDense)
                          PrefetchTotal(job.total, block.at + kElementsAhead);
                      }
                      Gather(job, group, column + done, block);
                      step_(job, block);
                    }
                  });
  }

 private:
  static TF_ACCUM_INLINE void PrefetchTotal(const Total& total, int64_t at) {
    if (total.sum) PrefetchRow(At<T>(total.sum, at), kBlockSize);
    if (total.grad) PrefetchRow(At<T>(total.grad, at), kBlockSize);
  }

  void Gather(const UpdateJob& job, int64_t group, int64_t column,
              Block<T>& block) const {
    const Coefficients<T> c = c_;
    const T factor = static_cast<T>(job.factor);
    const int64_t size = block.size;
    if (group < 0) {
      const T g = c.Gradient(0, factor);
      std::fill_n(block.g, size, g);
      std::fill_n(block.square, size, g * g);
      return;
    }
    const auto include = [&](int64_t slice, auto is_first) {
      const int64_t from = slice * job.width + column;
      WithTotal(At<T>(job.total.sum, from), At<T>(job.total.grad, from),
                c.scale, [&](auto total) {
#pragma GCC ivdep
                  for (int64_t i = 0; i < size; ++i) {
                    const T g = c.Gradient(total(i), factor);
                    block.g[i] = is_first ? g : block.g[i] + g;
                    block.square[i] =
                        is_first ? g * g : block.square[i] + g * g;
                  }
                });
    };
    include(job.starts ? job.sources[job.starts[group]] : group,
            std::true_type{});
    if (!job.starts) return;
    for (int64_t k = job.starts[group] + 1; k < job.starts[group + 1]; ++k) {
      include(job.sources[k], std::false_type{});
    }
    if (!job.squares_sum) return;
    for (int64_t i = 0; i < size; ++i)
      block.square[i] = block.g[i] * block.g[i];
  }

  const Coefficients<T> c_;
  std::function<void(const UpdateJob&, const Block<T>&)> step_;
};

}  // namespace

void CpuBackend::Update(const std::vector<UpdateJob>& jobs,
                        const UpdateRule& rule) {
  const ChunkPlan plan = PlanChunks(jobs, kLimits);
  const Updater<float> single(rule);
  const Updater<double> twice(rule);
  ForEachChunk(threads_, plan, [&](size_t, const Chunk& chunk) {
    const UpdateJob& job = jobs[chunk.job];
    if (job.total.dtype == DType::kFloat64) {
      twice.Run(job, chunk);
    } else {
      single.Run(job, chunk);
    }
  });
}

}  // namespace tf_accum::cpu
