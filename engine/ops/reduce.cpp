// Reductions. A statistic is a formula reduced in the same kernel, so their terms are never stored or rounded.
#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/statistics.h>

#include <cmath>
#include <limits>

#include "engine/formula/formula.h"
#include "engine/ops/internal.h"
#include "engine/ops/mean.h"

namespace ferry {
namespace {

ReducedDims reduced_dims(const char* call, const Tensor& x, const Dims& dims, bool keepdim) {
  check_defined(call, x);
  return {call, x.shape(), dims, keepdim};
}

Call plain(const char* call, const Tensor& x) { return Formula::identity().bind({x}, call); }

/// Sums and products of integers are i64.
DType total_dtype(const Tensor& x) { return is_floating(x.dtype()) ? x.dtype() : i64; }

/// `x` for a kernel that computes in `dtype`, which widens a floating value by itself.
Tensor read_as(const char* call, const Tensor& x, DType dtype) {
  check_defined(call, x);
  const bool widens = is_floating(x.dtype()) && is_floating(dtype) && promote_types(x.dtype(), dtype) == dtype;
  return widens ? x : x.to(dtype);
}

Tensor total_as(const char* call, ReduceOp reduce, const Tensor& x, const Dims& dims, bool keepdim, DType dtype) {
  const ReducedDims over = reduced_dims(call, x, dims, keepdim);
  return plain(call, read_as(call, x, dtype)).computed_in(dtype).as(dtype).reduce(reduce, over).run();
}

Tensor extreme(const char* call, ReduceOp reduce, const Tensor& x, const ReducedDims& dims) {
  if (dims.count == 0) {
    fail(call, "the tensor of shape ", x.shape(), " has no elements along the reduced dims; check numel() first");
  }
  return plain(call, x).reduce(reduce, dims).run();
}

Tensor arg_extreme(const char* call, ReduceOp reduce, const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  static const Formula place("arg", Result::promoted, [](Expr value, Expr best, Expr index, Expr none) {
    return where(logical_or(value == best, value != value), index, none);
  });
  const NoGrad no_grad;
  const ReducedDims dims = reduced_dims(call, x, dim ? Dims(*dim) : Dims(), keepdim);
  const Tensor best = extreme(call, reduce, x, dims.keeping_dims());
  const Argument index =
      dim && x.dim() > 0 ? Argument::position(x.shape(), wrap_dim(call, *dim, x.dim())) : Argument::index(x.shape());
  const bool too_long_for_f32 = is_floating(x.dtype()) && dims.count > int64_t{1} << 24;
  return place.bind({x, best, index, dims.count}, call)
      .computed_in(too_long_for_f32 ? f64 : x.dtype())
      .as(i64)
      .reduce(ReduceOp::min, dims)
      .run();
}

Call is_nonzero(const char* call, const Tensor& x) {
  static const Formula formula("nonzero", Result::boolean, [](Expr value) { return value != 0; });
  return formula.bind({x}, call);
}

Tensor reduce_logical(const char* call, ReduceOp reduce, const Tensor& x, const Dims& dims, bool keepdim) {
  return is_nonzero(call, x).reduce(reduce, reduced_dims(call, x, dims, keepdim)).run();
}

/// The largest or smallest |x| along `dims`, which are kept, with no history.
Tensor extreme_magnitude(const char* call, ReduceOp reduce, const Tensor& x, const ReducedDims& dims) {
  static const Formula size("abs", Result::floating, [](Expr value) { return abs(value); });
  return size.bind({x.detach()}, call).as(f64).reduce(reduce, dims.keeping_dims()).run();
}

/// Evaluates `length(x)`, a function that sums squares in f64 along `dims` and scales linearly with `x`. Squares of
/// narrower types neither overflow nor underflow in f64. An f64 input is first scaled by a power of two.
template <class Length>
Tensor length_in_range(const char* call, const Tensor& x, const ReducedDims& dims, const Length& length) {
  static const Formula unit_for("unit", Result::floating, [](Expr peak) {
    return where(peak > 0x1p400, 0x1p600, where(peak < 0x1p-400, 0x1p-600, 1));
  });
  if (x.dtype() != f64) return length(x);
  const Tensor unit = unit_for(extreme_magnitude(call, ReduceOp::max, x, dims));
  return length(x / unit) * reshape(unit, dims.result);
}

/// The variance, in a dtype that holds the squares of `x`. This is the corrected two-pass algorithm: the sum of the
/// deviations cancels the rounding error of the mean.
Tensor wide_variance(const char* call, const Tensor& x, const Dims& dims, const VarOptions& options) {
  static const Formula moments("var", Result::floating, [](Expr value, Expr centre, Expr scale) {
    const Expr share = (value - centre) * scale;
    return Exprs{share, share * (value - centre)};
  });
  static const Formula variance("var", Result::floating, [](Expr first, Expr second, Expr scale) {
    const Expr spread = second - first * first;
    return where(spread < 0, 0, spread) * scale;
  });
  check_floating(call, x);
  const ReducedDims over = reduced_dims(call, x, dims, options.keepdim);
  const auto count = static_cast<double>(over.count);
  const DType dtype = x.dtype() == f16 ? f32 : f64;
  const double scale = x.dtype() == f64 ? mean_scale(count) : 1;
  const Tensor centre = scaled_term()
                            .bind({x.detach(), scale}, call)
                            .computed_in(dtype)
                            .as(dtype)
                            .sum(over.keeping_dims(), count * scale)
                            .run();
  const Tensors means =
      moments.bind({x, centre, scale}, call).computed_in(dtype).as(dtype).sum(over, count * scale).run_all();
  return variance.bind({means[0], means[1], count / std::max(count - options.correction, 0.0)}, call).run();
}

/// The p-th root, with a zero gradient at zero, where the true one is infinite.
Tensor root(const char* call, const Tensor& total, double p, DType dtype) {
  static const Formula square_root("root", Result::floating, [](Expr s) { return where(s == 0, 0, sqrt(s)); });
  static const Formula any_root("root", Result::floating,
                                [](Expr s, Expr power) { return where(s == 0, 0, pow(s, power)); });
  return (p == 2 ? square_root.bind({total}, call) : any_root.bind({total, 1 / p}, call)).as(dtype).run();
}

/// For each entry of a row of `x` [rows, n], the product of the other entries. It never divides, so zeros are safe at
/// any order of derivative: it multiplies the two halves pairwise, and recurses to find the product outside each pair.
Tensor product_of_others(const Tensor& x) {
  const int64_t count = x.size(1), half = (count + 1) / 2;
  if (count <= 1) return ones_like(x);
  const Tensor first = slice(x, 1, 0, half), second = pad(slice(x, 1, half), {0, count % 2}, 1);
  const Tensor beyond_pair = product_of_others(first * second);
  return slice(cat({beyond_pair * second, beyond_pair * first}, 1), 1, 0, count);
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, bool keepdim) {
  return plain("sum", x).as(total_dtype(x)).sum(reduced_dims("sum", x, dims, keepdim)).run();
}

Tensor op_overloads::sum(const Tensor& x, const Dims& dims, bool keepdim, DType dtype) {
  return total_as("sum", ReduceOp::sum, x, dims, keepdim, dtype);
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : plain("sum", x).sum(ReducedDims::down_to(x.shape(), shape)).run();
}

Tensor mean(const Tensor& x, const Dims& dims, bool keepdim) {
  check_defined("mean", x);
  return mean(x, dims, keepdim, x.dtype());
}

Tensor op_overloads::mean(const Tensor& x, const Dims& dims, bool keepdim, DType dtype) {
  const Tensor terms = read_as("mean", x, dtype);
  check_floating("mean", terms);
  const ReducedDims over = reduced_dims("mean", x, dims, keepdim);
  const auto count = static_cast<double>(over.count), scale = mean_scale(count);
  const bool total_has_room = terms.dtype() == f16 || (x.device().is_cpu() && dtype != f64);  // a CPU adds in f64
  if (total_has_room) return plain("mean", terms).computed_in(dtype).as(dtype).sum(over, count).run();
  return scaled_term().with(terms, scale).computed_in(dtype).as(dtype).sum(over, count * scale).run();
}

Tensor prod(const Tensor& x, const Dims& dims, bool keepdim) {
  return plain("prod", x).as(total_dtype(x)).reduce(ReduceOp::prod, reduced_dims("prod", x, dims, keepdim)).run();
}

Tensor op_overloads::prod(const Tensor& x, const Dims& dims, bool keepdim, DType dtype) {
  return total_as("prod", ReduceOp::prod, x, dims, keepdim, dtype);
}

Tensor prod_gradient(const Tensor& gradient, const Tensor& x, const ReducedDims& dims) {
  static const Formula link("prod_backward", Result::floating, [](Expr g, Expr others) { return chain(g, others); });
  Shape order, restore(x.shape().size());
  for (const bool reduces : {false, true}) {
    for (std::size_t d = 0; d < x.shape().size(); ++d) {
      if ((dims.kept[d] == 1) != reduces) continue;
      restore[d] = static_cast<int64_t>(order.size());
      order.push_back(static_cast<int64_t>(d));
    }
  }
  const Tensor sorted = permute(x.to(f64), order);  // a partial product may overflow where the whole does not
  const Tensor others = product_of_others(reshape(sorted, {kernels::numel(dims.kept), dims.count}));
  return link.with(gradient, permute(reshape(others, sorted.shape()), restore)).computed_in(f64).as(x.dtype()).run();
}

Tensor min(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme("min", ReduceOp::min, x, reduced_dims("min", x, dims, keepdim));
}

Tensor max(const Tensor& x, const Dims& dims, bool keepdim) {
  return extreme("max", ReduceOp::max, x, reduced_dims("max", x, dims, keepdim));
}

Tensor extreme_gradient(const Tensor& gradient, const Tensor& x, const Tensor& extreme, const ReducedDims& dims) {
  static const auto hit = [](Expr value, Expr best) { return logical_or(value == best, value != value); };
  static const Formula hits("ties", Result::floating, hit);
  static const Formula share("extreme_backward", Result::floating, [](Expr value, Expr best, Expr g, Expr ties) {
    return where(hit(value, best), g / ties, 0);
  });
  const Tensor values = x.detach(), best = reshape(extreme.detach(), dims.kept);
  const Tensor ties = hits.with(values, best).as(wide(x.dtype())).sum(dims.keeping_dims()).run();
  return share.with(values, best, gradient, ties).as(x.dtype()).run();
}

Tensor argmin(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  return arg_extreme("argmin", ReduceOp::min, x, dim, keepdim);
}

Tensor argmax(const Tensor& x, std::optional<int64_t> dim, bool keepdim) {
  return arg_extreme("argmax", ReduceOp::max, x, dim, keepdim);
}

Tensor all(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_logical("all", ReduceOp::prod, x, dims, keepdim);
}
Tensor any(const Tensor& x, const Dims& dims, bool keepdim) {
  return reduce_logical("any", ReduceOp::sum, x, dims, keepdim);
}

Tensor count_nonzero(const Tensor& x, const Dims& dims) {
  const ReducedDims over = reduced_dims("count_nonzero", x, dims, false);
  const bool too_long_for_f32 = is_floating(x.dtype()) && over.count > int64_t{1} << 24;
  return is_nonzero("count_nonzero", x).computed_in(too_long_for_f32 ? f64 : x.dtype()).as(i64).sum(over).run();
}

Tensor nansum(const Tensor& x, const Dims& dims, bool keepdim) {
  static const Formula term("nansum", Result::promoted, [](Expr value) { return where(value == value, value, 0); });
  const ReducedDims over = reduced_dims("nansum", x, dims, keepdim);
  return term.with(x).as(total_dtype(x)).sum(over).run();
}

Tensor nanmean(const Tensor& x, const Dims& dims, bool keepdim) {
  static const Formula terms("nanmean", Result::floating, [](Expr value, Expr scale) {
    return Exprs{where(value == value, value * scale, 0), where(value == value, scale, 0)};
  });
  check_floating("nanmean", x);
  const ReducedDims over = reduced_dims("nanmean", x, dims, keepdim);
  const double scale = mean_scale(static_cast<double>(over.count));
  const Tensors totals = terms.with(x, scale).as(wide(x.dtype())).sum(over).run_all();
  return (totals[0] / totals[1].detach()).to(x.dtype());
}

Tensor var(const Tensor& x, const Dims& dims, VarOptions options) {
  return wide_variance("var", x, dims, options).to(x.dtype());
}

Tensor stddev(const Tensor& x, const Dims& dims, VarOptions options) {
  return length_in_range("stddev", x, reduced_dims("stddev", x, dims, options.keepdim), [&](const Tensor& values) {
    return root("stddev", wide_variance("stddev", values, dims, options), 2, x.dtype());
  });
}

Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  static const auto shift = [](Expr peak) { return where(abs(peak) == kInfinity, 0, peak); };
  static const Formula term("logsumexp", Result::floating,
                            [](Expr value, Expr peak) { return exp(value - shift(peak)); });
  static const Formula finish("logsumexp", Result::floating, [](Expr total, Expr peak) {
    return where(total == 0, -kInfinity, log(total) + shift(peak));
  });
  const ReducedDims over = reduced_dims("logsumexp", x, dims, keepdim);
  const DType dtype = is_floating(x.dtype()) ? x.dtype() : f32;
  const Tensor peak =
      plain("logsumexp", x.detach()).computed_in(dtype).as(dtype).reduce(ReduceOp::max, over.keeping_dims()).run();
  const Tensor total = term.with(x, peak).as(wide(dtype)).sum(over).run();
  return finish.with(total, reshape(peak, over.result)).as(dtype).run();
}

Tensor norm(const Tensor& x, double p, const Dims& dims, bool keepdim) {
  check_defined("norm", x);
  return norm_in(x.dtype(), x, p, dims, keepdim);
}

Tensor norm_in(DType dtype, const Tensor& x, double p, const Dims& dims, bool keepdim) {
  static const Formula squares("norm", Result::floating, [](Expr value) { return square(value); });
  static const Formula sizes("norm", Result::floating, [](Expr value) { return abs(value); });
  static const Formula nonzeros("norm", Result::floating, [](Expr value) { return value != 0; });
  static const Formula powers("norm", Result::floating, [](Expr value, Expr unit, Expr power) {
    return where(logical_and(value == 0, power > 0), 0, pow(abs(value) / unit, power));
  });
  static const Formula unit_for("norm", Result::floating, [](Expr size) {
    return where(logical_and(size > 0, size < kInfinity), maximum(size, std::numeric_limits<double>::min()), 1);
  });
  check_floating("norm", x);
  const ReducedDims over = reduced_dims("norm", x, dims, keepdim);
  if (std::isinf(p)) return extreme("norm", p > 0 ? ReduceOp::max : ReduceOp::min, abs(x), over).to(dtype);
  if (p == 0 || p == 1) return (p == 0 ? nonzeros : sizes).with(x).as(dtype).sum(over).run();
  if (p == 2) {
    return length_in_range("norm", x, over, [&](const Tensor& values) {
      return root("norm", squares.with(values).computed_in(f64).as(f64).sum(over).run(), 2, dtype);
    });
  }
  // Dividing by the element whose power is largest keeps every power at most 1, for any p.
  const Tensor unit = unit_for(extreme_magnitude("norm", p > 0 ? ReduceOp::max : ReduceOp::min, x, over));
  const Tensor total = powers.with(x, unit, p).computed_in(f64).as(f64).sum(over).run();
  return (root("norm", total, p, f64) * reshape(unit, over.result)).to(dtype);
}

}  // namespace ferry
