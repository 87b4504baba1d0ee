// A window in its stored form, which docs/checkpoints.md describes. The caller
// holds the window's lock.

#ifndef TF_ACCUM_CC_STATE_SNAPSHOT_H_
#define TF_ACCUM_CC_STATE_SNAPSHOT_H_

#include <vector>

#include "cc/state/window.h"

namespace tf_accum {

inline constexpr int64_t kFormatVersion = 1;

// Device memory that someone else owns.
struct Span {
  const void* data = nullptr;
  int64_t size = 0;
};

// Everything but the sums, in host memory.
struct SnapshotHeader {
  int64_t format_version = kFormatVersion;
  Counters counters;
  std::vector<int64_t> dtypes, ranks, dims, kinds, row_counts, rows;
  std::vector<double> row_weights;
};

// Copies the float32 and the float64 sums into two new buffers.
Status Export(Device& device, const Window& window, SnapshotHeader* header,
              BufferPtr* sums32, BufferPtr* sums64);

// Trusts nothing in its input. After an error the window is as it was.
Status Import(Device& device, const SnapshotHeader& header, Span sums32,
              Span sums64, Window* window);

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_SNAPSHOT_H_
