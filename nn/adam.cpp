#include <limits>

#include "nn/optimizer_rule.h"

namespace ferry::optim {
namespace {

class AdamRule final : public Optimizer::Rule {
 public:
  explicit AdamRule(const AdamWOptions& options) : options_(options) {
    for (const double beta : options.betas) check_range(name(), "a beta", beta, 0, 1);
    check_range(name(), "eps", options.eps, 0, std::numeric_limits<double>::infinity());
    check_range(name(), "weight_decay", options.weight_decay, 0, std::numeric_limits<double>::infinity());
  }

  std::string_view name() const override { return "AdamW"; }
  std::size_t moments() const override { return 2; }
  std::size_t counters() const override { return 3; }  // the step, and the two corrections that follow from it

  void update(const std::vector<Slot*>& slots, const Tensor& lr) const override {
    // The counts advance in a small launch of their own: in the main one, blocks would race to read and write them.
    static const Formula count("AdamW", Result::floating, [](Expr step, Expr beta1, Expr beta2) {
      return Exprs{step + 1, 1 / (1 - pow(beta1, step + 1)), rsqrt(1 - pow(beta2, step + 1))};
    });
    static const Formula move("AdamW", Result::floating,
                              [](Expr w, Expr g, Expr mean, Expr power, Expr mean_scale, Expr root_scale, Expr rate,
                                 Expr share1, Expr share2, Expr eps, Expr decay) {
                                const Expr next_mean = mean + share1 * (g - mean),
                                           next_power = power + share2 * (g * g - power);
                                const Expr direction = next_mean * mean_scale / (sqrt(next_power) * root_scale + eps);
                                return Exprs{w - rate * (direction + decay * w), next_mean, next_power};
                              });
    std::vector<Formula::Job> counts, moves;
    for (const Slot* slot : slots) {
      const Tensors &moments = slot->moments, &counters = slot->counters;
      counts.push_back({{counters[0]}, counters});
      moves.push_back({{slot->parameter, slot->gradient, moments[0], moments[1], counters[1], counters[2], lr},
                       {slot->parameter, moments[0], moments[1]}});
    }
    const auto [beta1, beta2] = options_.betas;
    count.update_each(counts, {beta1, beta2});
    move.update_each(moves, {1 - beta1, 1 - beta2, options_.eps, options_.weight_decay});
  }

 private:
  AdamWOptions options_;
};

}  // namespace

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options)
    : Optimizer(parameters, options.lr, std::make_unique<AdamRule>(options)) {}

}  // namespace ferry::optim
