// Compares every kernel with a float64 reference on random data.
//
//   compare            runs each case but "huge", which needs 13 GB
//   compare NAME...    runs those cases

#include <cstdio>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <string>

#include "benchmarks/gpu/array.h"
#include "cc/rules/rules.h"

namespace tf_accum::rig {
namespace {

constexpr DType kTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                            DType::kFloat64};
constexpr DType kSumTypes[] = {DType::kFloat32, DType::kFloat64};
constexpr int kNoLimit = std::numeric_limits<int>::max();
constexpr double kScale = 0.75;

int Below(int limit) { return static_cast<int>(Random()() % limit); }

// Aligned half of the time.
int AnyOffset() { return Below(2) ? 0 : 1 + Below(7); }

// Around the ends of a pack and of a tile, then more tensors than one table
// holds. The first and the last are empty.
std::vector<int64_t> Sizes() {
  std::vector<int64_t> sizes{0, 1, 3, 8, 9, 4095, 4096, 0, 4097, 13001};
  for (int i = 0; i < 200; ++i) sizes.push_back(1 + Below(20));
  sizes.push_back(0);
  return sizes;
}

// `count` distinct numbers below `limit`, in no order.
std::vector<int64_t> Distinct(int64_t count, int64_t limit) {
  std::vector<int64_t> rows(limit);
  std::iota(rows.begin(), rows.end(), 0);
  std::shuffle(rows.begin(), rows.end(), Random());
  rows.resize(count);
  return rows;
}

void Succeeded(const Backend& backend) {
  Require(backend.error().empty(), backend.error());
}

double* Doubles(const Array& array) {
  return static_cast<double*>(array.data());
}

void Add(Backend& backend) {
  for (bool measure : {false, true}) {
    std::deque<Array> grads, sums;
    std::vector<AddJob> jobs;
    Array norm(DType::kFloat64, 1);
    for (int64_t size : Sizes()) {
      for (DType dtype : kTypes) {
        Array& grad = grads.emplace_back(dtype, size, AnyOffset());
        Array& sum = sums.emplace_back(SumType(dtype), size, AnyOffset());
        const bool first = Below(2);
        if (first) sum.Poison();
        jobs.push_back({grad.data(), sum.data(), size, dtype, first});
        for (int64_t i = 0; i < size; ++i) {
          const double g = grad.expected[i];
          sum.expected[i] = (first ? 0 : sum.expected[i]) + kScale * g;
          if (measure) norm.expected[0] += g * g;
        }
      }
    }
    backend.Add({}, kScale, measure ? Doubles(norm) : nullptr);
    backend.Add(jobs, kScale, measure ? Doubles(norm) : nullptr);
    Succeeded(backend);
    for (const Array& grad : grads) grad.Verify("grad", 0);
    for (const Array& sum : sums) sum.Verify("sum");
    norm.Verify("squared_norm", 1000);
  }
}

void Divide(Backend& backend) {
  std::deque<Array> arrays;
  std::vector<DivideJob> jobs;
  for (int64_t size : Sizes()) {
    for (DType dtype : kTypes) {
      const bool zeros = Below(4) == 0;
      const bool in_place = dtype == SumType(dtype) && Below(2);
      const double divisor = 1 + Below(7);
      Array& sum =
          arrays.emplace_back(SumType(dtype), size, AnyOffset(), -99, 99);
      Array& out =
          in_place ? sum : arrays.emplace_back(dtype, size, AnyOffset());
      jobs.push_back(
          {zeros ? nullptr : sum.data(), out.data(), size, divisor, dtype});
      for (int64_t i = 0; i < size; ++i) {
        out.expected[i] = zeros ? 0 : sum.expected[i] / divisor;
      }
    }
  }
  backend.Divide(jobs);
  Succeeded(backend);
  for (const Array& array : arrays) array.Verify("out");
}

// Makes each kind of Total in turn, and gives its elements.
Total MakeTotal(DType dtype, int64_t size, int kind, std::deque<Array>& arrays,
                std::vector<double>* elements) {
  Total total{nullptr, nullptr, size, dtype};
  elements->assign(size, 0);
  const auto include = [&](double scale) {
    const Array& array = arrays.emplace_back(dtype, size, AnyOffset());
    for (int64_t i = 0; i < size; ++i) {
      (*elements)[i] += scale * array.expected[i];
    }
    return array.data();
  };
  if (kind % 4 < 2) total.sum = include(1);
  if (kind % 2 == 1) total.grad = include(kScale);
  return total;
}

void Norms(Backend& backend) {
  std::deque<Array> arrays;
  std::vector<Total> totals;
  std::vector<double> expected, elements;
  for (int64_t size : Sizes()) {
    for (int kind = 0; kind < 4; ++kind) {
      totals.push_back(
          MakeTotal(kSumTypes[Below(2)], size, kind, arrays, &elements));
      expected.push_back(std::inner_product(elements.begin(), elements.end(),
                                            elements.begin(), 0.0));
    }
  }
  const std::vector<double> norms = backend.SquaredNorms(totals, kScale);
  Succeeded(backend);
  Require(norms.size() == totals.size(), "Got ", norms.size(), " norms.");
  for (size_t i = 0; i < norms.size(); ++i) {
    Require(Near(norms[i], expected[i], 16 * Tolerance(totals[i].dtype)),
            "Norm ", i, " is ", norms[i], ", not ", expected[i], ".");
  }
  Require(backend.SquaredNorms(totals, kScale) == norms, "Norms vary.");
  Require(backend.SquaredNorms({}, kScale).empty(), "Norms of nothing.");
}

// The finite check is the norm, so only an infinity or a NaN may spoil it.
void Finite(Backend& backend) {
  for (double value : {double{NAN}, double{-INFINITY}, 3e38}) {
    for (int64_t place : {0, 4096, 5002}) {
      Array sum(DType::kFloat32, 5003), other(DType::kFloat32, 5);
      sum.expected[place] = value;
      sum.Store();
      const std::vector<double> norms = backend.SquaredNorms(
          {{sum.data(), nullptr, sum.size(), sum.dtype()},
           {other.data(), nullptr, other.size(), other.dtype()}},
          1);
      Succeeded(backend);
      Require(std::isfinite(norms[0]) == std::isfinite(value) &&
                  std::isfinite(norms[1]),
              value, " at ", place, " gives ", norms[0], " and ", norms[1]);
    }
  }
}

void AddRows(Backend& backend) {
  constexpr int64_t kRows = 70, kGroups = 40, kEntries = 150, kFirstNew = 35;
  for (DType dtype : kTypes) {
    for (int64_t width : {0, 1, 7, 64, 131}) {
      Array grad(dtype, kEntries * width, AnyOffset());
      Array sum(SumType(dtype), kRows * width, AnyOffset());
      std::fill(sum.expected.begin() + kFirstNew * width, sum.expected.end(),
                NAN);
      sum.Store();
      Array norm(DType::kFloat64, 1);
      const bool measure = width != 64;
      const std::vector<int64_t> targets = Distinct(kGroups, kRows);
      const std::vector<int64_t> sources = Distinct(kEntries, kEntries);
      std::vector<int64_t> starts = Distinct(kGroups - 1, kEntries - 1);
      for (int64_t& start : starts) ++start;
      starts.insert(starts.end(), {0, kEntries});
      std::sort(starts.begin(), starts.end());
      for (int64_t g = 0; g < kGroups; ++g) {
        for (int64_t column = 0; column < width; ++column) {
          double own = 0;
          for (int64_t i = starts[g]; i < starts[g + 1]; ++i) {
            own += grad.expected[sources[i] * width + column];
          }
          double& place = sum.expected[targets[g] * width + column];
          place = (targets[g] >= kFirstNew ? 0 : place) + kScale * own;
          if (measure) norm.expected[0] += own * own;
        }
      }
      backend.AddRows(
          {grad.data(), sum.data(), targets.data(), starts.data(),
           sources.data(), kGroups, width, kFirstNew, kEntries, kRows, dtype},
          kScale, measure ? Doubles(norm) : nullptr);
      Succeeded(backend);
      sum.Verify("sum", 4);
      norm.Verify("squared_norm",
                  16 * Tolerance(sum.dtype()) / Tolerance(DType::kFloat64));
    }
  }
}

void MoveRows(Backend& backend) {
  constexpr int64_t kRows = 50, kMoved = 41;
  for (DType dtype : kTypes) {
    for (int64_t width : {0, 1, 7, 64, 131}) {
      for (int lists = 0; lists < 8; ++lists) {
        Array sum(SumType(dtype), kRows * width, AnyOffset(), -99, 99);
        Array out(dtype, kRows * width, AnyOffset());
        const std::vector<int64_t> targets = Distinct(kMoved, kRows);
        const std::vector<int64_t> sources = Distinct(kMoved, kRows);
        std::vector<double> divisors(kMoved);
        for (double& divisor : divisors) divisor = 1 + Below(9);
        const MoveRowsJob job{sum.data(),
                              out.data(),
                              lists & 1 ? targets.data() : nullptr,
                              lists & 2 ? sources.data() : nullptr,
                              lists & 4 ? divisors.data() : nullptr,
                              3,
                              kMoved,
                              width,
                              kRows,
                              kRows,
                              dtype};
        for (int64_t i = 0; i < kMoved; ++i) {
          for (int64_t column = 0; column < width; ++column) {
            out.expected[(job.targets ? targets[i] : i) * width + column] =
                sum.expected[(job.sources ? sources[i] : i) * width + column] /
                (job.divisors ? divisors[i] : job.divisor);
          }
        }
        backend.MoveRows(job);
        Succeeded(backend);
        out.Verify("out");
      }
    }
  }
}

UpdateRule MakeRule(std::string_view name) {
  return {name, 0.25, 0.125, 0.875, 0.75, 0.25, 0.3, 3, kScale, 2};
}

// A variable and its slots. Their expected values come from the rule's own
// struct in float64, which the package's tests compare with Keras.
struct Parameter {
  Parameter(DType dtype, int64_t size, const UpdateRule& update)
      : variable(dtype, size, AnyOffset()), rule(update), job{} {
    job.variable = variable.data();
    rules::With<double>(rule, [&](auto own) {
      for (int k = 0; k < own.kSlots; ++k) {
        job.slots[k] =
            slots.emplace_back(dtype, size, AnyOffset(), 0.05, 0.5).data();
      }
      step = [own](double g, double square, double& x, double* values) {
        own.Step(g, square, x, values);
      };
    });
    job.size = size;
    job.factor = 0.5 + Below(3);
    job.decay = Below(2);
  }

  // `totals` has one number for each of the element's slices.
  void Expect(int64_t i, const std::vector<double>& totals) {
    const UpdateRule& r = rule;
    double g = 0, square = 0, values[kMaxSlots];
    for (double total : totals) {
      const double own = std::clamp(total / r.divisor * job.factor,
                                    -r.clip_value, r.clip_value);
      g += own;
      square += own * own;
    }
    double& x = variable.expected[i];
    if (job.decay) x *= 1 - r.learning_rate * r.weight_decay;
    for (size_t k = 0; k < slots.size(); ++k) values[k] = slots[k].expected[i];
    step(g, job.squares_sum ? g * g : square, x, values);
    for (size_t k = 0; k < slots.size(); ++k) slots[k].expected[i] = values[k];
  }

  Array variable;
  std::deque<Array> slots;
  UpdateRule rule;
  std::function<void(double, double, double&, double*)> step;
  UpdateJob job;
  std::vector<int64_t> rows, positions, starts, sources;
};

void RunUpdate(Backend& backend, const std::deque<Parameter>& parameters) {
  std::vector<UpdateJob> jobs;
  for (const Parameter& p : parameters) jobs.push_back(p.job);
  backend.Update(jobs, parameters.front().rule);
  Succeeded(backend);
  for (const Parameter& p : parameters) {
    p.variable.Verify("variable", 2);
    for (const Array& slot : p.slots) slot.Verify("slot");
  }
}

void Update(Backend& backend) {
  for (std::string_view rule : rules::Names()) {
    std::deque<Array> arrays;
    std::deque<Parameter> parameters;
    std::vector<double> elements;
    for (int64_t size : Sizes()) {
      for (DType dtype : kSumTypes) {
        Parameter& p = parameters.emplace_back(dtype, size, MakeRule(rule));
        p.job.total = MakeTotal(dtype, size, Below(4), arrays, &elements);
        for (int64_t i = 0; i < size; ++i) p.Expect(i, {elements[i]});
      }
    }
    RunUpdate(backend, parameters);
  }
}

// Gives `touched` of the rows one slice each, or at random one or two.
void ExpectRows(Parameter& p, std::deque<Array>& arrays, int64_t rows,
                int64_t width, int64_t touched, Layout layout) {
  const bool all = layout == Layout::kAllRows, grouped = Below(2);
  p.rows = Distinct(touched, rows);
  if (all) {
    std::sort(p.rows.begin(), p.rows.end());
    p.positions = Distinct(touched, touched);
  }
  p.starts = {0};
  for (int64_t g = 0; g < touched; ++g) {
    p.starts.push_back(p.starts.back() + 1 + grouped * Below(2));
  }
  p.sources = Distinct(p.starts.back(), p.starts.back());
  std::vector<double> elements;
  p.job.total = MakeTotal(p.variable.dtype(), p.starts.back() * width, Below(4),
                          arrays, &elements);
  p.job.size = (all ? rows : touched) * width;
  p.job.layout = layout;
  p.job.rows = p.rows.data();
  p.job.positions = p.positions.data();
  p.job.num_rows = touched;
  p.job.width = width;
  p.job.variable_rows = rows;
  p.job.starts = grouped ? p.starts.data() : nullptr;
  p.job.sources = p.sources.data();
  p.job.squares_sum = Below(2);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t i =
        std::find(p.rows.begin(), p.rows.end(), row) - p.rows.begin();
    for (int64_t column = 0; column < width && (all || i < touched); ++column) {
      std::vector<double> totals;
      if (i < touched) {
        const int64_t g = all ? p.positions[i] : i;
        for (int64_t k = p.starts[g]; k < p.starts[g + 1]; ++k) {
          totals.push_back(
              elements[(grouped ? p.sources[k] : k) * width + column]);
        }
      }
      p.Expect(row * width + column, totals);
    }
  }
}

void UpdateRows(Backend& backend) {
  constexpr int64_t kRows = 40;
  for (std::string_view rule : rules::Names()) {
    std::deque<Array> arrays;
    std::deque<Parameter> parameters;
    for (DType dtype : kSumTypes) {
      for (Layout layout : {Layout::kListedRows, Layout::kAllRows}) {
        for (int64_t width : {0, 1, 7, 96}) {
          for (int64_t touched : {0, 13, 40}) {
            ExpectRows(
                parameters.emplace_back(dtype, kRows * width, MakeRule(rule)),
                arrays, kRows, width, touched, layout);
          }
        }
      }
    }
    RunUpdate(backend, parameters);
  }
}

void Average(Backend& backend) {
  for (bool overwrite : {false, true}) {
    std::deque<Array> arrays;
    std::vector<AverageJob> jobs;
    for (int64_t size : Sizes()) {
      for (DType dtype : kSumTypes) {
        Array& variable = arrays.emplace_back(dtype, size, AnyOffset());
        Array& average = arrays.emplace_back(dtype, size, AnyOffset());
        jobs.push_back({variable.data(), average.data(), size, dtype});
        for (int64_t i = 0; i < size; ++i) {
          average.expected[i] =
              0.75 * average.expected[i] + 0.25 * variable.expected[i];
        }
        if (overwrite) variable.expected = average.expected;
      }
    }
    backend.Average(jobs, 0.75, overwrite);
    Succeeded(backend);
    for (const Array& array : arrays) array.Verify("variable or average");
  }
}

// A wrong row is an error that names it, and nothing is written.
void WrongRows(Backend&) {
  constexpr DType kType = DType::kFloat32;
  constexpr int64_t kRows = 4, kWidth = 8;
  for (int64_t wrong : {int64_t{-1}, kRows, int64_t{1} << 40,
                        std::numeric_limits<int64_t>::min()}) {
    Array in(kType, kRows * kWidth), out(kType, kRows * kWidth);
    const int64_t good[] = {0, 1, 2}, bad[] = {0, wrong, 2};
    const auto refused = [&](const std::string& name, const auto& call) {
      const std::unique_ptr<Backend> backend = MakeBackend(Stream(), kNoLimit);
      call(*backend);
      Require(backend->error().find(Text(name, "[1] is ", wrong)) == 0, name,
              "[1] = ", wrong, " gives the error '", backend->error(), "'.");
      backend->Divide({{nullptr, out.data(), out.size(), 1, kType}});
      out.Verify("out", 0);
    };
    for (const std::string name : {"targets", "starts", "sources"}) {
      const auto list = [&](const char* own) {
        return name == own ? bad : good;
      };
      refused(name, [&](Backend& backend) {
        backend.AddRows({in.data(), out.data(), list("targets"), list("starts"),
                         list("sources"), 2, kWidth, 0, kRows, kRows, kType},
                        1, nullptr);
      });
      if (name == "starts") continue;
      refused(name, [&](Backend& backend) {
        backend.MoveRows({in.data(), out.data(), list("targets"),
                          list("sources"), nullptr, 1, 2, kWidth, kRows, kRows,
                          kType});
      });
    }
    for (const std::string name : {"rows", "positions", "starts", "sources"}) {
      const auto list = [&](const char* own) {
        return name == own ? bad : good;
      };
      refused(name, [&](Backend& backend) {
        backend.Update({{{in.data(), nullptr, 2 * kWidth, kType},
                         out.data(),
                         {},
                         out.size(),
                         1,
                         true,
                         Layout::kAllRows,
                         list("rows"),
                         list("positions"),
                         2,
                         kWidth,
                         kRows,
                         list("starts"),
                         list("sources"),
                         false}},
                       MakeRule("sgd"));
      });
    }
  }
}

// More than 2^31 elements, all zero but for marks where an index could wrap.
void Huge(Backend& backend) {
  constexpr int64_t kSize = (int64_t{1} << 31) + 4099;
  constexpr int64_t kMarks[] = {0,          (1 << 30) - 1,    1 << 30,
                                0x7fffffff, int64_t{1} << 31, kSize - 1};
  const std::shared_ptr<void> grad = Allocate(2 * kSize);
  const std::shared_ptr<void> sum = Allocate(4 * kSize);
  backend.Divide({{nullptr, grad.get(), kSize, 1, DType::kBFloat16}});
  double value = 0, square = 0;
  for (int64_t at : kMarks) {
    const BFloat16 mark = Narrow<BFloat16>(static_cast<float>(++value));
    square += 4 * value * value;
    Upload(static_cast<BFloat16*>(grad.get()) + at, &mark, sizeof(mark));
  }
  backend.Add({{grad.get(), sum.get(), kSize, DType::kBFloat16, true}}, 2,
              nullptr);
  const double norm = backend.SquaredNorms(
      {{sum.get(), nullptr, kSize, DType::kFloat32}}, 1)[0];
  Array marks(DType::kFloat32, std::size(kMarks));
  backend.MoveRows({sum.get(), marks.data(), nullptr, kMarks, nullptr, 2,
                    marks.size(), 1, kSize, marks.size(), DType::kFloat32});
  Succeeded(backend);
  Require(norm == square, "The norm is ", norm, ", not ", square, ".");
  std::iota(marks.expected.begin(), marks.expected.end(), 1);
  marks.Verify("marks", 0);
}

int Main(std::vector<std::string> names) {
  const std::map<std::string, void (*)(Backend&)> cases{
      {"add", Add},
      {"divide", Divide},
      {"norms", Norms},
      {"finite", Finite},
      {"add_rows", AddRows},
      {"move_rows", MoveRows},
      {"average", Average},
      {"update", Update},
      {"update_rows", UpdateRows},
      {"wrong_rows", WrongRows},
      {"huge", Huge}};
  if (names.empty()) {
    for (const auto& entry : cases) {
      if (entry.first != "huge") names.push_back(entry.first);
    }
  }
  int failures = 0;
  for (const std::string& name : names) {
    try {
      Require(cases.count(name), "There is no such case.");
      cases.at(name)(*MakeBackend(Stream(), kNoLimit));
      // With two blocks a launch, tensors span launches and threads loop.
      if (name != "huge") cases.at(name)(*MakeBackend(Stream(), 2));
      std::printf("ok      %s\n", name.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED  %s: %s\n", name.c_str(), error.what());
      ++failures;
    }
  }
  return failures > 0;
}

}  // namespace
}  // namespace tf_accum::rig

int main(int argc, char** argv) {
  return tf_accum::rig::Main({argv + 1, argv + argc});
}
