#include <limits>

#include "nn/optimizer_rule.h"

namespace ferry::optim {
namespace {

class SgdRule final : public Optimizer::Rule {
 public:
  explicit SgdRule(const SGDOptions& options) : options_(options) {
    check_range(name(), "momentum", options.momentum, 0, std::numeric_limits<double>::infinity());
    check_range(name(), "weight_decay", options.weight_decay, 0, std::numeric_limits<double>::infinity());
    if (options.nesterov && options.momentum == 0)
      fail(name(), "nesterov needs momentum, which is 0; set one such as 0.9");
  }

  std::string_view name() const override { return "SGD"; }
  std::size_t moments() const override { return options_.momentum != 0 ? 1 : 0; }

  void update(const std::vector<Slot*>& slots, const Tensor& lr) const override {
    static const Formula plain("SGD", Result::floating,
                               [](Expr w, Expr g, Expr rate, Expr decay) { return w - rate * (g + decay * w); });
    static const Formula with_momentum(
        "SGD", Result::floating,
        [](Expr w, Expr g, Expr rate, Expr velocity, Expr decay, Expr momentum, Expr nesterov) {
          const Expr slope = g + decay * w, next = momentum * velocity + slope;
          return Exprs{w - rate * where(nesterov, slope + momentum * next, next), next};
        });
    std::vector<Formula::Job> jobs;
    jobs.reserve(slots.size());
    for (const Slot* slot : slots) {
      Formula::Job& job = jobs.emplace_back(Formula::Job{{slot->parameter, slot->gradient, lr}, {slot->parameter}});
      for (const Tensor& velocity : slot->moments) {
        job.arguments.push_back(velocity);
        job.targets.push_back(velocity);
      }
    }
    if (moments() == 0) return plain.update_each(jobs, {options_.weight_decay});
    with_momentum.update_each(jobs, {options_.weight_decay, options_.momentum, options_.nesterov});
  }

 private:
  SGDOptions options_;
};

}  // namespace

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options)
    : Optimizer(parameters, options.lr, std::make_unique<SgdRule>(options)) {}

}  // namespace ferry::optim
