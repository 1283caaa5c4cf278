// Pointwise ops, and reductions of them, written as math:
//
//   static const Formula formula("silu", Result::floating, [](Expr x) { return x * sigmoid(x); });
//   return formula(x);
//
// A formula runs as one kernel, with broadcasting and casts, and so does its derivative, to any order.
#pragma once

#include <ferry/ops.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "engine/dispatch/op.h"
#include "engine/formula/expr.h"
#include "kernels/ops/map.h"

namespace ferry {

using kernels::ReduceOp;
using kernels::wide;
using symbolic::Expr;
using symbolic::Exprs;

/// The dtype of a formula's results.
enum class Result {
  promoted,  // the arguments' common dtype
  floating,  // that, or f32 for integers
  boolean,
};

/// A tensor, a number, or values that the kernel generates from each element's index. It does not own the tensor.
class Argument : public Operand {
 public:
  using Operand::Operand;
  Argument() : Operand(0) {}
  Argument(const Operand& operand) : Operand(operand) {}
  explicit Argument(kernels::Source source)
      : Operand(0), source_(std::make_shared<const kernels::Source>(std::move(source))) {}

  /// The row-major index of each element of `shape`. It takes no part in type promotion, nor do random numbers.
  static Argument index(const Shape& shape) { return generated(kernels::Source::Kind::index, shape); }

  /// The index along `dim` of a tensor of `shape`.
  static Argument position(const Shape& shape, std::size_t dim);

  static Argument generated(kernels::Source::Kind kind, const Shape& shape, std::uint64_t seed = 0,
                            std::uint64_t draw = 0);

  /// A generated argument's values for `length` entries of its `dim`, from `start`.
  Argument narrowed(std::size_t dim, int64_t start, int64_t length) const;

  /// Null for a tensor or a number.
  const kernels::Source* source() const { return source_.get(); }

 private:
  std::shared_ptr<const kernels::Source> source_;
};

using Arguments = SmallVector<Argument, 6>;

/// The dims that a reduction removes.
struct ReducedDims {
  ReducedDims() = default;
  /// Checks `dims` against `shape`; none means all.
  ReducedDims(std::string_view call, const Shape& shape, const Dims& dims, bool keepdim);

  /// Reduces `shape` down to `target`, which broadcasts to it.
  static ReducedDims down_to(const Shape& shape, const Shape& target);

  /// The same, with the reduced dims kept at size 1.
  ReducedDims keeping_dims() const;

  Shape kept;         // the result's shape, with the reduced dims at size 1
  Shape result;       // as it is returned
  int64_t count = 1;  // input elements for each element of the result
};

struct FormulaBody;
struct FormulaOp;

/// A formula with its arguments, not yet run. The setters change what was inferred from the arguments.
class Call {
 public:
  Call(const FormulaBody& body, Result result, const Arguments& arguments, std::string_view name);

  /// One dtype for all results, or one for each.
  Call& as(DType dtype);
  Call& as(const SmallVector<DType, 2>& dtypes);

  /// Computes in the wide form of `dtype`.
  Call& computed_in(DType dtype);

  /// Gives the results this dense layout, to whose shape the arguments are broadcast.
  Call& laid_out(Layout layout);

  /// For a formula without tensor arguments.
  Call& on(const Device& device);

  /// Reduces the results, then divides them. Only a sum is differentiable unless the formula is the identity.
  Call& reduce(ReduceOp reduce, const ReducedDims& dims, double divisor = 1);
  Call& sum(const ReducedDims& dims, double divisor = 1) { return reduce(ReduceOp::sum, dims, divisor); }

  const Shape& shape() const;
  DType dtype() const;

  Tensor run() { return std::move(run_all()[0]); }
  Tensors run_all();

  /// Writes the results into existing tensors, unseen by the tape. An argument may overlap a target in any way.
  void into(Outputs targets);
  void into(std::initializer_list<Tensor> targets) { into(Outputs(targets.begin(), targets.size())); }

 private:
  std::shared_ptr<FormulaOp> op_;
  Tensors tensors_;
};

class Formula {
 public:
  /// `math` takes one Expr for each argument, and returns an Expr, or Exprs for several results.
  template <class Math>
  Formula(std::string_view name, Result result, const Math& math)
      : Formula(name, result, arity<Math>(), [&](const Exprs& in) {
          return [&]<std::size_t... I>(std::index_sequence<I...>) { return Exprs{math(in[I]...)}; }
          (std::make_index_sequence<arity<Math>()>());
        }) {}

  /// `math` takes the arguments as a list. What a formula holds is never freed, so make each one once.
  Formula(std::string_view name, Result result, std::size_t arguments, const std::function<Exprs(const Exprs&)>& math);

  /// The formula that returns its argument: casts, fills and plain reductions are calls of it.
  static const Formula& identity();

  template <class... Values>
  Tensor operator()(const Values&... arguments) const {
    return with(arguments...).run();
  }

  template <class... Values>
  Call with(const Values&... arguments) const {
    return bind({Argument(arguments)...});
  }

  /// `name` replaces the formula's own in errors and on the tape; it must be a string literal.
  Call bind(const Arguments& arguments, std::string_view name = {}) const { return {*body_, result_, arguments, name}; }

  /// One set of tensors for `update_each`.
  struct Job {
    Tensors arguments, targets;
  };

  /// Evaluates the formula for every job in one launch, unseen by the tape. Its arguments are a job's, then `numbers`.
  /// All jobs have the same device and dtypes. A job's tensors share one dense layout, but for arguments that are 0-d
  /// in every job.
  void update_each(const std::vector<Job>& jobs, const std::vector<Scalar>& numbers = {}) const;

 private:
  template <class Math, class... Taken>
  static constexpr std::size_t arity() {
    if constexpr (std::is_invocable_v<Math, Taken...>) {
      return sizeof...(Taken);
    } else {
      return arity<Math, Expr, Taken...>();
    }
  }

  const FormulaBody* body_;
  Result result_;
};

}  // namespace ferry
