// Numbers distinct rows in the order in which they first appear. Time and
// memory follow the rows seen, never the table's size. Not thread-safe.

#ifndef TF_ACCUM_CC_STATE_ROW_INDEX_H_
#define TF_ACCUM_CC_STATE_ROW_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tf_accum {

// One sparse gradient's entries, grouped by row. Group g is the entries
// sources[starts[g]] ... sources[starts[g + 1] - 1], in their given order.
struct RowGroups {
  std::vector<int64_t> targets;  // Where each group goes.
  std::vector<int64_t> starts;
  std::vector<int64_t> sources;
};

class RowIndex {
 public:
  int64_t size() const { return static_cast<int64_t>(rows_.size()); }
  // The row at each position.
  const std::vector<int64_t>& rows() const { return rows_; }

  // Makes room for `count` rows in all, so that Insert does not allocate.
  void Reserve(int64_t count);

  // Inserts the rows that are new, and has each row's position as its target.
  // If memory runs out, nothing is inserted.
  RowGroups Group(const std::vector<int64_t>& rows);

  // Forgets the rows from position `count` on.
  void Truncate(int64_t count);

  // The position of `row`, which is added if it is new. Needs room.
  int64_t Insert(int64_t row) {
    const uint64_t hash = Hash(row);
    uint64_t& entry = table_[Probe(row, hash)];
    if (entry == 0) {
      rows_.push_back(row);
      entry = hash << kPositionBits | rows_.size();
    }
    return PositionOf(entry);
  }

  // Keeps the memory for the next window, unless most of it went unused.
  void Clear();

 private:
  // An entry is 0, or a position + 1 in this many bits and, above them, bits of
  // the hash. Those spare nearly every look at `rows_` that would not match.
  static constexpr int kPositionBits = 48;

  static int64_t PositionOf(uint64_t entry) {
    return static_cast<int64_t>(entry % (uint64_t{1} << kPositionBits)) - 1;
  }

  static uint64_t Hash(int64_t row) {
    // Two rounds, so that rows with a common stride do not pile up.
    const uint64_t hash = static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15u;
    return (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93u;
  }

  // In a loop over `rows` that is at `i`, starts to load the entry of a later
  // one. A large table is outside the cache, and each entry at a random place.
  void PrefetchAhead(const std::vector<int64_t>& rows, size_t i) const {
    if (i + 16 >= rows.size()) return;
    __builtin_prefetch(&table_[Hash(rows[i + 16]) >> shift_]);
  }

  // Where `row` is in the table, or would go.
  size_t Probe(int64_t row, uint64_t hash) const {
    for (size_t at = hash >> shift_;; at = (at + 1) & (table_.size() - 1)) {
      const uint64_t entry = table_[at];
      if (entry == 0) return at;
      const bool alike = (entry ^ hash << kPositionBits) >> kPositionBits == 0;
      if (alike && rows_[PositionOf(entry)] == row) return at;
    }
  }

  std::vector<int64_t> rows_;
  std::vector<uint64_t> table_;  // A power of two in size.
  int shift_ = 0;
  // The group that each position had in some call of Group. It is this call's
  // only if that group's target agrees, so nothing need be cleared.
  std::vector<int64_t> groups_;
};

// Gives `given` in ascending order, and the position that each row had there.
void SortRows(const std::vector<int64_t>& given, std::vector<int64_t>* rows,
              std::vector<int64_t>* positions);

// Groups whose targets are the rows themselves.
RowGroups GroupByRow(const std::vector<int64_t>& rows);

}  // namespace tf_accum

#endif  // TF_ACCUM_CC_STATE_ROW_INDEX_H_
