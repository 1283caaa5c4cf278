// What all optimizers share: parameter groups, per-parameter state, the step, and state dicts.
#include <ferry/autograd.h>
#include <ferry/create.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_map>
#include <utility>

#include "engine/dispatch/stages/trace.h"
#include "engine/tensor/deferred.h"
#include "engine/tensor/sharded.h"
#include "engine/tensor/staged_writes.h"
#include "nn/optim/optimizer_rule.h"
#include "nn/optim/rate_history.h"
#include "nn/support/atomic_load.h"
#include "nn/support/checks.h"

namespace ferry::optim {
namespace {

struct Group {
  double lr = 0, weight_decay = 0;
  std::vector<Tensor> device_lrs = {};  // kernels read the rate from their device, so a recorded step never freezes it

  const Tensor& lr_on(const Device& device) {
    const auto there = [&](const Tensor& held) { return held.device() == device; };
    const auto found = std::find_if(device_lrs.begin(), device_lrs.end(), there);
    return found != device_lrs.end() ? *found : device_lrs.emplace_back(full({}, lr, {f64, device}));
  }
};

void check_parameter(const Optimizer::Rule& rule, const Tensor& parameter, std::size_t index) {
  const std::string_view call = rule.name;
  check_floating(call, parameter);
  if (!parameter.is_leaf()) {
    fail(call, "parameter ", index, " is the result of an op, such as .to, and gets no gradient; pass the leaf itself");
  }
  if (!is_dense(parameter)) fail(call, "parameter ", index, " is a view with gaps or repeats; make it from a clone()");
  if (rule.direction && parameter.dim() != 2) {
    fail(call, "parameter ", index, " has shape ", parameter.shape(), " and must be a matrix; give it to an AdamW");
  }
}

/// Moves the optimizer's state to match the parameter, which may have been moved or converted.
void follow_parameter(Slot& slot, Group& group, const Rounding& rounding) {
  const StageScope once(Level::trace, nullptr);
  const detail::TensorImpl& parameter = impl(slot.parameter);
  const DType dtype = rounding.moment_dtype(parameter.dtype);
  const bool has_memory = !is_deferred(slot.parameter);
  const auto follow = [&](Tensor& state, const auto& moved) {
    const Deferral recording(is_deferred(state));
    state = moved(state);
    if (has_memory) materialize(state);
  };
  for (Tensor& moment : slot.moments) {
    const detail::TensorImpl& own = impl(moment);
    if (own.device == parameter.device && own.dtype == dtype && own.layout.same_strides(parameter.layout) &&
        !own.device.is_group() && !is_deferred(moment))
      continue;
    follow(moment, [&](const Tensor& x) {
      return with_layout(placed_like(x, slot.parameter).to(dtype), parameter.layout.packed());
    });
  }
  for (Tensor& counter : slot.counters) {
    if (counter.device() == parameter.device && !is_deferred(counter)) continue;
    follow(counter, [&](const Tensor& x) { return x.to(parameter.device); });
  }
  if (slot.lr.device() != parameter.device) slot.lr = group.lr_on(parameter.device);
  if (rounding.stochastic && (!slot.phase.defined() || slot.phase.device() != parameter.device)) {
    const double turns = static_cast<double>(slot.number) * std::numbers::phi;  // whose fractions spread most evenly
    slot.phase = full({}, turns - std::floor(turns), {f32, parameter.device});
  }
}

constexpr const char* kDrawsKey = "rounding.draws";

std::string lr_key(std::size_t group) { return concat("param_groups.", group, ".lr"); }

StateDict entries_of(const Optimizer::Rule& rule, const std::vector<Slot>& slots, const std::vector<Group>& groups) {
  StateDict entries;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    for (std::size_t m = 0; m < slot.moments.size(); ++m)
      entries[concat("state.", i, '.', rule.moments[m])] = slot.moments[m].detach();
    if (!slot.counters.empty()) entries[concat("state.", i, ".step")] = slot.counters[0].detach();
  }
  for (std::size_t group = 0; group < groups.size(); ++group) entries[lr_key(group)] = real_entry(groups[group].lr);
  return entries;
}

}  // namespace

struct Optimizer::State {
  Updater updater;
  Group defaults;
  std::vector<Group> groups = {};
  std::vector<Slot> slots = {};
  std::unordered_map<const void*, std::size_t> group_of = {};  // each parameter
  std::shared_ptr<bool> edition = std::make_shared<bool>();  // replaced when slots are added, for compiled steps to see
  RateHistory rate_history = {};

  /// Its seed is fixed, so that replicas round alike whatever else their processes draw.
  Generator generator = {.seed = 0x5EED0E0000000000U + static_cast<unsigned char>(rule().name.front())};

  const Rule& rule() const { return updater.rule(); }

  std::vector<Slot>& watched_slots() {
    if (Trace* trace = Trace::active()) trace->flag(edition, Use::read);
    return slots;
  }

  Group& group(std::size_t index) {
    if (index >= groups.size()) fail(rule().name, "there is no group ", index, "; use one below ", groups.size());
    return groups[index];
  }

  Slot make_slot(const Tensor& parameter, Group& of, std::size_t number) const {
    Slot slot{.parameter = parameter, .group = groups.size(), .number = number, .lr = of.lr_on(parameter.device())};
    const Deferral like_parameter(is_deferred(parameter));
    slot.moments.resize(rule().moments.size());
    slot.counters.resize(rule().factors ? 1 + rule().factor_count : 0);
    for (Tensor& moment : slot.moments)
      moment = zeros_like(parameter, {rule().rounding.moment_dtype(parameter.dtype())});
    for (Tensor& counter : slot.counters) counter = zeros({}, {f64, parameter.device()});
    return slot;
  }

  bool share_launch(const Slot& a, const Slot& b) const {
    return a.parameter.device() == b.parameter.device() && a.parameter.dtype() == b.parameter.dtype() &&
           groups[a.group].weight_decay == groups[b.group].weight_decay;
  }

  void step(const Tensor& skip) {
    if (!rule().rounding.stochastic) return update(skip, {});
    with_next_draw(generator, [&](const Draw& draw) {
      update(skip, draw);
      return Tensor();
    });
  }

  void update(const Tensor& skip, const Draw& draw) {
    const NoGrad no_grad;
    std::vector<std::vector<Slot*>> batches;
    for (Slot& slot : watched_slots()) {
      slot.gradient = slot.parameter.grad();
      // Another process may have the gradient, and all must move the state alike.
      if (slot.gradient.defined() || slot.parameter.device().is_group())
        follow_parameter(slot, groups[slot.group], rule().rounding);
      if (!slot.gradient.defined()) continue;
      const auto fits = [&](const std::vector<Slot*>& batch) { return share_launch(*batch.front(), slot); };
      const auto batch = std::find_if(batches.begin(), batches.end(), fits);
      (batch != batches.end() ? *batch : batches.emplace_back()).push_back(&slot);
    }
    for (const std::vector<Slot*>& batch : batches) {
      const Slot& first = *batch.front();
      updater.run(batch, groups[first.group].weight_decay, skip.defined() ? skip.to(first.parameter.device()) : skip,
                  draw);
      for (Slot* slot : batch) slot->gradient = Tensor();
    }
  }
};

Optimizer::Optimizer(const std::vector<Tensor>& parameters, double lr, double weight_decay, const Rule& rule)
    : state_(std::make_unique<State>(State{Updater(rule), {lr, weight_decay}})) {
  if (parameters.empty())
    fail(rule.name, "the list of parameters is empty; check that the model names them in FERRY_MEMBERS");
  add_param_group(parameters);
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

Optimizer::State& Optimizer::own() const {
  if (state_ == nullptr) fail("Optimizer", "it has been moved from; use the one that it was moved to");
  return *state_;
}

Optimizer::RateHistory& Optimizer::rate_history() const { return own().rate_history; }

std::size_t Optimizer::add_param_group(const std::vector<Tensor>& parameters, const GroupOptions& options) {
  State& state = own();
  const std::string_view call = state.rule().name;
  Group group{options.lr.value_or(state.defaults.lr), options.weight_decay.value_or(state.defaults.weight_decay)};
  check_range(call, "lr", group.lr, 0);
  check_range(call, "weight_decay", group.weight_decay, 0);

  const std::size_t number = state.groups.size();
  std::unordered_map<const void*, std::size_t> joining;
  std::vector<Slot> added;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    check_parameter(state.rule(), parameters[i], i);
    if (const auto held = state.group_of.find(&impl(parameters[i])); held != state.group_of.end()) {
      fail(call, "parameter ", i, " is in group ", held->second, " already; put it in one");
    }
    const bool is_new = joining.try_emplace(&impl(parameters[i]), number).second;  // a tied weight joins once
    if (is_new) added.push_back(state.make_slot(parameters[i], group, state.slots.size() + added.size()));
  }
  state.groups.push_back(std::move(group));
  state.slots.insert(state.slots.end(), added.begin(), added.end());
  state.group_of.merge(joining);
  state.edition = std::make_shared<bool>();
  return number;
}

std::size_t Optimizer::group_count() const { return own().groups.size(); }

std::vector<Tensor> Optimizer::parameters() const {
  std::vector<Tensor> all;
  all.reserve(own().slots.size());
  for (const Slot& slot : own().watched_slots()) all.push_back(slot.parameter);
  return all;
}

void Optimizer::step() { own().step({}); }

void Optimizer::step_unless(const Tensor& skip) {
  check_defined("step_unless", skip);
  if (skip.numel() != 1 || skip.dtype() != boolean) {
    fail("step_unless", "the flag is ", skip.dtype(), skip.shape(), " and must be one bool; make one with any()");
  }
  own().step(reshape(skip, {}));
}

void Optimizer::zero_grad() {
  for (const Slot& slot : own().watched_slots()) slot.parameter.set_grad({});
}

double Optimizer::lr(std::size_t group) const { return own().group(group).lr; }

void Optimizer::set_lr(double lr, std::size_t group) {
  refuse_in_trace(
      "set_lr",
      "change the rate, which would repeat on every replay; call set_lr, or step the schedule, between calls");
  check_range(own().rule().name, "lr", lr, 0);
  Group& chosen = own().group(group);
  rate_history().as_loaded = false;
  rate_history().initial.clear();
  if (std::exchange(chosen.lr, lr) == lr) return;
  for (const Tensor& held : chosen.device_lrs) held.fill_(lr);
}

void Optimizer::set_lr(double lr) {
  for (std::size_t group = 0; group < group_count(); ++group) set_lr(lr, group);
}

StateDict Optimizer::state_dict() const {
  StateDict entries = entries_of(own().rule(), own().slots, own().groups);
  if (own().rule().rounding.stochastic) entries[kDrawsKey] = whole_entry(static_cast<int64_t>(own().generator.counter));
  return entries;
}

void Optimizer::load_state_dict(const StateDict& state) {
  const NoGrad no_grad;
  const std::string call = concat(own().rule().name, "::load_state_dict");
  load_atomically(call, processes_behind(parameters()), [&]() -> Commit {
    check_state_fits(call, state_dict(), state);
    std::vector<double> rates;
    for (std::size_t group = 0; group < group_count(); ++group) {
      rates.push_back(state.at(lr_key(group)).item());
      check_range(call, lr_key(group), rates.back(), 0);
    }
    const double draws = own().rule().rounding.stochastic ? state.at(kDrawsKey).item() : 0;
    check_range(call, kDrawsKey, draws, 0, kLargestCount);

    // State whose parameter has moved is converted in copies, which replace it only at the commit.
    std::vector<Slot> slots = own().slots;
    std::vector<Group> groups = own().groups;
    for (Slot& slot : slots) follow_parameter(slot, groups[slot.group], own().rule().rounding);
    std::vector<StagedWrites::Write> writes;
    for (const auto& [key, target] : entries_of(own().rule(), slots, {})) writes.push_back({target, state.at(key)});

    return [this, slots, groups, rates, draws, staged = StagedWrites(call, std::move(writes))]() mutable {
      staged.apply();
      own().slots.swap(slots);
      own().groups.swap(groups);
      own().generator.counter = static_cast<std::uint64_t>(draws);
      for (std::size_t group = 0; group < rates.size(); ++group) set_lr(rates[group], group);
      ++rate_history().loads;
      rate_history().as_loaded = true;
    };
  });
}

}  // namespace ferry::optim
