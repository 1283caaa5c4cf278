// sort, topk and multinomial, over one argsort. Sorted values are a gather; sampling is a top-k or a binary search.
#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/searching.h>
#include <ferry/sorting.h>

#include "engine/autograd/tape.h"
#include "engine/formula/formula.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/in_range.h"
#include "engine/ops/internal.h"
#include "kernels/ops/sort.h"

namespace ferry {
namespace {

/// The indices of the `kept` values that come first along the last dim of a row-major tensor.
struct ArgSort final : Op {
  ArgSort(const char* call, int64_t kept, bool descending) : call(call), kept(kept), descending(descending) {}
  const char* call;
  int64_t kept;
  bool descending;

  std::string_view kind() const override { return "argsort"; }
  std::string_view name() const override { return call; }
  Attributes attributes() const override { return {{"kept", kept}, {"descending", descending}}; }
  OpClass op_class() const override { return OpClass::per_sample; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }

  Specs infer(Inputs in) const override {
    Shape shape = in[0].shape();
    shape.back() = kept;
    return {{Layout::row_major(shape), i64}};
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    if (out[0].numel() == 0) return;
    const Shape rows{out[0].numel() / kept, in[0].size(-1)};
    const kernels::Sorting sorting{kernels::dense_buffer(buffer_of(in[0]).data, in[0].dtype(), rows),
                                   buffer_of(out[0]).as<int64_t>(), kept, descending};
    kernels::dispatch(stream, [&](auto& on) { argsort(on, sorting); });
  }
};

/// The values along the last dim of a row-major tensor, rising.
struct SortValues final : Op {
  explicit SortValues(const char* call) : call(call) {}
  const char* call;

  std::string_view kind() const override { return "sort_values"; }
  std::string_view name() const override { return call; }
  Attributes attributes() const override { return {}; }
  OpClass op_class() const override { return OpClass::per_sample; }
  Specs infer(Inputs in) const override { return {{Layout::row_major(in[0].shape()), in[0].dtype()}}; }
  Saves saves(const Needs& /*needs*/) const override { return {.inputs = 1}; }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    if (out[0].numel() == 0) return;
    const Shape rows{in[0].numel() / in[0].size(-1), in[0].size(-1)};
    const kernels::Buffer values = kernels::dense_buffer(buffer_of(in[0]).data, in[0].dtype(), rows);
    kernels::dispatch(stream, [&](auto& on) { sort_values(on, values, buffer_of(out[0]).data); });
  }

  Tensors backward(const Backward& pass) const override {
    const Tensor x = pass.input(0);
    return {Along{call, x.shape().size() - 1, argsort(x)}.sum(x.shape(), pass.grad())};
  }
};

/// Without `k`, the whole order.
Tensor first_indices(const char* call, const Tensor& x, std::optional<int64_t> k, int64_t dim, bool descending) {
  check_defined(call, x);
  const std::size_t at = wrap_dim(call, dim, x.dim());
  const int64_t size = x.dim() == 0 ? 1 : x.shape()[at], kept = k.value_or(size);
  if (kept < 0 || kept > size) {
    fail(call, "k is ", kept, " but dim ", dim, " of ", x.shape(), " has ", size, " elements; use from 0 to ", size);
  }
  if (x.dim() == 0) return zeros({}, {i64, x.device()});
  const std::size_t last = x.shape().size() - 1;
  const Tensor order = apply(ArgSort(call, kept, descending), {move_dim(x.detach(), at, last).contiguous()});
  return move_dim(order, last, at).contiguous();
}

Sorted with_values(const Tensor& x, int64_t dim, const Tensor& indices) {
  return {x.dim() == 0 ? x.clone() : gather(x, dim, indices), indices};
}

/// Sampling without replacement, by the Gumbel top-k trick: the largest of log(weight) plus Gumbel noise are drawn.
Tensor draw_distinct(const Tensor& weights, int64_t count, Generator& generator) {
  static const Formula perturbed("multinomial", Result::floating, [](Expr weight, Expr u) {
    return where(weight > 0, log(weight) - log(-log1p(-u)), -kInfinity);
  });
  const Tensor keys = perturbed(weights, rand(weights.shape(), {f64, weights.device()}, generator));
  return first_indices("multinomial", keys, count, -1, true);
}

/// Sampling with replacement, by the inverse CDF: a binary search of the cumulative weights.
Tensor draw_any(const Tensor& weights, int64_t count, Generator& generator) {
  const int64_t last = weights.size(-1) - 1;
  Shape shape = weights.shape();
  shape.back() = count;
  const Tensor totals = cumsum(weights.to(f64), -1);
  const Tensor shares = rand(shape, {f64, weights.device()}, generator) * narrow(totals, -1, last, 1);
  return minimum(searchsorted(totals, shares, {.right = true}), last);
}

}  // namespace

Tensor sorted_values(const char* call, const Tensor& list) { return apply(SortValues(call), {list.contiguous()}); }

Tensor argsort(const Tensor& x, int64_t dim, bool descending) {
  return first_indices("argsort", x, std::nullopt, dim, descending);
}

Sorted sort(const Tensor& x, int64_t dim, bool descending) {
  return with_values(x, dim, first_indices("sort", x, std::nullopt, dim, descending));
}

Sorted topk(const Tensor& x, int64_t k, int64_t dim, bool largest) {
  return with_values(x, dim, first_indices("topk", x, k, dim, largest));
}

Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement, Generator& generator) {
  static const Formula usable("multinomial", Result::floating, [](Expr weight) {
    return where(logical_and(weight >= 0, weight < kInfinity), weight > 0, -kInfinity);
  });
  check_floating("multinomial", weights);
  if (weights.dim() == 0 || weights.size(-1) == 0) {
    fail("multinomial", "the weights have shape ", weights.shape(), "; their last dim must hold at least one category");
  }
  const int64_t categories = weights.size(-1);
  if (num_samples < 0 || (!replacement && num_samples > categories)) {
    fail("multinomial", "num_samples is ", num_samples, " for ", categories,
         " categories; it must not be negative, and more than that needs replacement");
  }
  const NoGrad no_grad;
  const bool distinct = !replacement || num_samples == 1;
  const std::uint64_t counter = generator.counter;
  try {
    const Tensor drawn = (distinct ? draw_distinct : draw_any)(weights, num_samples, generator);
    const Tensor choices =
        usable.with(weights).as(f64).sum(ReducedDims("multinomial", weights.shape(), -1, true)).run();
    return in_range(
        "multinomial: a row has a weight that is negative, infinite or NaN, or too few above zero; it needs one, or "
        "num_samples without replacement. Turn logits into weights with softmax",
        where(choices >= (distinct ? num_samples : 1), drawn, -1), categories);
  } catch (const Error&) {
    generator.counter = counter;  // it advances only if the draw succeeds
    throw;
  }
}

}  // namespace ferry
