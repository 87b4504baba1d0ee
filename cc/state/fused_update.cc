#include "cc/state/fused_update.h"

#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <utility>

#include "cc/rules/rules.h"

namespace tf_accum {
namespace {

// Each of these mistakes would fill the variables with NaN.
Status CheckRule(const UpdateRule& rule) {
  const std::pair<const char*, double> numbers[] = {
      {"learning_rate", rule.learning_rate},
      {"beta_1, hyperparameters[0],", rule.beta_1},
      {"beta_2, hyperparameters[1],", rule.beta_2},
      {"epsilon, hyperparameters[2],", rule.epsilon},
      {"weight_decay, hyperparameters[3],", rule.weight_decay}};
  for (const auto& [name, value] : numbers) {
    if (!std::isfinite(value)) {
      return Invalid(name, " must be finite, but is ", value, ".");
    }
  }
  const std::string fault = rules::FactsOf(rule).fault;
  return fault.empty() ? Status{} : Invalid(fault);
}

Status CheckAveraging(const Averaging& averaging) {
  if (!(averaging.momentum >= 0 && averaging.momentum <= 1)) {
    return Invalid(
        "The average's momentum, hyperparameters[5], must be in [0, 1], but "
        "is ",
        averaging.momentum, ".");
  }
  const double every = averaging.overwrite_every;
  if (!(every >= 0 && std::fmod(every, 1) == 0)) {
    return Invalid(
        "The updates between overwrites, hyperparameters[6], must be a whole "
        "number, 0 or more, but are ",
        every, ".");
  }
  return {};
}

Status CheckRequest(const UpdateRequest& request, const Window& window) {
  if (request.steps < 1) {
    return Invalid("steps must be at least 1, but is ", request.steps, ".");
  }
  if (!(request.weight > 0)) {
    return Invalid("weight_per_update must be positive, but is ",
                   request.weight, ".");
  }
  // A dynamic loss scale reaches 0 after a long run of skipped updates.
  const bool spent = request.loss_scale == 0 && request.skip_non_finite;
  if (!spent &&
      (request.loss_scale == 0 || !std::isfinite(request.loss_scale))) {
    return Invalid("loss_scale must be finite and not 0, but is ",
                   request.loss_scale, ".");
  }
  TF_ACCUM_TRY(CheckRule(request.rule));
  if (request.averaging) TF_ACCUM_TRY(CheckAveraging(*request.averaging));
  if (request.clip != Clip::kNone && !(request.clip_limit > 0)) {
    return Invalid(
        "The clipping limit, hyperparameters[4], must be positive, but is ",
        request.clip_limit, ".");
  }
  if (window.reduction() == Reduction::kRowMean) {
    return Invalid("A fused update needs reduction MEAN or SUM, not ROW_MEAN.");
  }
  for (const Slot& slot : window.slots()) {
    const TensorSpec& spec = slot.spec();
    if (spec.dtype != SumType(spec.dtype) || !spec.shape ||
        !KnownFrom(*spec.shape, 0)) {
      return Invalid(
          "A fused update needs float32 or float64 tensors of known "
          "shape, but tensor ",
          spec.label, " is ", NameOf(spec.dtype), " ", Describe(spec.shape),
          ".");
    }
  }
  return request.batch ? window.Check(*request.batch) : Status{};
}

// Sums have lost the bounds between their slices.
Status CheckSlicesStayApart(const MicroBatch& batch, const Window& window,
                            bool full) {
  for (size_t i = 0; i < window.slots().size(); ++i) {
    const Slot& slot = window.slots()[i];
    if (batch.gradients[i].kind == Kind::kSparse &&
        !(full && slot.kind() == Kind::kNone)) {
      return Invalid(
          "keep_slices needs a sparse gradient to be alone in its window, but "
          "gradient ",
          slot.spec().label,
          full ? " comes after another." : " does not fill it.");
    }
  }
  return {};
}

// The lists that a sparse job points to.
struct RowLists {
  RowGroups groups;
  std::vector<int64_t> rows, positions;
};

// `last` is the micro-batch's gradient if the slot has not been given it.
Total TotalOf(const Slot& slot, const Gradient* last) {
  if (!last) return {slot.sums(), nullptr, slot.size(), slot.spec().dtype};
  const bool sparse = last->kind == Kind::kSparse;
  return {sparse ? nullptr : slot.sums(), last->values, Elements(last->shape),
          slot.spec().dtype};
}

// `storage` keeps the job's lists alive.
UpdateJob MakeJob(const UpdateRequest& request, bool ignores_zeros,
                  const Slot& slot, const Gradient* last,
                  const Parameter& parameter, std::deque<RowLists>* storage) {
  const Shape& shape = *slot.spec().shape;
  UpdateJob job{};
  job.size = Elements(shape);
  job.total = TotalOf(slot, last);
  job.variable = parameter.variable;
  job.slots = parameter.slots;
  job.decay = parameter.decay;
  job.layout = Layout::kDense;
  if ((last ? last->kind : slot.kind()) != Kind::kSparse) return job;
  RowLists& lists = storage->emplace_back();
  if (last) {
    lists.groups = GroupByRow(last->indices);
    job.starts = lists.groups.starts.data();
    job.sources = lists.groups.sources.data();
    // Keras's clipping by the global norm gives a dense gradient.
    job.squares_sum = request.clip == Clip::kGlobalNorm;
  }
  const std::vector<int64_t>& rows =
      last ? lists.groups.targets : slot.index().rows();
  job.num_rows = rows.size();
  job.width = Elements(shape, 1);
  job.variable_rows = shape[0];
  if (request.lazy || (ignores_zeros && !parameter.decay)) {
    job.layout = Layout::kListedRows;
    job.size = job.num_rows * job.width;
    job.rows = rows.data();
  } else {
    // Moments and decay move a row even when its gradient is zero.
    job.layout = Layout::kAllRows;
    SortRows(rows, &lists.rows, &lists.positions);
    job.rows = lists.rows.data();
    job.positions = lists.positions.data();
  }
  return job;
}

// What Keras multiplies a gradient by to bring `norm` within the limit.
double ClipFactor(const UpdateRequest& request, double norm) {
  if (request.clip == Clip::kGlobalNorm && !std::isfinite(norm)) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  return norm <= request.clip_limit ? 1 : request.clip_limit / norm;
}

double Sum(const std::vector<double>& terms) {
  return std::accumulate(terms.begin(), terms.end(), 0.0);
}

// Sets each job's factor, and the result's norm and outcome.
void Measure(Backend& backend, const UpdateRequest& request,
             const Window& window, const UpdateRule& rule,
             std::vector<UpdateJob>& jobs, UpdateResult* result) {
  for (UpdateJob& job : jobs) job.factor = 1 / request.loss_scale;
  const bool by_norm =
      request.clip == Clip::kNorm || request.clip == Clip::kGlobalNorm;
  if (!by_norm && !request.skip_non_finite && !request.measure) return;

  std::vector<Total> totals;
  for (const UpdateJob& job : jobs) totals.push_back(job.total);
  const std::vector<double> squares = backend.SquaredNorms(totals, rule.scale);
  const double all = Sum(squares);
  const double unit = 1 / std::abs(rule.divisor * request.loss_scale);
  result->squared_norm = all * unit * unit;
  if (request.skip_non_finite && !std::isfinite(result->squared_norm)) {
    result->outcome = Outcome::kSkipped;
  }
  for (size_t i = 0; by_norm && i < squares.size(); ++i) {
    const double square = request.clip == Clip::kNorm ? squares[i] : all;
    jobs[i].factor *= ClipFactor(request, std::sqrt(square) * unit);
  }
  // A measured batch has entered the window, where its repeated rows add up.
  if (request.measure && request.keep_slices) {
    totals.clear();
    for (const Slot& slot : window.slots())
      totals.push_back(TotalOf(slot, nullptr));
    result->squared_norm = Sum(backend.SquaredNorms(totals, 0)) * unit * unit;
  }
}

void Average(Backend& backend, const UpdateRequest& request,
             const Window& window, const std::vector<Parameter>& parameters) {
  std::vector<AverageJob> jobs;
  jobs.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const TensorSpec& spec = window.slots()[i].spec();
    jobs.push_back({parameters[i].variable, parameters[i].average,
                    Elements(*spec.shape), spec.dtype});
  }
  const int64_t step = request.rule.step;
  const double every = request.averaging->overwrite_every;
  // The first update starts each average at its variable.
  backend.Average(jobs, step == 1 ? 0 : request.averaging->momentum,
                  every > 0 && std::fmod(step, every) == 0);
}

}  // namespace

Status AddAndUpdate(Device& device, const UpdateRequest& request,
                    Window* window, UpdateResult* result) {
  TF_ACCUM_TRY(CheckRequest(request, *window));
  const MicroBatch* batch = request.batch;
  const Counters& counters = window->counters();
  const bool full = batch
                        ? Next(counters.count) >= request.steps ||
                              counters.weight + batch->weight >= request.weight
                        : counters.count > 0;
  if (batch && request.keep_slices) {
    TF_ACCUM_TRY(CheckSlicesStayApart(*batch, *window, full));
  }
  if (!full) {
    if (batch) TF_ACCUM_TRY(window->Add(device, *batch));
    result->counters = counters;
    return {};
  }

  // The update reads the gradients in `last` from the batch itself. Those skip
  // the window, unless the add is needed to measure them.
  const std::vector<Slot>& slots = window->slots();
  std::vector<bool> present(slots.size()), skips(slots.size());
  std::vector<const Gradient*> last(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    const Kind kind = batch ? batch->gradients[i].kind : Kind::kNone;
    present[i] = slots[i].kind() != Kind::kNone || kind != Kind::kNone;
    if (kind == Kind::kNone || batch->weight == 0) continue;
    if (kind == Kind::kSparse
            ? request.keep_slices
            : slots[i].kind() != Kind::kSparse && !batch->squared_norm) {
      last[i] = &batch->gradients[i];
      skips[i] = !batch->squared_norm;
    }
  }
  std::vector<Parameter> parameters(slots.size());
  TF_ACCUM_TRY(request.acquire(present, &parameters));
  if (batch) TF_ACCUM_TRY(window->Add(device, *batch, skips));

  UpdateRule rule = request.rule;
  rule.scale = batch ? batch->weight * batch->scale : 0;
  rule.divisor = window->divisor();
  rule.clip_value = request.clip == Clip::kValue
                        ? request.clip_limit
                        : std::numeric_limits<double>::infinity();
  return window->Commit(device, [&] {
    const bool ignores_zeros = rules::FactsOf(rule).ignores_zeros;
    std::vector<UpdateJob> jobs;
    jobs.reserve(slots.size());
    std::deque<RowLists> storage;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (!present[i]) continue;
      jobs.push_back(MakeJob(request, ignores_zeros, slots[i], last[i],
                             parameters[i], &storage));
    }
    result->counters = counters;
    result->outcome = Outcome::kUpdated;
    Backend& backend = device.backend();
    Measure(backend, request, *window, rule, jobs, result);
    if (result->outcome == Outcome::kUpdated) {
      backend.Update(jobs, rule);
      if (request.averaging) Average(backend, request, *window, parameters);
    }
    window->Advance();
  });
}

}  // namespace tf_accum
