// An optimizer's algorithm, written as math on one element, and the launches that are made from it.
#pragma once

#include <ferry/optim.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formula/formula.h"
#include "engine/ops/draw.h"

namespace ferry::optim {

/// One element of a parameter during a step. A rule assigns the new weight and moments.
struct Element {
  Expr weight, gradient, lr, weight_decay;
  Exprs moments, factors, constants;
  Expr largest_root;  // a little below the square root of the largest number that a moment holds
  Expr direction;     // if the rule has one
};

/// Moves `average` by `share` towards the square of `gradient`. Where the result would overflow, and so stop the weight
/// for good, `gradient` is first cut to `largest_root`: the step depends on its ratio to the average's root alone.
/// An infinite gradient becomes NaN.
void average_square(Expr& average, Expr& gradient, Expr share, Expr largest_root);

/// How a step's results are rounded to half types.
struct Rounding {
  bool stochastic = false, bf16_state = false;

  template <class Options>
  static Rounding of(const Options& options) {
    return {options.stochastic_rounding || options.bf16_state, options.bf16_state};
  }

  DType moment_dtype(DType parameter) const { return bf16_state && parameter != f64 ? bf16 : wide(parameter); }
};

struct Slot {
  Tensor parameter;
  std::size_t group = 0;
  std::size_t number = 0;  // among all of the optimizer's
  Tensors moments = {};    // laid out like the parameter
  Tensors counters = {};   // the step and then the rule's factors, 0-d and f64; or none
  Tensor gradient = {};    // only during a step
  Tensor lr = {};          // the group's: 0-d, on the parameter's device
  Tensor phase = {};       // likewise; it shifts a step's random numbers, which all parameters share
};

struct Optimizer::Rule {
  std::string_view name;
  Rounding rounding;
  std::string variant = {};  // the options that change the math; rules that agree in name and this share kernels
  std::vector<std::string_view> moments = {};  // their names in a state dict; they start at zero
  std::vector<Scalar> constants = {};

  /// If given, steps are counted for each parameter, and these values are worked out from the count in f64.
  std::function<Exprs(Expr step, const Exprs& constants)> factors = {};
  std::size_t factor_count = 0;

  /// If given, the part of a step that needs a whole matrix. It has the parameter's shape, and writes nothing.
  std::function<Tensor(const Slot&)> direction = {};

  std::function<void(Element&)> update = {};
};

/// Runs a rule on many parameters at once.
class Updater {
 public:
  explicit Updater(Optimizer::Rule rule);

  const Optimizer::Rule& rule() const { return rule_; }

  /// The slots have one device and dtype. `skip` is undefined, or 0-d on that device. `draw` is for stochastic
  /// rounding.
  void run(std::span<Slot* const> slots, double weight_decay, const Tensor& skip, const Draw& draw) const;

 private:
  struct Formulas {
    std::optional<Formula> count;
    Formula move;
  };

  /// The half types to which the weight and the moments are rounded stochastically, or else f32.
  struct Narrowing {
    DType weight = f32, moments = f32;

    bool draws() const { return weight != f32 || moments != f32; }
  };

  static Formula move_formula(const Optimizer::Rule& rule, bool skippable, Narrowing narrowing);
  const Formulas& formulas_of(bool skippable, Narrowing narrowing) const;

  Optimizer::Rule rule_;
  const Formulas &plain_, &skippable_;
};

}  // namespace ferry::optim
