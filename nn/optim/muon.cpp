// The update rule of Muon (Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024).
// 1. The gradient moves a running mean, and the two give the step's matrix X.
// 2. X is divided by its Frobenius norm, so that no singular value is above 1.
// 3. A few Newton-Schulz iterations X = a X + (b G + c G G) X, where G = X X^T, take them all to about 1. They run in
//    bf16, whatever the parameter's dtype.
#include <ferry/precision.h>

#include <algorithm>
#include <cmath>

#include "nn/optim/optimizer_rule.h"
#include "nn/support/checks.h"

namespace ferry::optim {
namespace {

Expr moved_mean(Expr mean, Expr gradient, Expr momentum) { return momentum * mean + (1 - momentum) * gradient; }

Tensor orthogonalized(Tensor x, const MuonOptions& options) {
  static const Formula blend("Muon", Result::floating, [](Expr p, Expr u, Expr q, Expr v) { return p * u + q * v; });
  const auto [a, b, c] = options.ns_coefficients;
  const Autocast as_written(std::nullopt);
  const bool is_tall = x.size(0) > x.size(1);  // then all is transposed, so that G is the smaller of the two squares
  for (int64_t step = 0; step < options.ns_steps; ++step) {
    const Tensor gram = is_tall ? matmul(transpose(x, 0, 1), x) : linear(x, x);
    const Tensor polynomial = blend(b, gram, c, matmul(gram, gram));
    x = blend(a, x, 1, is_tall ? matmul(x, polynomial) : matmul(polynomial, x));
  }
  return x;
}

Tensor muon_direction(const Slot& slot, const MuonOptions& options) {
  static const Formula ahead("Muon", Result::floating, [](Expr mean, Expr gradient, Expr momentum, Expr share) {
    return moved_mean(moved_mean(mean, gradient, momentum), gradient, share);
  });
  static const Formula unit("Muon", Result::floating,
                            [](Expr x, Expr size, Expr eps) { return x / maximum(size, eps); });
  const DType dtype = wide(slot.parameter.dtype());
  const Tensor step =
      ahead.with(slot.moments[0], slot.gradient, options.momentum, options.nesterov ? options.momentum : 1)
          .as(dtype)
          .run();
  const Tensor x = unit.with(step, norm(step), options.eps).as(bf16).run();
  const auto rows = static_cast<double>(x.size(0)), columns = static_cast<double>(x.size(1));
  const double factor = options.adjust_lr_fn == AdjustLR::original ? std::sqrt(std::max(1.0, rows / columns))
                                                                   : 0.2 * std::sqrt(std::max(rows, columns));
  return orthogonalized(x, options).to(dtype) * factor;
}

Optimizer::Rule muon_rule(const MuonOptions& options) {
  Optimizer::Rule rule{.name = "Muon", .rounding = Rounding::of(options)};
  check_range(rule.name, "momentum", options.momentum, 0);
  check_range(rule.name, "eps", options.eps, 0);
  check_range(rule.name, "ns_steps", static_cast<double>(options.ns_steps), 0, 100);
  for (const double coefficient : options.ns_coefficients) {
    if (!std::isfinite(coefficient))
      fail(rule.name, "one of the ns_coefficients is ", coefficient, "; use finite ones");
  }
  rule.moments = {"momentum_buffer"};
  rule.constants = {options.momentum};
  rule.direction = [options](const Slot& slot) { return muon_direction(slot, options); };
  rule.update = [](Element& e) {
    e.moments[0] = moved_mean(e.moments[0], e.gradient, e.constants[0]);
    e.weight = e.weight - e.lr * (e.direction + e.weight_decay * e.weight);
  };
  return rule;
}

}  // namespace

Muon::Muon(const std::vector<Tensor>& parameters, const MuonOptions& options)
    : Optimizer(parameters, options.lr, options.weight_decay, muon_rule(options)) {}

}  // namespace ferry::optim
