// Numbers distinct rows in the order in which they first appear. Time and
// memory follow the rows seen, never the table's size. Not thread-safe.

#ifndef TF_ACCUM_CC_STATE_ROW_INDEX_H_
#define TF_ACCUM_CC_STATE_ROW_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_accum {

class RowIndex {
 public:
  int64_t size() const { return static_cast<int64_t>(rows_.size()); }
  // The row at each position.
  const std::vector<int64_t>& rows() const { return rows_; }

  // Makes room for `count` rows in all, so that Insert does not allocate.
  void Reserve(int64_t count);

  // The position of `row`, or -1.
  int64_t Find(int64_t row) const {
    return table_.empty() ? -1 : table_[Probe(row)];
  }

  // The position of `row`, which is added if it is new. Needs room.
  int64_t Insert(int64_t row) {
    int64_t& position = table_[Probe(row)];
    if (position < 0) {
      position = size();
      rows_.push_back(row);
    }
    return position;
  }

  void Prefetch(int64_t row) const {
    if (!table_.empty()) __builtin_prefetch(&table_[Home(row)]);
  }

  // Keeps the memory for the next window, unless most of it went unused.
  void Clear();

  // The rows in ascending order, and the position of each.
  void Sorted(std::vector<int64_t>* rows,
              std::vector<int64_t>* positions) const;

 private:
  size_t Home(int64_t row) const {
    // Two rounds, so that rows with a common stride do not pile up.
    uint64_t hash = static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15u;
    hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93u;
    return hash >> shift_;
  }

  // Where `row` is in the table, or would go.
  size_t Probe(int64_t row) const {
    size_t at = Home(row);
    while (table_[at] >= 0 && rows_[table_[at]] != row) {
      at = (at + 1) & (table_.size() - 1);
    }
    return at;
  }

  std::vector<int64_t> rows_;
  std::vector<int64_t> table_;  // Positions or -1; a power of two in size.
  int shift_ = 0;
};

// One sparse gradient's entries, grouped by row. Group g is the entries
// sources[starts[g]] ... sources[starts[g + 1] - 1], in their given order.
struct RowGroups {
  RowGroups() = default;
  explicit RowGroups(const std::vector<int64_t>& indices);

  std::vector<int64_t> rows;
  std::vector<int64_t> starts;
  std::vector<int64_t> sources;
};

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_ROW_INDEX_H_
