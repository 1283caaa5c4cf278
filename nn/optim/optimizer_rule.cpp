// Both formulas of a rule take what they overwrite first, then what they only read, then the flag that skips the step
// if there is one, and then the numbers. Last come the direction and the random numbers, where the move needs them.
#include "nn/optim/optimizer_rule.h"

#include <map>
#include <mutex>
#include <tuple>

#include "engine/ops/internal.h"

namespace ferry::optim {
namespace {

/// Hands out a formula's arguments in order.
class ArgumentReader {
 public:
  explicit ArgumentReader(const Exprs& arguments) : next_(arguments.begin()) {}

  Expr one() { return *next_++; }
  Exprs some(std::size_t count) {
    next_ += static_cast<std::ptrdiff_t>(count);
    return {next_ - static_cast<std::ptrdiff_t>(count), next_};
  }

 private:
  Exprs::const_iterator next_;
};

/// `skip` is empty or holds the flag.
Exprs unless_skipped(const Exprs& skip, const Exprs& old, Exprs next) {
  for (std::size_t i = 0; i < next.size() && !skip.empty(); ++i) next[i] = where(skip[0], old[i], next[i]);
  return next;
}

// The counts advance in a small launch of their own: in the main one, blocks would race to read and write them.
Formula count_formula(const Optimizer::Rule& rule, bool skippable) {
  return {rule.name, Result::floating, 1 + skippable + rule.constants.size(), [&](const Exprs& arguments) {
            ArgumentReader in(arguments);
            const Expr step = in.one();
            const Exprs skip = in.some(skippable);
            Exprs results = unless_skipped(skip, {step}, {step + 1});
            for (const Expr& factor : rule.factors(step + 1, in.some(rule.constants.size()))) results.push_back(factor);
            return results;
          }};
}

/// One of the two values of `dtype` around `x`, each with a chance that makes `x` the mean (Gupta et al., "Deep
/// Learning with Limited Numerical Precision", 2015). `chance` is uniform in [0, 1).
Expr round_stochastically(Expr x, DType dtype, Expr chance) {
  if (dtype == f32) return x;
  const auto rounded = [&](Expr value) { return dtype == bf16 ? as_bf16(value) : as_f16(value); };
  const Expr nearest = rounded(x), error = x - nearest;
  // With p digits, the gap to a neighbour is 2^-p to 2^(1 - p) of a value. So 1.25 2^-p of it is nearest to one gap.
  const Expr reach = dtype == bf16 ? abs(nearest) * 0x1.4p-8 : maximum(abs(nearest) * 0x1.4p-11, 0x1p-24);
  const Expr other = rounded(nearest + copysign(reach, error));
  return where(chance * abs(other - nearest) < abs(error), other, nearest);
}

Expr fraction_of(Expr x) { return x - floor(x); }

}  // namespace

void average_square(Expr& average, Expr& gradient, Expr share, Expr largest_root) {
  const Expr kept = average - share * average;
  const auto moved = [&](Expr g) { return share * g * g + kept; };  // g * g may overflow where its share does not
  const Expr cut = sign(gradient) * largest_root + gradient * 0;
  gradient = where(moved(gradient) == kInfinity, cut, gradient);
  average = moved(gradient);
}

Formula Updater::move_formula(const Optimizer::Rule& rule, bool skippable, Narrowing narrowing) {
  const std::size_t directions = rule.direction ? 1 : 0, draws = narrowing.draws() ? 2 : 0;
  const std::size_t count =
      5 + rule.moments.size() + rule.factor_count + skippable + rule.constants.size() + directions + draws;
  return {rule.name, Result::floating, count, [&](const Exprs& arguments) {
            ArgumentReader in(arguments);
            const Expr weight = in.one();
            const Exprs moments = in.some(rule.moments.size());
            const Expr gradient = in.one(), lr = in.one();
            const Exprs factors = in.some(rule.factor_count), skip = in.some(skippable);
            const Exprs constants = in.some(rule.constants.size());
            const Expr weight_decay = in.one(), largest_root = in.one(), direction = rule.direction ? in.one() : 0;
            Element element{weight, gradient, lr, weight_decay, moments, factors, constants, largest_root, direction};
            rule.update(element);
            if (narrowing.draws()) {
              // One number serves all of an element's roundings, since drawing is most of the math. Of its 24 bits,
              // each starts 3 further down.
              const Expr uniform = in.one(), phase = in.one();
              Expr chance = fraction_of(uniform + phase);
              element.weight = round_stochastically(element.weight, narrowing.weight, chance);
              for (Expr& moment : element.moments) {
                chance = fraction_of(8 * chance);
                moment = round_stochastically(moment, narrowing.moments, chance);
              }
            }
            element.moments.insert(element.moments.begin(), element.weight);
            return unless_skipped(skip, arguments, element.moments);
          }};
}

const Updater::Formulas& Updater::formulas_of(bool skippable, Narrowing narrowing) const {
  using Key = std::tuple<std::string_view, std::string, bool, DType, DType>;
  static auto& mutex = immortal<std::mutex>();
  static auto& made = immortal<std::map<Key, Formulas>>();
  const std::lock_guard lock(mutex);
  const Key key(rule_.name, rule_.variant, skippable, narrowing.weight, narrowing.moments);
  if (const auto found = made.find(key); found != made.end()) return found->second;
  const auto count = rule_.factors ? std::optional(count_formula(rule_, skippable)) : std::nullopt;
  return made.emplace(key, Formulas{count, move_formula(rule_, skippable, narrowing)}).first->second;
}

Updater::Updater(Optimizer::Rule rule)
    : rule_(std::move(rule)), plain_(formulas_of(false, {})), skippable_(formulas_of(true, {})) {}

void Updater::run(std::span<Slot* const> slots, double weight_decay, const Tensor& skip, const Draw& draw) const {
  const DType dtype = slots.front()->parameter.dtype();
  const Narrowing narrowing{rule_.rounding.stochastic && dtype != wide(dtype) ? dtype : f32,
                            rule_.rounding.moment_dtype(dtype) == bf16 && !rule_.moments.empty() ? bf16 : f32};
  const Formulas& formulas = narrowing.draws() ? formulas_of(skip.defined(), narrowing)
                             : skip.defined()  ? skippable_
                                               : plain_;
  std::vector<Formula::Job> counts(formulas.count ? slots.size() : 0), moves(slots.size());
  for (std::size_t i = 0; i < counts.size(); ++i) {
    counts[i] = {{slots[i]->counters[0]}, slots[i]->counters};
    if (skip.defined()) counts[i].arguments.push_back(skip);
  }
  for (std::size_t i = 0; i < moves.size(); ++i) {
    const Slot& slot = *slots[i];
    auto& [arguments, targets] = moves[i];
    targets.push_back(slot.parameter);
    for (const Tensor& moment : slot.moments) targets.push_back(moment);
    arguments = targets;
    arguments.push_back(slot.gradient);
    arguments.push_back(slot.lr);
    for (std::size_t factor = 1; factor < slot.counters.size(); ++factor) arguments.push_back(slot.counters[factor]);
    if (skip.defined()) arguments.push_back(skip);
  }
  if (formulas.count) formulas.count->update_each(counts, rule_.constants);
  std::vector<Scalar> numbers = rule_.constants;
  numbers.emplace_back(weight_decay);
  numbers.emplace_back(dtype == f64 ? 0x1p511 : 0x1p63);
  if (!rule_.direction && !narrowing.draws()) return formulas.move.update_each(moves, numbers);

  // One at a time: a direction takes memory, and a random number depends on its element's place in the whole parameter.
  for (std::size_t i = 0; i < moves.size(); ++i) {
    const Slot& slot = *slots[i];
    const Tensor direction = rule_.direction ? rule_.direction(slot) : Tensor();
    Arguments arguments;
    for (const Tensor& tensor : moves[i].arguments) arguments.push_back(tensor);
    for (const Scalar& number : numbers) arguments.push_back(number);
    if (direction.defined()) arguments.push_back(direction);
    if (narrowing.draws()) {
      arguments.push_back(uniform_numbers(draw, slot.parameter.shape()));
      arguments.push_back(slot.phase);
    }
    formulas.move.bind(arguments).computed_in(dtype).into(moves[i].targets);
  }
}

}  // namespace ferry::optim
