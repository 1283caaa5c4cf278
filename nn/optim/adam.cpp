// The update rule of Adam and AdamW.
#include "nn/optim/optimizer_rule.h"
#include "nn/support/checks.h"

namespace ferry::optim {
namespace {

enum class Decay { in_gradient, decoupled };

Optimizer::Rule adam_rule(Decay decay, const std::array<double, 2>& betas, double eps, bool amsgrad,
                          Rounding rounding) {
  Optimizer::Rule rule{
      .name = decay == Decay::decoupled ? "AdamW" : "Adam", .rounding = rounding, .variant = amsgrad ? "amsgrad" : ""};
  for (const double beta : betas) check_range(rule.name, "a beta", beta, 0, 1);
  check_range(rule.name, "eps", eps, 0);
  rule.moments = {"exp_avg", "exp_avg_sq"};
  if (amsgrad) rule.moments.emplace_back("max_exp_avg_sq");
  rule.constants = {1 - betas[0], 1 - betas[1], eps};  // in f32, 1 - 0.999 would be off in its fifth digit

  rule.factor_count = 2;
  rule.factors = [](Expr step, const Exprs& shares) {
    return Exprs{1 / (1 - pow(1 - shares[0], step)), rsqrt(1 - pow(1 - shares[1], step))};
  };
  rule.update = [decay, amsgrad](Element& e) {
    const Expr pull = e.weight_decay * e.weight;
    Expr g = decay == Decay::decoupled ? e.gradient : e.gradient + pull;
    Expr &mean = e.moments[0], &power = e.moments[1];
    average_square(power, g, e.constants[1], e.largest_root);
    mean = mean + e.constants[0] * (g - mean);
    if (amsgrad) e.moments[2] = maximum(e.moments[2], power);
    const Expr direction = mean * e.factors[0] / (sqrt(e.moments.back()) * e.factors[1] + e.constants[2]);
    e.weight = e.weight - e.lr * (decay == Decay::decoupled ? direction + pull : direction);
  };
  return rule;
}

}  // namespace

Adam::Adam(const std::vector<Tensor>& parameters, const AdamOptions& options)
    : Optimizer(parameters, options.lr, options.weight_decay,
                adam_rule(Decay::in_gradient, options.betas, options.eps, options.amsgrad, Rounding::of(options))) {}

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : Optimizer(parameters, options.lr, options.weight_decay,
                adam_rule(Decay::decoupled, options.betas, options.eps, options.amsgrad, Rounding::of(options))) {}

}  // namespace ferry::optim
