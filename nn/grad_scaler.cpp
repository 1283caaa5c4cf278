#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/grad_scaler.h>

#include <limits>

#include "engine/formula.h"
#include "engine/trace.h"
#include "nn/gradients.h"
#include "nn/training_support.h"

namespace ferry {
namespace {

// Within these the scale and its reciprocal are normal f32 values, so it can always recover.
constexpr double kSmallestScale = 0x1p-126, kLargestScale = 0x1p126;

void check_scale(std::string_view call, std::string_view name, double scale) {
  check_range(call, name, scale, kSmallestScale, 2 * kLargestScale);
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options)
    : options_(options), scale_(full({}, options.init_scale)), good_steps_(whole_entry(0)) {
  check_scale("GradScaler", "init_scale", options.init_scale);
  check_range("GradScaler", "growth_factor", options.growth_factor, 1);
  check_range("GradScaler", "backoff_factor", options.backoff_factor, kSmallestScale, 1);
  check_range("GradScaler", "growth_interval", static_cast<double>(options.growth_interval), 1);
}

Tensor GradScaler::scale(const Tensor& loss) {
  check_floating("GradScaler::scale", loss);
  if (!options_.enabled) return loss;
  if (!placed_) {
    const Scoped once(Trace::active(), nullptr);
    good_steps_ = good_steps_.to(loss.device());
    scale_ = scale_.to(loss.device());
    placed_ = true;
  }
  return loss.to(wide(loss.dtype())) * scale_.to(loss.device());
}

GradScaler::Unscaled* GradScaler::find(const optim::Optimizer& optimizer) {
  std::erase_if(unscaled_, [](const Unscaled& entry) { return !*entry.holds; });
  for (Unscaled& entry : unscaled_) {
    if (entry.optimizer == &optimizer) return &entry;
  }
  return nullptr;
}

void GradScaler::unscale_(const optim::Optimizer& optimizer) {
  constexpr const char* kCall = "GradScaler::unscale_";
  if (!options_.enabled) return;
  if (!placed_) fail(kCall, "no loss has been scaled; call scale(loss).backward() first");
  if (find(optimizer) != nullptr) fail(kCall, "these gradients are unscaled already; call update() after each step");
  const Gradients gradients(kCall, optimizer.parameters());
  gradients.scale(reciprocal(scale_));
  const Tensor largest =
      gradients.empty() ? zeros_like(scale_) : gradients.norm(std::numeric_limits<double>::infinity());
  const auto holds = std::make_shared<bool>(false);
  if (Trace* trace = Trace::active()) trace->flag(holds, Use::write);
  unscaled_.push_back({&optimizer, logical_not(isfinite(largest)), false, holds});
  *holds = true;
}

void GradScaler::step(optim::Optimizer& optimizer) {
  if (!options_.enabled) return optimizer.step();
  if (find(optimizer) == nullptr) unscale_(optimizer);
  Unscaled& entry = *find(optimizer);
  if (entry.stepped) fail("GradScaler::step", "this optimizer has stepped already; call update() after each step");
  optimizer.step_unless(entry.overflowed);
  entry.stepped = true;
}

void GradScaler::update() {
  static const Formula formula(
      "GradScaler::update", Result::floating,
      [](Expr scale, Expr good_steps, Expr overflowed, Expr growth, Expr backoff, Expr interval) {
        const Expr run = where(overflowed, 0, good_steps + 1), grows = run >= interval;
        const Expr next = scale * where(overflowed, backoff, where(grows, growth, 1));
        return Exprs{minimum(maximum(next, kSmallestScale), kLargestScale), where(grows, 0, run)};
      });
  if (!options_.enabled) return;
  if (unscaled_.empty()) fail("GradScaler::update", "no step was taken since the last update; call step(optimizer)");
  Tensor overflowed;
  for (const Unscaled& entry : unscaled_) {
    const Tensor here = entry.overflowed.to(scale_.device());
    overflowed = overflowed.defined() ? logical_or(overflowed, here) : here;
  }
  formula
      .with(scale_, good_steps_, overflowed, options_.growth_factor, options_.backoff_factor, options_.growth_interval)
      .computed_in(f64)
      .into({scale_, good_steps_});
  unscaled_.clear();
}

double GradScaler::get_scale() const { return options_.enabled ? scale_.item() : 1; }

StateDict GradScaler::state_dict() const {
  return {{"scale", scale_.detach()}, {"_growth_tracker", good_steps_.detach()}};
}

void GradScaler::load_state_dict(const StateDict& state) {
  constexpr const char* kCall = "GradScaler::load_state_dict";
  check_state_fits(kCall, state_dict(), state);
  const double scale = state.at("scale").item(), good_steps = state.at("_growth_tracker").item();
  check_scale(kCall, "scale", scale);
  check_range(kCall, "_growth_tracker", good_steps, 0, kLargestCount);
  scale_.fill_(scale);
  good_steps_.fill_(good_steps);
}

}  // namespace ferry
