// The Backend for CPUs. It borrows a thread pool and keeps nothing between
// calls. Results depend on neither the thread count nor the instruction set.

#ifndef TF_ACCUM_CC_CPU_CPU_BACKEND_H_
#define TF_ACCUM_CC_CPU_CPU_BACKEND_H_

#include <utility>
#include <vector>

#include "cc/common/backend.h"
#include "cc/cpu/threads.h"

namespace tf_accum::cpu {

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(Threads threads) : threads_(std::move(threads)) {}

  void Add(const std::vector<AddJob>& jobs, double scale,
           double* squared_norm) override;
  void Divide(const std::vector<DivideJob>& jobs) override;
  void AddRows(const AddRowsJob& job, double scale,
               double* squared_norm) override;
  void MoveRows(const MoveRowsJob& job) override;
  std::vector<double> SquaredNorms(const std::vector<Total>& totals,
                                   double scale) override;
  void Update(const std::vector<UpdateJob>& jobs,
              const UpdateRule& rule) override;
  void Average(const std::vector<AverageJob>& jobs, double momentum,
               bool overwrite) override;

 private:
  const Threads threads_;
};

}  // namespace tf_accum::cpu

#endif  // TF_ACCUM_CC_CPU_CPU_BACKEND_H_
