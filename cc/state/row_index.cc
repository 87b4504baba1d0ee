#include "cc/state/row_index.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tf_accum {

void RowIndex::Reserve(int64_t count) {
  // At most a quarter full: probes then seldom go past their first entry.
  if (4 * count <= static_cast<int64_t>(table_.size())) return;
  int bits = 4;
  while ((int64_t{1} << bits) < 4 * count) ++bits;
  rows_.reserve(size_t{1} << (bits - 2));
  table_ = std::vector<int64_t>(size_t{1} << bits, -1);
  shift_ = 64 - bits;
  for (int64_t i = 0; i < size(); ++i) table_[Probe(rows_[i])] = i;
}

void RowIndex::Clear() {
  if (table_.size() > 32 * rows_.size()) {
    *this = RowIndex();
  } else {
    std::fill(table_.begin(), table_.end(), -1);
    rows_.clear();
  }
}

// A radix sort, over just the digits that some row has.
void RowIndex::Sorted(std::vector<int64_t>* rows,
                      std::vector<int64_t>* positions) const {
  constexpr int kBits = 11;
  constexpr int64_t kMask = (1 << kBits) - 1;
  *rows = rows_;
  positions->resize(rows_.size());
  std::iota(positions->begin(), positions->end(), 0);
  if (rows_.size() < 2) return;
  const int64_t largest = *std::max_element(rows_.begin(), rows_.end());
  std::vector<int64_t> next_rows(rows_.size()), next_positions(rows_.size());
  for (int shift = 0; shift < 63 && (largest >> shift) != 0; shift += kBits) {
    std::vector<size_t> starts(kMask + 2);
    for (int64_t row : *rows) ++starts[((row >> shift) & kMask) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t i = 0; i < rows_.size(); ++i) {
      const size_t to = starts[((*rows)[i] >> shift) & kMask]++;
      next_rows[to] = (*rows)[i];
      next_positions[to] = (*positions)[i];
    }
    rows->swap(next_rows);
    positions->swap(next_positions);
  }
}

RowGroups::RowGroups(const std::vector<int64_t>& indices)
    : sources(indices.size()) {
  const int64_t count = static_cast<int64_t>(indices.size());
  RowIndex index;
  index.Reserve(count);
  std::vector<int64_t> group(count);
  for (int64_t i = 0; i < count; ++i) group[i] = index.Insert(indices[i]);
  rows = index.rows();
  // Counts, then ends; filling each group backwards turns the ends into starts.
  starts.assign(rows.size() + 1, 0);
  for (int64_t g : group) ++starts[g];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t i = count - 1; i >= 0; --i) sources[--starts[group[i]]] = i;
}

}  // namespace tf_accum
