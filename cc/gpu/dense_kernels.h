// Kernels over many tensors at once, one block to a tile. They borrow all their
// memory. `squares` receives one sum for each block.

#ifndef TF_ACCUM_CC_GPU_DENSE_KERNELS_H_
#define TF_ACCUM_CC_GPU_DENSE_KERNELS_H_

#include "cc/gpu/pack_math.h"
#include "cc/gpu/table.h"

namespace tf_accum::gpu {

struct AddKernel {
  struct Entry {
    const void* grad;
    void* sum;
    DType dtype;
    bool first;
  };
  Table<Entry> table;
  double scale;
  double* squares;  // Null for none.

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    const Tile<Entry> tile = table.Find(block.index());
    RunAndSum(block, squares, [&](int thread) {
      return WithKernelType(tile.entry.dtype, [&](auto type) {
        return Add<decltype(type)>(tile, thread);
      });
    });
  }

  template <typename T>
  TF_ACCUM_KERNEL double Add(const Tile<Entry>& tile, int thread) const {
    const T* const grad = static_cast<const T*>(tile.entry.grad);
    SumOf<T>* const sum = static_cast<SumOf<T>*>(tile.entry.sum);
    const SumOf<T> factor = static_cast<SumOf<T>>(scale);
    const bool first = tile.entry.first;
    double square = 0;
    tile.ForEachPack<T>(thread, [&](int at, int count) {
      const Pack<T> term = Load<kLanes<T>>(grad + at, count);
      SumPack<T> sums{};
      if (!first) sums = Load<kLanes<T>>(sum + at, count);
      AddPack(term, factor, first, sums);
      Store(sums, sum + at, count);
      if (squares) square += SquaredNorm(term);
    });
    return square;
  }
};

struct DivideKernel {
  struct Entry {
    const void* sum;
    void* out;
    double divisor;
    DType dtype;
  };
  Table<Entry> table;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    const Tile<Entry> tile = table.Find(block.index());
    block.ForEachThread([&](int thread) {
      WithKernelType(tile.entry.dtype,
                     [&](auto type) { Divide<decltype(type)>(tile, thread); });
    });
  }

  template <typename T>
  static TF_ACCUM_KERNEL void Divide(const Tile<Entry>& tile, int thread) {
    const SumOf<T>* const sum = static_cast<const SumOf<T>*>(tile.entry.sum);
    T* const out = static_cast<T*>(tile.entry.out);
    const SumOf<T> divisor = static_cast<SumOf<T>>(tile.entry.divisor);
    tile.ForEachPack<T>(thread, [&](int at, int count) {
      DividePack(Offset(sum, at), divisor, out + at, count);
    });
  }
};

struct NormKernel {
  struct Entry {
    const void* sum;
    const void* grad;
    DType dtype;
  };
  Table<Entry> table;
  double scale;
  double* squares;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    const Tile<Entry> tile = table.Find(block.index());
    RunAndSum(block, squares, [&](int thread) {
      return tile.entry.dtype == DType::kFloat64 ? Measure<double>(tile, thread)
                                                 : Measure<float>(tile, thread);
    });
  }

  template <typename T>
  TF_ACCUM_KERNEL double Measure(const Tile<Entry>& tile, int thread) const {
    const T* const sum = static_cast<const T*>(tile.entry.sum);
    const T* const grad = static_cast<const T*>(tile.entry.grad);
    const T factor = static_cast<T>(scale);
    double square = 0;
    tile.ForEachPack<T>(thread, [&](int at, int count) {
      square += SquaredNorm(
          LoadTotal(Offset(sum, at), Offset(grad, at), factor, count));
    });
    return square;
  }
};

// Unlike the others it has one type a launch, because the registers that
// float64 needs would leave room for fewer float32 threads.
template <typename R, typename T>
struct UpdateKernel {
  struct Entry {
    const T* sum;
    const T* grad;
    Target<R, T> target;
  };
  Table<Entry> table;
  Coefficients<T> coefficients;
  R rule;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    const Tile<Entry> tile = table.Find(block.index());
    const Entry entry = tile.entry;
    block.ForEachThread([&](int thread) {
      tile.template ForEachPack<T>(thread, [&](int at, int count) {
        const Pack<T> total =
            LoadTotal(Offset(entry.sum, at), Offset(entry.grad, at),
                      coefficients.scale, count);
        Gradients<T> gradients{};
        gradients.Include(coefficients, total, entry.target.factor, true,
                          false);
        UpdatePack(rule, coefficients, gradients, entry.target, at, count);
      });
    });
  }
};

// See AverageJob.
struct AverageKernel {
  struct Entry {
    void* variable;
    void* average;
    DType dtype;
  };
  Table<Entry> table;
  double momentum;
  bool overwrite;

  template <typename Block>
  TF_ACCUM_KERNEL void Run(Block& block) const {
    const Tile<Entry> tile = table.Find(block.index());
    block.ForEachThread([&](int thread) {
      tile.entry.dtype == DType::kFloat64 ? Average<double>(tile, thread)
                                          : Average<float>(tile, thread);
    });
  }

  template <typename T>
  TF_ACCUM_KERNEL void Average(const Tile<Entry>& tile, int thread) const {
    T* const variable = static_cast<T*>(tile.entry.variable);
    T* const average = static_cast<T*>(tile.entry.average);
    const T kept = static_cast<T>(momentum);
    tile.ForEachPack<T>(thread, [&](int at, int count) {
      const Pack<T> values = Load<kLanes<T>>(variable + at, count);
      Pack<T> means = Load<kLanes<T>>(average + at, count);
      TF_ACCUM_UNROLL
      for (int k = 0; k < kLanes<T>; ++k) {
        means.lane[k] = Averaged(means.lane[k], values.lane[k], kept);
      }
      Store(means, average + at, count);
      if (overwrite) Store(means, variable + at, count);
    });
  }
};

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_DENSE_KERNELS_H_
