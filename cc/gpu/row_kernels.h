// Kernels over some rows of one tensor. They borrow all their memory, and their
// lists of rows are in device memory and have passed cc/gpu/row_checks.h.
//
// One thread owns each element that is written, so there are no atomics, and
// repeated rows are added in the order that the CPU uses.

#ifndef TF_ACCUM_CC_GPU_ROW_KERNELS_H_
#define TF_ACCUM_CC_GPU_ROW_KERNELS_H_

#include "cc/gpu/pack_math.h"
#include "cc/gpu/table.h"

namespace tf_accum::gpu {

// A [rows, width] matrix of T, cut into packs that do not cross rows.
template <typename T>
struct RowGrid {
  int64_t rows;
  int64_t width;

  int64_t packs() const { return rows * Pieces(width, kLanes<T>); }

  // Calls f(row, column, lanes in use) for each of a thread's packs.
  template <typename Block, typename F>
  TF_ACCUM_KERNEL void ForEachPack(const Block& block, int thread,
                                   const F& f) const {
    constexpr int N = kLanes<T>;
    const int64_t per_row = Pieces(width, N);
    const int64_t stride = int64_t{block.count()} * kThreads;
    for (int64_t i = int64_t{block.index()} * kThreads + thread;
         i < rows * per_row; i += stride) {
      const int64_t row = i / per_row;
      const int64_t column = (i - row * per_row) * N;
      f(row, column, width - column < N ? static_cast<int>(width - column) : N);
    }
  }
};

// See AddRowsJob. The grid has one row for each group.
template <typename T>
struct AddRowsKernel {
  RowGrid<T> grid;
  const T* grad;
  SumOf<T>* sum;
  const int64_t* targets;
  const int64_t* starts;
  const int64_t* sources;
  int64_t first_new;
  SumOf<T> scale;
  double* squares;  // One sum for each block, or null for none.

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    RunAndSum(block, squares, [&](int thread) {
      double square = 0;
      grid.ForEachPack(block, thread,
                       [&](int64_t group, int64_t column, int count) {
                         square += Add(group, column, count);
                       });
      return square;
    });
  }

  TF_ACCUM_KERNEL double Add(int64_t group, int64_t column, int count) const {
    const int64_t begin = starts[group], end = starts[group + 1];
    const bool fresh = targets[group] >= first_new;
    SumOf<T>* const place = sum + targets[group] * grid.width + column;
    SumPack<T> sums{}, own{};
    if (!fresh) sums = Load<kLanes<T>>(place, count);
    for (int64_t i = begin; i < end; ++i) {
      const Pack<T> term =
          Load<kLanes<T>>(grad + sources[i] * grid.width + column, count);
      AddPack(term, scale, fresh && i == begin, sums);
      AddPack(term, SumOf<T>{1}, false, own);
    }
    Store(sums, place, count);
    return squares ? SquaredNorm(own) : 0;
  }
};

// See MoveRowsJob.
template <typename T>
struct MoveRowsKernel {
  RowGrid<T> grid;
  const SumOf<T>* sum;
  T* out;
  const int64_t* targets;
  const int64_t* sources;
  const double* divisors;
  double divisor;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    block.ForEachThread([&](int thread) {
      grid.ForEachPack(
          block, thread, [&](int64_t i, int64_t column, int count) {
            const int64_t source = sources ? sources[i] : i;
            const int64_t target = targets ? targets[i] : i;
            DividePack(sum + source * grid.width + column,
                       static_cast<SumOf<T>>(divisors ? divisors[i] : divisor),
                       out + target * grid.width + column, count);
          });
    });
  }
};

// See UpdateJob. The grid has one row for each that is updated.
template <typename R, typename T>
struct UpdateRowsKernel {
  RowGrid<T> grid;
  const T* sum;
  const T* grad;
  Target<R, T> target;
  const int64_t* rows;
  const int64_t* positions;
  const int64_t* starts;
  const int64_t* sources;
  int64_t num_rows;
  bool all_rows;
  bool squares_sum;
  Coefficients<T> coefficients;
  R rule;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    block.ForEachThread([&](int thread) {
      grid.ForEachPack(block, thread,
                       [&](int64_t i, int64_t column, int count) {
                         Update(i, column, count);
                       });
    });
  }

  TF_ACCUM_KERNEL void Update(int64_t i, int64_t column, int count) const {
    int64_t row = i, group = i;
    if (all_rows) {
      const int64_t last = FirstAbove(rows, num_rows, row) - 1;
      group = last >= 0 && rows[last] == row ? positions[last] : -1;
    } else {
      row = rows[i];
    }
    const bool listed = group >= 0 && starts;
    const int64_t begin = listed ? starts[group] : group;
    const int64_t end = listed ? starts[group + 1] : group + 1;
    Gradients<T> gradients{};
    for (int64_t k = begin; k < end; ++k) {
      Pack<T> total{};
      if (group >= 0) {
        const int64_t from = (listed ? sources[k] : k) * grid.width + column;
        total = LoadTotal(Offset(sum, from), Offset(grad, from),
                          coefficients.scale, count);
      }
      gradients.Include(coefficients, total, target.factor, k == begin,
                        squares_sum);
    }
    UpdatePack(rule, coefficients, gradients, target, row * grid.width + column,
               count);
  }
};

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_ROW_KERNELS_H_
