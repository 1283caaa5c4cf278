// The update rule of RMSprop.
#include "nn/optim/optimizer_rule.h"
#include "nn/support/checks.h"

namespace ferry::optim {
namespace {

Optimizer::Rule rmsprop_rule(const RMSpropOptions& options) {
  const bool centered = options.centered, has_momentum = options.momentum != 0;
  Optimizer::Rule rule{.name = "RMSprop",
                       .rounding = Rounding::of(options),
                       .variant = concat(centered ? "centered" : "", has_momentum ? "+momentum" : "")};
  check_range(rule.name, "alpha", options.alpha, 0, 1);
  check_range(rule.name, "eps", options.eps, 0);
  check_range(rule.name, "momentum", options.momentum, 0);
  rule.moments = {"square_avg"};
  if (centered) rule.moments.emplace_back("grad_avg");
  if (has_momentum) rule.moments.emplace_back("momentum_buffer");
  rule.constants = {1 - options.alpha, options.eps, options.momentum};

  rule.update = [centered, has_momentum](Element& e) {
    const Expr share = e.constants[0], eps = e.constants[1], momentum = e.constants[2];
    Expr g = e.gradient + e.weight_decay * e.weight;
    average_square(e.moments[0], g, share, e.largest_root);
    Expr power = e.moments[0];
    if (centered) {
      const Expr mean = e.moments[1] = e.moments[1] + share * (g - e.moments[1]);
      power = maximum(power - mean * mean, 0);  // rounding can take a steady gradient's variance below zero
    }
    Expr direction = g / (sqrt(power) + eps);
    if (has_momentum) direction = e.moments.back() = momentum * e.moments.back() + direction;
    e.weight = e.weight - e.lr * direction;
  };
  return rule;
}

}  // namespace

RMSprop::RMSprop(const std::vector<Tensor>& parameters, const RMSpropOptions& options)
    : Optimizer(parameters, options.lr, options.weight_decay, rmsprop_rule(options)) {}

}  // namespace ferry::optim
