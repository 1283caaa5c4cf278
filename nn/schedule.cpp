#include <ferry/create.h>
#include <ferry/schedule.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "engine/check.h"
#include "nn/training_support.h"

namespace ferry::optim {
namespace {

using Curve = std::function<double(int64_t, double)>;

Curve after_warmup(std::string_view call, int64_t steps, Curve then) {
  check_range(call, "warmup_steps", static_cast<double>(steps), 0);
  return [steps, then = std::move(then)](int64_t step, double lr) {
    return step < steps ? lr * static_cast<double>(step + 1) / static_cast<double>(steps) : then(step - steps, lr);
  };
}

/// How far `step` is along `total` steps, from 0 to 1.
double progress(int64_t step, int64_t total) {
  return static_cast<double>(std::min(step, total)) / static_cast<double>(total);
}

Curve lambda_curve(std::function<double(int64_t)> factor) {
  if (!factor) fail("LambdaLR", "the function is empty; pass one from the step to a factor");
  return [factor = std::move(factor)](int64_t step, double lr) { return lr * factor(step); };
}

Curve step_curve(const StepLROptions& options) {
  check_range("StepLR", "step_size", static_cast<double>(options.step_size), 1);
  check_range("StepLR", "gamma", options.gamma, 0);
  return after_warmup("StepLR", options.warmup_steps, [options](int64_t step, double lr) {
    const int64_t drops = step / options.step_size;
    return lr * std::pow(options.gamma, drops);
  });
}

Curve cosine_curve(const CosineAnnealingLROptions& options) {
  check_range("CosineAnnealingLR", "T_max", static_cast<double>(options.T_max), 1);
  check_range("CosineAnnealingLR", "eta_min", options.eta_min, 0);
  return after_warmup("CosineAnnealingLR", options.warmup_steps, [options](int64_t step, double lr) {
    return std::lerp(options.eta_min, lr, (1 + std::cos(std::numbers::pi * progress(step, options.T_max))) / 2);
  });
}

Curve linear_curve(const LinearLROptions& options) {
  check_range("LinearLR", "start_factor", options.start_factor, 0);
  check_range("LinearLR", "end_factor", options.end_factor, 0);
  check_range("LinearLR", "total_iters", static_cast<double>(options.total_iters), 1);
  return after_warmup("LinearLR", options.warmup_steps, [options](int64_t step, double lr) {
    return lr * std::lerp(options.start_factor, options.end_factor, progress(step, options.total_iters));
  });
}

}  // namespace

LRScheduler::LRScheduler(Optimizer& optimizer, Curve curve) : optimizer_(&optimizer), curve_(std::move(curve)) {
  go_to(0);
}

// A group that was added after the schedule joins it with the rate that it has.
std::vector<double> LRScheduler::initial_lrs() const {
  std::vector<double> all = initial_lrs_;
  while (all.size() < optimizer_->group_count()) all.push_back(optimizer_->lr(all.size()));
  return all;
}

void LRScheduler::go_to(int64_t step) {
  initial_lrs_ = initial_lrs();
  std::vector<double> rates = initial_lrs_;
  for (double& rate : rates) {
    rate = curve_(step, rate);
    if (!(rate >= 0 && std::isfinite(rate)))
      fail("LRScheduler", "the rate for step ", step, " is ", rate,
           "; the schedule must give finite ones of at least 0");
  }
  for (std::size_t group = 0; group < rates.size(); ++group) optimizer_->set_lr(rates[group], group);
  step_ = step;
}

void LRScheduler::step() { go_to(step_ + 1); }

StateDict LRScheduler::state_dict() const {
  const std::vector<double> initial = initial_lrs();
  return {{"last_epoch", whole_entry(step_)}, {"base_lrs", tensor(initial, {std::ssize(initial)}, {.dtype = f64})}};
}

void LRScheduler::load_state_dict(const StateDict& state) {
  constexpr const char* kCall = "LRScheduler::load_state_dict";
  check_state_fits(kCall, state_dict(), state);
  check_range(kCall, "last_epoch", state.at("last_epoch").item(), 0, kLargestCount);
  std::vector<double> initial = state.at("base_lrs").to_vector<double>();
  for (const double lr : initial) check_range(kCall, "one of base_lrs", lr, 0);
  step_ = state.at("last_epoch").item<int64_t>();
  initial_lrs_ = std::move(initial);
}

LambdaLR::LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor)
    : LRScheduler(optimizer, lambda_curve(std::move(factor))) {}

StepLR::StepLR(Optimizer& optimizer, const StepLROptions& options) : LRScheduler(optimizer, step_curve(options)) {}

CosineAnnealingLR::CosineAnnealingLR(Optimizer& optimizer, const CosineAnnealingLROptions& options)
    : LRScheduler(optimizer, cosine_curve(options)) {}

LinearLR::LinearLR(Optimizer& optimizer, const LinearLROptions& options)
    : LRScheduler(optimizer, linear_curve(options)) {}

}  // namespace ferry::optim
