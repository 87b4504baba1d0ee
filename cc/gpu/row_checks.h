// Checks a job's rows while they are still on the host. A kernel could only
// skip a wrong row in silence, and a wrong write on a GPU damages some other
// tensor. Each function returns the fault, or nothing. Holds no state.

#ifndef TF_ACCUM_CC_GPU_ROW_CHECKS_H_
#define TF_ACCUM_CC_GPU_ROW_CHECKS_H_

#include <string>

#include "cc/common/backend.h"

namespace tf_accum::gpu {

// A null `rows` stands for 0, 1, 2, ...
inline std::string CheckRows(const char* name, const int64_t* rows,
                             int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = rows ? rows[i] : i;
    if (row < 0 || row >= limit) {
      return std::string(name) + "[" + std::to_string(i) + "] is " +
             std::to_string(row) + ", which is not in [0, " +
             std::to_string(limit) + ").";
    }
  }
  return {};
}

inline std::string CheckRows(const AddRowsJob& job) {
  std::string fault =
      CheckRows("targets", job.targets, job.groups, job.sum_rows);
  const int64_t entries = job.starts[job.groups];
  if (fault.empty()) {
    fault = CheckRows("starts", job.starts, job.groups, entries);
  }
  if (!fault.empty()) return fault;
  return CheckRows("sources", job.sources, entries, job.grad_rows);
}

inline std::string CheckRows(const MoveRowsJob& job) {
  const std::string fault =
      CheckRows("targets", job.targets, job.rows, job.out_rows);
  if (!fault.empty()) return fault;
  return CheckRows("sources", job.sources, job.rows, job.sum_rows);
}

inline std::string CheckRows(const UpdateJob& job) {
  std::string fault =
      CheckRows("rows", job.rows, job.num_rows, job.variable_rows);
  if (fault.empty()) {
    fault = CheckRows("positions", job.positions, job.num_rows, job.num_rows);
  }
  if (!fault.empty() || !job.starts) return fault;
  const int64_t slices = job.starts[job.num_rows];
  fault = CheckRows("starts", job.starts, job.num_rows, slices);
  if (!fault.empty()) return fault;
  return CheckRows("sources", job.sources, slices, job.total.size / job.width);
}

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_ROW_CHECKS_H_
