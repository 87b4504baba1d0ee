#include "cc/state/fused_update.h"

#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <utility>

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
  const auto is_rate = [](double beta) { return beta >= 0 && beta < 1; };
  if (rule.rule == Rule::kAdam &&
      !(is_rate(rule.beta_1) && is_rate(rule.beta_2))) {
    return Invalid("Adam's beta_1 and beta_2 must be in [0, 1), but are ",
                   rule.beta_1, " and ", rule.beta_2, ".");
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
      !(request.loss_scale > 0 && std::isfinite(request.loss_scale))) {
    return Invalid("loss_scale must be finite and positive, but is ",
                   request.loss_scale, ".");
  }
  TF_ACCUM_TRY(CheckRule(request.rule));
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

// `storage` keeps the sorted rows alive.
UpdateJob MakeJob(const Slot& slot, const void* last_gradient,
                  const Parameter& parameter, Rule rule,
                  std::deque<std::vector<int64_t>>* storage) {
  const Shape& shape = *slot.spec().shape;
  UpdateJob job{};
  job.size = Elements(shape);
  job.total = {slot.sums(), last_gradient, job.size, slot.spec().dtype};
  job.variable = parameter.variable;
  job.m = parameter.m;
  job.v = parameter.v;
  job.decay = parameter.decay;
  job.layout = Layout::kDense;
  if (slot.kind() != Kind::kSparse) return job;
  job.total.size = slot.size();
  job.num_rows = slot.index().size();
  job.width = slot.width();
  job.variable_rows = shape[0];
  if (rule == Rule::kSgd && !parameter.decay) {
    job.layout = Layout::kListedRows;
    job.size = slot.size();
    job.rows = slot.index().rows().data();
  } else {
    // Moments and decay move a row even when its gradient is zero.
    job.layout = Layout::kAllRows;
    std::vector<int64_t>& rows = storage->emplace_back();
    std::vector<int64_t>& positions = storage->emplace_back();
    slot.index().Sorted(&rows, &positions);
    job.rows = rows.data();
    job.positions = positions.data();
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

// Sets each job's factor, and the result's norm and outcome.
void Measure(Backend& backend, const UpdateRequest& request,
             const UpdateRule& rule, std::vector<UpdateJob>& jobs,
             UpdateResult* result) {
  for (UpdateJob& job : jobs) job.factor = 1 / request.loss_scale;
  const bool by_norm =
      request.clip == Clip::kNorm || request.clip == Clip::kGlobalNorm;
  if (!by_norm && !request.skip_non_finite && !request.measure) return;

  std::vector<Total> totals;
  for (const UpdateJob& job : jobs) totals.push_back(job.total);
  const std::vector<double> squares = backend.SquaredNorms(totals, rule.scale);
  const double all = std::accumulate(squares.begin(), squares.end(), 0.0);
  const double unit = 1 / (rule.divisor * request.loss_scale);
  result->squared_norm = all * unit * unit;
  if (request.skip_non_finite && !std::isfinite(result->squared_norm)) {
    result->outcome = Outcome::kSkipped;
  }
  for (size_t i = 0; by_norm && i < squares.size(); ++i) {
    const double square = request.clip == Clip::kNorm ? squares[i] : all;
    jobs[i].factor *= ClipFactor(request, std::sqrt(square) * unit);
  }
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
  if (!full) {
    if (batch) TF_ACCUM_TRY(window->Add(device, *batch));
    result->counters = counters;
    return {};
  }

  const std::vector<Slot>& slots = window->slots();
  std::vector<bool> present(slots.size()), fused(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    const Kind last = batch ? batch->gradients[i].kind : Kind::kNone;
    present[i] = slots[i].kind() != Kind::kNone || last != Kind::kNone;
    fused[i] = last == Kind::kDense && slots[i].kind() != Kind::kSparse &&
               batch->weight != 0 && !batch->squared_norm;
  }
  std::vector<Parameter> parameters(slots.size());
  TF_ACCUM_TRY(request.acquire(present, &parameters));
  if (batch) TF_ACCUM_TRY(window->Add(device, *batch, fused));

  UpdateRule rule = request.rule;
  rule.scale = batch ? batch->weight * batch->scale : 0;
  rule.divisor = window->divisor();
  rule.clip_value = request.clip == Clip::kValue
                        ? request.clip_limit
                        : std::numeric_limits<double>::infinity();
  return window->Commit(device, [&] {
    std::vector<UpdateJob> jobs;
    jobs.reserve(slots.size());
    std::deque<std::vector<int64_t>> storage;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (!present[i]) continue;
      jobs.push_back(MakeJob(slots[i],
                             fused[i] ? batch->gradients[i].values : nullptr,
                             parameters[i], rule.rule, &storage));
    }
    result->counters = counters;
    result->outcome = Outcome::kUpdated;
    Measure(device.backend(), request, rule, jobs, result);
    if (result->outcome == Outcome::kUpdated) {
      device.backend().Update(jobs, rule);
    }
    window->Advance();
  });
}

}  // namespace tf_accum
