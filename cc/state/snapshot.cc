#include "cc/state/snapshot.h"

#include <limits>
#include <utility>

namespace tf_accum {
namespace {

// TensorFlow's own limit.
constexpr int64_t kMaxRank = 254;

template <typename... Parts>
Status Damaged(const Parts&... parts) {
  return Invalid("The stored window is damaged: ", parts..., ".");
}

// Sums are divided by a weight in float32.
bool IsDivisor(double weight) {
  return weight >= std::numeric_limits<float>::min() &&
         weight <= std::numeric_limits<float>::max();
}

// Hands out consecutive pieces of a stored vector.
class Reader {
 public:
  Reader(const char* name, const void* data, int64_t size, int element_bytes)
      : name_(name),
        next_(static_cast<const char*>(data)),
        left_(size),
        element_bytes_(element_bytes) {}
  template <typename T>
  Reader(const char* name, const std::vector<T>& values)
      : Reader(name, values.data(), values.size(), sizeof(T)) {}

  template <typename T>
  Status Read(int64_t count, const T** piece) {
    if (count < 0 || count > left_) {
      return Damaged(name_, " is too short: ", count,
                     " more entries are needed, but ", left_, " are left");
    }
    *piece = reinterpret_cast<const T*>(next_);
    next_ += count * element_bytes_;
    left_ -= count;
    return {};
  }

  Status Finish() const {
    return left_ == 0 ? Status{}
                      : Damaged(name_, " is too long by ", left_, " entries");
  }

 private:
  const char* const name_;
  const char* next_;
  int64_t left_;
  const int element_bytes_;
};

Status CheckHeader(const SnapshotHeader& header, const Window& window) {
  if (header.format_version > kFormatVersion) {
    return Invalid("The stored window has format version ",
                   header.format_version, ", but this release reads up to ",
                   kFormatVersion, ". Upgrade tf-accum.");
  }
  if (header.format_version < 1) {
    return Damaged("format_version must be at least 1, but is ",
                   header.format_version);
  }
  const Counters& c = header.counters;
  if (c.count < 0 || c.dropped < 0) {
    return Damaged("count and dropped must not be negative, but are ", c.count,
                   " and ", c.dropped);
  }
  if (c.weight != 0 && (c.count == 0 || !IsDivisor(c.weight))) {
    return Damaged(
        "total_weight must be 0, or a positive float32 if count is not 0, but "
        "is ",
        c.weight, " with count ", c.count);
  }
  const size_t n = header.dtypes.size();
  if (header.ranks.size() != n || header.kinds.size() != n ||
      header.row_counts.size() != n) {
    return Damaged(
        "dtypes, ranks, kinds and row_counts must have one length, but have ",
        n, ", ", header.ranks.size(), ", ", header.kinds.size(), " and ",
        header.row_counts.size());
  }
  if (n != window.slots().size()) {
    return Invalid("The stored window has ", n,
                   " tensors, but the accumulator holds ",
                   window.slots().size(), ".");
  }
  if (!header.row_weights.empty() &&
      header.row_weights.size() != header.rows.size()) {
    return Damaged("row_weights must have 0 or ", header.rows.size(),
                   " entries, as rows has, but has ",
                   header.row_weights.size());
  }
  for (double weight : header.row_weights) {
    if (!IsDivisor(weight)) {
      return Damaged("row_weights must be positive float32s, but one is ",
                     weight);
    }
  }
  return {};
}

// Checks tensor i against `spec`, and gives its shape.
Status ReadShape(const SnapshotHeader& header, size_t i, const TensorSpec& spec,
                 Reader& dims, PartialShape* shape) {
  const int64_t dtype = header.dtypes[i], rank = header.ranks[i];
  if (dtype < 0 || dtype > 3 || rank < -1 || rank > kMaxRank) {
    return Damaged("dtypes must be from 0 to 3 and ranks from -1 to ", kMaxRank,
                   ", but tensor ", spec.label, " has ", dtype, " and ", rank);
  }
  if (static_cast<DType>(dtype) != spec.dtype) {
    return Invalid("Tensor ", spec.label, " was stored as ",
                   NameOf(static_cast<DType>(dtype)),
                   ", but the accumulator holds ", NameOf(spec.dtype), ".");
  }
  if (rank < 0) return {};
  const int64_t* sizes = nullptr;
  TF_ACCUM_TRY(dims.Read(rank, &sizes));
  Shape& stored = shape->emplace(sizes, sizes + rank);
  const PartialShape expected = spec.ForRank(spec.shape, stored.size());
  if (expected && !Compatible(stored, *expected)) {
    return Invalid("Tensor ", spec.label, " was stored with shape ",
                   Describe(stored), ", but the accumulator expects ",
                   Describe(*spec.shape), ".");
  }
  for (size_t axis = 0; axis < stored.size(); ++axis) {
    if (stored[axis] < -1) {
      return Damaged("dims must be -1 or more, but tensor ", spec.label,
                     " has shape ", Describe(stored));
    }
    if (stored[axis] == -1 && expected) stored[axis] = (*expected)[axis];
  }
  return {};
}

}  // namespace

Status Export(Device& device, const Window& window, SnapshotHeader* header,
              BufferPtr* sums32, BufferPtr* sums64) {
  header->counters = window.counters();
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  int64_t sizes[2] = {0, 0};
  for (const Slot& slot : window.slots()) {
    const PartialShape shape =
        slot.kind() == Kind::kNone ? slot.spec().shape : slot.shape();
    header->dtypes.push_back(static_cast<int64_t>(slot.spec().dtype));
    header->ranks.push_back(shape ? static_cast<int64_t>(shape->size()) : -1);
    if (shape) append(header->dims, *shape);
    header->kinds.push_back(static_cast<int64_t>(slot.kind()));
    header->row_counts.push_back(slot.index().size());
    append(header->rows, slot.index().rows());
    append(header->row_weights, slot.row_weights());
    sizes[slot.spec().dtype == DType::kFloat64] += slot.size();
  }
  TF_ACCUM_TRY(device.Allocate(DType::kFloat32, sizes[0], sums32));
  TF_ACCUM_TRY(device.Allocate(DType::kFloat64, sizes[1], sums64));
  char* next[2] = {static_cast<char*>((*sums32)->data()),
                   static_cast<char*>((*sums64)->data())};
  std::vector<DivideJob> copies;
  for (const Slot& slot : window.slots()) {
    const DType dtype = SumType(slot.spec().dtype);
    char*& out = next[dtype == DType::kFloat64];
    copies.push_back({slot.sums(), out, slot.size(), 1, dtype});
    out += slot.size() * SizeOf(dtype);
  }
  device.backend().Divide(copies);
  return device.status();
}

Status Import(Device& device, const SnapshotHeader& header, Span sums32,
              Span sums64, Window* window) {
  TF_ACCUM_TRY(CheckHeader(header, *window));
  const bool per_row = window->reduction() == Reduction::kRowMean;
  Reader dims("dims", header.dims), rows("rows", header.rows);
  Reader row_weights("row_weights, which ROW_MEAN needs,", header.row_weights);
  Reader sums[2] = {{"sums32", sums32.data, sums32.size, 4},
                    {"sums64", sums64.data, sums64.size, 8}};
  std::vector<Slot> slots;
  DenseWork work;
  for (size_t i = 0; i < window->slots().size(); ++i) {
    const TensorSpec& spec = window->slots()[i].spec();
    PartialShape shape;
    TF_ACCUM_TRY(ReadShape(header, i, spec, dims, &shape));
    const int64_t kind = header.kinds[i], num_rows = header.row_counts[i];
    const bool filled = header.counters.count > 0 && shape;
    int64_t size = 0;
    if (kind == 1 && filled && !per_row && num_rows == 0 &&
        KnownFrom(*shape, 0)) {
      size = Elements(*shape);
    } else if (kind == 2 && filled && num_rows >= 0 && KnownFrom(*shape, 1)) {
      size = Product(num_rows, Elements(*shape, 1));
    } else if (kind != 0 || num_rows != 0) {
      return Damaged("tensor ", spec.label, " cannot have kind ", kind,
                     " with ", num_rows, " rows and shape ", Describe(shape),
                     " in ", per_row ? "a ROW_MEAN" : "a", " window of count ",
                     header.counters.count);
    }
    const int64_t* own_rows = nullptr;
    const double* own_weights = nullptr;
    const char* own_sums = nullptr;
    TF_ACCUM_TRY(rows.Read(num_rows, &own_rows));
    if (per_row) TF_ACCUM_TRY(row_weights.Read(num_rows, &own_weights));
    TF_ACCUM_TRY(sums[spec.dtype == DType::kFloat64].Read(size, &own_sums));
    TF_ACCUM_TRY(slots.emplace_back(spec, per_row)
                     .Load(device, static_cast<Kind>(kind),
                           shape.value_or(Shape{}), own_rows, own_weights,
                           num_rows, own_sums, &work));
  }
  for (const Reader* reader : {&dims, &rows, &sums[0], &sums[1]}) {
    TF_ACCUM_TRY(reader->Finish());
  }
  device.backend().Divide(work.divides);
  TF_ACCUM_TRY(device.status());
  window->Replace(std::move(slots), header.counters);
  return {};
}

}  // namespace tf_accum
