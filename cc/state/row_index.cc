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

RowGroups RowIndex::Group(const std::vector<int64_t>& rows) {
  const int64_t count = static_cast<int64_t>(rows.size());
  Reserve(size() + count);
  groups_.resize(table_.size() / 4);
  RowGroups result{std::vector<int64_t>(count), std::vector<int64_t>(count + 1),
                   std::vector<int64_t>(count)};
  auto& [targets, starts, sources] = result;
  std::vector<int64_t> group(count);
  int64_t groups = 0;
  for (int64_t i = 0; i < count; ++i) {
    PrefetchAhead(rows, i);
    const int64_t known = size(), position = Insert(rows[i]);
    int64_t& g = groups_[position];
    if (position == known || g >= groups || targets[g] != position) {
      targets[g = groups++] = position;
    }
    ++starts[group[i] = g];
  }
  targets.resize(groups);
  starts.resize(groups + 1);
  // Counts, then ends; filling each group backwards turns the ends into starts.
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t i = count - 1; i >= 0; --i) sources[--starts[group[i]]] = i;
  return result;
}

// No probe for an earlier row passes the entry of a later one.
void RowIndex::Truncate(int64_t count) {
  for (; size() > count; rows_.pop_back()) {
    table_[Probe(rows_.back(), Hash(rows_.back()))] = 0;
  }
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
void SortRows(const std::vector<int64_t>& given, std::vector<int64_t>* rows,
              std::vector<int64_t>* positions) {
  const size_t count = given.size();
  *rows = HugeVector<int64_t>(count, 0);
  *positions = HugeVector<int64_t>(count, 0);
  if (count == 0) return;
  const int bits = BitsOf(*std::max_element(given.begin(), given.end()));
  const int high = std::min({bits, BitsOf(count / kBucketRows), kDigitBits});
  const int low = bits - high;
  const Starts starts = Deal(
      count, high, [&](size_t i) { return given[i] >> low; },
      [&](size_t from, size_t to) {
        (*rows)[to] = given[from];
        (*positions)[to] = from;
      });
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    SortByLowBits(rows->data() + starts[i], positions->data() + starts[i],
                  starts[i + 1] - starts[i], low);
  }
}

RowGroups GroupByRow(const std::vector<int64_t>& rows) {
  RowIndex index;
  RowGroups groups = index.Group(rows);
  groups.targets = index.rows();
  return groups;
}

}  // namespace tf_accum
