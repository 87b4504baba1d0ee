#include "cc/state/row_index.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cc/common/huge_pages.h"

namespace tf_accum {
namespace {

constexpr int kDigitBits = 11;
constexpr size_t kBucketRows = 4096;

using Starts = std::vector<size_t>;

int BitsOf(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// A stable counting sort by digit(i), which has `bits` bits. Calls move(from,
// to) for each item, and returns where each digit starts, then `count`.
template <typename Digit, typename Move>
Starts Deal(size_t count, int bits, const Digit& digit, const Move& move) {
  Starts starts((size_t{1} << bits) + 2);
  for (size_t i = 0; i < count; ++i) ++starts[digit(i) + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t i = 0; i < count; ++i) move(i, starts[digit(i) + 1]++);
  starts.pop_back();
  return starts;
}

// A radix sort of `rows`, which takes `positions` along.
void SortByLowBits(int64_t* rows, int64_t* positions, size_t count, int bits) {
  if (count < 2) return;
  // A digit with many more values than there are rows would cost more than
  // they.
  const int width = std::min(BitsOf(count), kDigitBits);
  std::vector<int64_t> old_rows, old_positions;
  for (int shift = 0; shift < bits; shift += width) {
    old_rows.assign(rows, rows + count);
    old_positions.assign(positions, positions + count);
    Deal(
        count, width,
        [&](size_t i) { return (old_rows[i] >> shift) & ((1 << width) - 1); },
        [&](size_t from, size_t to) {
          rows[to] = old_rows[from];
          positions[to] = old_positions[from];
        });
  }
}

}  // namespace

void RowIndex::Reserve(int64_t count) {
  // At most a quarter full: probes then seldom go past their first entry.
  if (4 * count <= static_cast<int64_t>(table_.size())) return;
  int bits = 4;
  while ((int64_t{1} << bits) < 4 * count) ++bits;
  rows_.reserve(size_t{1} << (bits - 2));
  table_ = HugeVector<uint64_t>(size_t{1} << bits, 0);
  shift_ = 64 - bits;
  for (size_t i = 0; i < rows_.size(); ++i) {
    PrefetchAhead(rows_, i);
    const uint64_t hash = Hash(rows_[i]);
    table_[Probe(rows_[i], hash)] = hash << kPositionBits | (i + 1);
  }
}

std::vector<int64_t> RowIndex::Find(const std::vector<int64_t>& rows) const {
  std::vector<int64_t> positions(rows.size(), -1);
  for (size_t i = 0; i < rows.size() && !rows_.empty(); ++i) {
    PrefetchAhead(rows, i);
    positions[i] = PositionOf(table_[Probe(rows[i], Hash(rows[i]))]);
  }
  return positions;
}

void RowIndex::Clear() {
  if (table_.size() > 32 * rows_.size()) {
    *this = RowIndex();
  } else {
    std::fill(table_.begin(), table_.end(), 0);
    rows_.clear();
  }
}

// One pass deals the rows into buckets by their highest bits. Evenly spread
// rows then leave buckets that fit in the cache, where the other passes run.
void RowIndex::Sorted(std::vector<int64_t>* rows,
                      std::vector<int64_t>* positions) const {
  const size_t count = rows_.size();
  *rows = HugeVector<int64_t>(count, 0);
  *positions = HugeVector<int64_t>(count, 0);
  if (count == 0) return;
  const int bits = BitsOf(*std::max_element(rows_.begin(), rows_.end()));
  const int high = std::min({bits, BitsOf(count / kBucketRows), kDigitBits});
  const int low = bits - high;
  const Starts starts = Deal(
      count, high, [&](size_t i) { return rows_[i] >> low; },
      [&](size_t from, size_t to) {
        (*rows)[to] = rows_[from];
        (*positions)[to] = from;
      });
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    SortByLowBits(rows->data() + starts[i], positions->data() + starts[i],
                  starts[i + 1] - starts[i], low);
  }
}

RowGroups::RowGroups(const std::vector<int64_t>& indices)
    : sources(indices.size()) {
  const int64_t count = static_cast<int64_t>(indices.size());
  RowIndex index;
  index.Reserve(count);
  std::vector<int64_t> group(count);
  for (int64_t i = 0; i < count; ++i) {
    index.PrefetchAhead(indices, i);
    group[i] = index.Insert(indices[i]);
  }
  rows = index.rows();
  // Counts, then ends; filling each group backwards turns the ends into starts.
  starts.assign(rows.size() + 1, 0);
  for (int64_t g : group) ++starts[g];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t i = count - 1; i >= 0; --i) sources[--starts[group[i]]] = i;
}

}  // namespace tf_accum
