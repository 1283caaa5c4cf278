#include <ferry/autograd.h>
#include <ferry/create.h>

#include <algorithm>
#include <limits>
#include <unordered_set>
#include <utility>

#include "nn/optimizer_rule.h"

namespace ferry::optim {
namespace {

bool alike(const Tensor& a, const Tensor& b) { return a.device() == b.device() && a.dtype() == b.dtype(); }

/// Brings the state to where the parameter is now.
void follow_parameter(Slot& slot) {
  const Tensor& parameter = slot.parameter;
  for (Tensor& moment : slot.moments) {
    moment = with_layout(moment.to(parameter.device()).to(wide(parameter.dtype())), impl(parameter).layout.packed());
  }
  for (Tensor& counter : slot.counters) counter = counter.to(parameter.device());
}

}  // namespace

struct Optimizer::State {
  std::unique_ptr<const Rule> rule;
  std::vector<Slot> slots;
  double lr = 0;
  std::vector<Tensor> device_lrs;  // kernels read the rate from their device, so a recorded step never freezes it

  const Tensor& lr_on(const Device& device) {
    const auto there = [&](const Tensor& held) { return held.device() == device; };
    const auto found = std::find_if(device_lrs.begin(), device_lrs.end(), there);
    return found != device_lrs.end() ? *found : device_lrs.emplace_back(full({}, lr, {f64, device}));
  }
};

void check_range(std::string_view call, std::string_view option, double value, double low, double high) {
  if (value >= low && value < high) return;
  fail(call, option, " is ", value, "; use a value from ", low, " up to, but not, ", high);
}

Optimizer::Optimizer(const std::vector<Tensor>& parameters, double lr, std::unique_ptr<const Rule> rule)
    : state_(std::make_unique<State>()) {
  state_->rule = std::move(rule);
  const std::string_view call = state_->rule->name();
  set_lr(lr);
  if (parameters.empty())
    fail(call, "the list of parameters is empty; check that the model names them in FERRY_MEMBERS");
  std::unordered_set<const void*> seen;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    check_floating(call, parameter);
    if (!parameter.is_leaf()) {
      fail(call, "parameter ", i, " is the result of an op, such as .to, and gets no gradient; pass the leaf itself");
    }
    if (!is_dense(parameter)) {
      fail(call, "parameter ", i, " is a view with gaps or repeats; make it from a clone()");
    }
    if (!seen.insert(&impl(parameter)).second) continue;  // a tied weight is updated once
    Slot& slot = state_->slots.emplace_back(Slot{parameter, {}, {}, {}});
    while (slot.moments.size() < state_->rule->moments())
      slot.moments.push_back(zeros_like(parameter, {wide(parameter.dtype())}));
    while (slot.counters.size() < state_->rule->counters())
      slot.counters.push_back(zeros({}, {f64, parameter.device()}));
    state_->lr_on(parameter.device());
  }
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::step() {
  const NoGrad no_grad;
  std::vector<std::vector<Slot*>> batches;
  for (Slot& slot : state_->slots) {
    slot.gradient = slot.parameter.grad();
    if (!slot.gradient.defined()) continue;
    follow_parameter(slot);
    const auto fits = [&](const std::vector<Slot*>& batch) { return alike(batch.front()->parameter, slot.parameter); };
    const auto batch = std::find_if(batches.begin(), batches.end(), fits);
    (batch != batches.end() ? *batch : batches.emplace_back()).push_back(&slot);
  }
  for (const std::vector<Slot*>& batch : batches) {
    state_->rule->update(batch, state_->lr_on(batch.front()->parameter.device()));
    for (Slot* slot : batch) slot->gradient = Tensor();
  }
}

void Optimizer::zero_grad() {
  for (const Slot& slot : state_->slots) slot.parameter.set_grad({});
}

double Optimizer::lr() const { return state_->lr; }

void Optimizer::set_lr(double lr) {
  check_range(state_->rule->name(), "lr", lr, 0, std::numeric_limits<double>::infinity());
  state_->lr = lr;
  for (const Tensor& held : state_->device_lrs) held.fill_(lr);
}

}  // namespace ferry::optim
