// The chunks of one launch. The table travels as the kernel's argument, so a
// launch needs no device memory, no copy and no wait. A plain value.

#ifndef TF_ACCUM_CC_GPU_TABLE_H_
#define TF_ACCUM_CC_GPU_TABLE_H_

#include "cc/gpu/pack.h"

namespace tf_accum::gpu {

// The most that every CUDA 12 driver takes as a kernel's arguments.
constexpr int kArgumentBytes = 4096;
// The elements that one block handles.
constexpr int kTile = 4096;

TF_ACCUM_INLINE int64_t Pieces(int64_t size, int64_t piece) {
  return (size + piece - 1) / piece;
}

// One block's part of a chunk.
template <typename Entry>
struct Tile {
  const Entry& entry;
  int begin, end;

  // Calls f(offset in the chunk, lanes in use) for each of a thread's packs.
  template <typename T, typename F>
  TF_ACCUM_KERNEL void ForEachPack(int thread, const F& f) const {
    constexpr int N = kLanes<T>;
    for (int at = begin + thread * N; at < end; at += kThreads * N) {
      f(at, end - at < N ? end - at : N);
    }
  }
};

template <typename E>
struct Table {
  using Entry = E;
  // The remainder is for the kernel's other members.
  static constexpr int kCapacity =
      (kArgumentBytes - 128) / (sizeof(Entry) + 2 * sizeof(int));

  Entry entries[kCapacity];
  int sizes[kCapacity];
  int ends[kCapacity];  // Chunk i has blocks [ends[i - 1], ends[i]).
  int count = 0;

  int blocks() const { return count > 0 ? ends[count - 1] : 0; }

  // Needs room.
  void Append(const Entry& entry, int size) {
    entries[count] = entry;
    sizes[count] = size;
    ends[count] = blocks() + static_cast<int>(Pieces(size, kTile));
    ++count;
  }

  TF_ACCUM_KERNEL Tile<Entry> Find(int block) const {
    const int i = FirstAbove(ends, count, block);
    const int begin = (block - (i > 0 ? ends[i - 1] : 0)) * kTile;
    const int end = sizes[i] - begin < kTile ? sizes[i] : begin + kTile;
    return {entries[i], begin, end};
  }
};

}  // namespace tf_accum::gpu

#endif  // TF_ACCUM_CC_GPU_TABLE_H_
