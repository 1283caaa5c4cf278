// The update rule of SGD.
#include "nn/optim/optimizer_rule.h"
#include "nn/support/checks.h"

namespace ferry::optim {
namespace {

Optimizer::Rule sgd_rule(const SGDOptions& options) {
  Optimizer::Rule rule{.name = "SGD", .rounding = Rounding::of(options)};
  check_range(rule.name, "momentum", options.momentum, 0);
  check_range(rule.name, "dampening", options.dampening, 0);
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    fail(rule.name, "nesterov needs momentum and no dampening, and they are ", options.momentum, " and ",
         options.dampening, "; set a momentum such as 0.9, and leave dampening at 0");
  }
  if (options.momentum == 0) {
    rule.update = [](Element& e) { e.weight = e.weight - e.lr * (e.gradient + e.weight_decay * e.weight); };
    return rule;
  }

  rule.variant = options.nesterov ? "nesterov" : options.dampening != 0 ? "dampened" : "momentum";
  rule.moments = {"momentum_buffer"};
  rule.constants = {options.momentum};
  if (options.dampening != 0) {
    // As in PyTorch, the first gradient is not dampened.
    rule.constants.emplace_back(1 - options.dampening);
    rule.factors = [](Expr step, const Exprs& constants) { return Exprs{where(step == 1, 1, constants[1])}; };
    rule.factor_count = 1;
  }
  rule.update = [nesterov = options.nesterov](Element& e) {
    const Expr momentum = e.constants[0], slope = e.gradient + e.weight_decay * e.weight;
    Expr& velocity = e.moments[0];
    velocity = momentum * velocity + (e.factors.empty() ? slope : e.factors[0] * slope);
    e.weight = e.weight - e.lr * (nesterov ? slope + momentum * velocity : velocity);
  };
  return rule;
}

}  // namespace

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : Optimizer(parameters, options.lr, options.weight_decay, sgd_rule(options)) {}

}  // namespace ferry::optim
