#include "nn/optim/gradients.h"

#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/optim.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "comm/sharding/between_meshes.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/formula/formula.h"
#include "engine/ops/global_norm.h"
#include "engine/ops/internal.h"
#include "engine/tensor/sharded.h"
#include "nn/optim/gradient_memory.h"

namespace ferry {
namespace {

AxisSet split_axes_of(const Tensor& x) { return distribution_of(x).split_axes(); }

/// For split tensors, each rank reduces all of its pieces first, so that one collective is enough.
Tensor power_of(const std::vector<Tensor>& batch, double p) {
  if (p == 2 && Trace::active() != nullptr && mesh_of(batch.front()) == nullptr) return sum_of_squares_by_rows(batch);
  const AxisSet axes = split_axes_of(batch.front());
  if (axes == 0) return global_norm_power(batch, p);
  const DeviceMesh& mesh = *mesh_of(batch.front());
  mesh.reduce(batch);
  std::vector<Tensors> held(mesh.ranks.size());
  for (const Tensor& gradient : batch) {
    const Tensors pieces = mesh.pieces_as(gradient, distribution_of(gradient).reduced());
    for (std::size_t r = 0; r < pieces.size(); ++r) {
      if (pieces[r].numel() > 0) held[r].push_back(pieces[r]);
    }
  }
  const Tensors powers = mesh.make_pieces(axes, [&](std::size_t r) {
    const Options options{global_norm_power_dtype(batch.front().dtype(), p), mesh.devices[r]};
    return held[r].empty() ? zeros({1}, options) : unsqueeze(global_norm_power(held[r], p), 0);
  });
  const Shape shape{mesh.grid.count(axes)};
  const Tensor all =
      assemble(Layout::row_major(shape), mesh.device(), {{Split::even(mesh.grid, axes, shape, 0)}}, powers);
  return std::isinf(p) ? max(all) : sum(all);
}

/// Runs the jobs, and tells a GradScaler that they leave an unscaled gradient unscaled.
template <class... Numbers>
void rescale(const Formula& formula, const std::vector<Tensor>& batch, const std::vector<Formula::Job>& jobs,
             Numbers... numbers) {
  std::vector<std::uint64_t> edits;
  edits.reserve(batch.size());
  for (const Tensor& gradient : batch) edits.push_back(impl(gradient).storage->last_edit());
  formula.update_each(jobs, {numbers...});
  for (std::size_t i = 0; i < batch.size(); ++i) impl(batch[i]).storage->mark_rescaled(edits[i]);
}

}  // namespace

Gradients::Gradients(std::string_view call, const std::vector<Tensor>& parameters) {
  std::unordered_set<const void*> seen;
  GradientMemory memory;
  for (const Tensor& parameter : parameters) {
    check_defined(call, parameter);
    const Tensor gradient = parameter.grad();
    if (is_elsewhere(parameter)) continue;
    if (!gradient.defined() || gradient.numel() == 0 || !seen.insert(&impl(parameter)).second) continue;
    if (!memory.insert(call, gradient)) repeats_.insert(&impl(gradient));
    const auto batch = std::find_if(batches_.begin(), batches_.end(), [&](const std::vector<Tensor>& others) {
      return others.front().device() == gradient.device() && others.front().dtype() == gradient.dtype() &&
             split_axes_of(others.front()) == split_axes_of(gradient);
    });
    (batch != batches_.end() ? *batch : batches_.emplace_back()).push_back(gradient);
  }
  const std::optional<comm::Group> all = comm::group_spanning(parameters);
  if (!all) return;
  everywhere_ = *all;
  for (const Tensor& parameter : parameters) {
    const auto beside = std::ranges::find_if(
        parameters_, [&](const std::vector<Tensor>& others) { return others.front().device() == parameter.device(); });
    (beside != parameters_.end() ? *beside : parameters_.emplace_back()).push_back(parameter);
  }
}

Tensor Gradients::norm_across(double p, const std::function<Tensor(const Gradients&)>& norm_of) const {
  const NoGrad no_grad;
  std::vector<Tensor> norms;
  for (const std::vector<Tensor>& parameters : parameters_) {
    const Gradients there("norm", parameters);
    norms.push_back(there.empty() ? zeros({}, {f64, parameters.front().device()}) : norm_of(there).to(f64));
  }
  // Only now, so that no stage waits for another before it computes its own.
  for (Tensor& part : norms) part = part.to(*everywhere_);
  return ferry::norm(stack(norms), p);
}

DType Gradients::dtype() const {
  const auto is_f64 = [](const Tensor& x) { return x.dtype() == f64; };
  const auto has_f64 = [&](const std::vector<Tensor>& list) { return std::ranges::any_of(list, is_f64); };
  return std::ranges::any_of(everywhere_ ? parameters_ : batches_, has_f64) ? f64 : f32;
}

Tensor Gradients::norm(double p) const {
  if (empty()) return zeros({});
  if (everywhere_) return norm_across(p, [p](const Gradients& part) { return part.norm(p); });
  const NoGrad no_grad;
  const bool powers_fit_f64 = std::isinf(p) || p == 1 || (p == 2 && dtype() != f64);
  if (!powers_fit_f64) return scaled_norm(p, 1);
  Tensor total = power_of(batches_.front(), p);
  for (std::size_t i = 1; i < batches_.size(); ++i) {
    const Tensor part = power_of(batches_[i], p).to(total.device());
    total = std::isinf(p) ? maximum(total, part) : total + part;
  }
  return p == 2 ? sqrt(total) : total;
}

Tensor Gradients::scaled_norm(double p, double factor) const {
  if (everywhere_) return norm_across(p, [=](const Gradients& part) { return part.scaled_norm(p, factor); });
  const NoGrad no_grad;
  std::vector<Tensor> norms;
  for (const std::vector<Tensor>& batch : batches_) {
    for (const Tensor& gradient : batch) {
      const Tensor values = factor == 1 ? gradient.to(f64) : gradient.to(f64) * factor;
      norms.push_back(ferry::norm(values, p).to(batches_.front().front().device()));
    }
  }
  return ferry::norm(stack(norms), p);
}

void Gradients::scale_each(const Formula& formula, const std::vector<Tensor>& factors) const {
  for (const std::vector<Tensor>& batch : batches_) {
    Tensors there;
    for (const Tensor& factor : factors) there.push_back(factor.to(batch.front().device()));
    std::vector<Formula::Job> jobs;
    jobs.reserve(batch.size());
    for (const Tensor& gradient : batch) {
      if (repeats_.contains(&impl(gradient))) continue;
      Formula::Job& job = jobs.emplace_back(Formula::Job{{gradient}, {gradient}});
      for (const Tensor& factor : there) job.arguments.push_back(factor);
    }
    rescale(formula, batch, jobs);
  }
}

void Gradients::scale(const Tensor& factor) const {
  static const Formula formula("scale_grad", Result::floating, [](Expr g, Expr by) { return g * by; });
  scale_each(formula, {factor});
}

void Gradients::scale(const Tensor& first, const Tensor& second) const {
  static const Formula formula("scale_grad", Result::floating, [](Expr g, Expr a, Expr b) { return g * a * b; });
  scale_each(formula, {first, second});
}

void Gradients::clamp(double limit) const {
  static const Formula formula("clip_grad_value_", Result::floating,
                               [](Expr g, Expr most) { return minimum(maximum(g, -most), most); });
  for (const std::vector<Tensor>& batch : batches_) {
    std::vector<Formula::Job> jobs;
    jobs.reserve(batch.size());
    for (const Tensor& gradient : batch) jobs.push_back({{gradient}, {gradient}});
    rescale(formula, batch, jobs, limit);
  }
}

Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm, double norm_type) {
  constexpr const char* kCall = "clip_grad_norm_";
  static const Formula finish(kCall, Result::floating, [](Expr norm, Expr most) {
    const Expr factor = minimum(most / (norm + 1e-6), 1);
    const Expr first = where(factor < 0x1p-100, 0x1p-64, 1);  // keeps the second from being subnormal in f32
    return Exprs{norm, first, factor / first};
  });
  static const Formula beyond_f64(kCall, Result::floating,
                                  [](Expr norm, Expr first, Expr second, Expr small_norm, Expr most) {
                                    const Expr overflowed = norm == kInfinity;
                                    return Exprs{norm, where(overflowed, 0x1p-64, first),
                                                 where(overflowed, minimum(most / small_norm, 0x1p64), second)};
                                  });
  if (!(max_norm >= 0)) fail(kCall, "max_norm is ", max_norm, "; use one of at least 0");
  if (!(norm_type > 0)) fail(kCall, "norm_type is ", norm_type, "; use a positive one, or infinity");
  const Gradients gradients(kCall, parameters);
  Tensors found = finish.with(gradients.norm(norm_type), max_norm).computed_in(f64).as(gradients.dtype()).run_all();
  if (gradients.dtype() == f64) {  // no wider dtype holds the norm, so it is also taken of smaller gradients
    found =
        beyond_f64.with(found[0], found[1], found[2], gradients.scaled_norm(norm_type, 0x1p-64), max_norm).run_all();
  }
  gradients.scale(found[1], found[2]);
  return found[0];
}

void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value) {
  if (!(clip_value >= 0)) fail("clip_grad_value_", "clip_value is ", clip_value, "; use one of at least 0");
  Gradients("clip_grad_value_", parameters).clamp(clip_value);
}

}  // namespace ferry
