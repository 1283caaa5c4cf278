// From values to counts, and from counts back to values: bincount, histc, one_hot and repeat_interleave.
#include <ferry/create.h>
#include <ferry/searching.h>

#include <algorithm>
#include <cmath>

#include "engine/formula/formula.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/in_range.h"
#include "engine/ops/masks.h"

namespace ferry {
namespace {

/// `x` as i64. Unlike an index, it may be u8.
Tensor whole_numbers_in(const char* call, const Tensor& x) {
  check_defined(call, x);
  if (is_floating(x.dtype()) || x.dtype() == boolean)
    fail(call, "the tensor is ", x.dtype(), " and must hold integers; convert it with .to(i64)");
  return x.to(i64);
}

/// `size`, or else one more than the largest of `x`.
int64_t classes_among(const char* call, const Tensor& x, std::optional<int64_t> size, std::string_view fix) {
  if (size || x.numel() == 0) return checked_numel(call, {size.value_or(0)});
  return size_or_count(call, size, clamp(max(x), -1, INT64_MAX - 1) + 1, fix);
}

/// The range of the values, widened if they are all equal.
std::pair<Tensor, Tensor> range_of_values(const Tensor& values) {
  const Tensor low = min(values), high = max(values), margin = (low == high).to(values.dtype());
  in_range("histc: the values' range is not finite; give min and max",
           logical_not(logical_and(isfinite(low), isfinite(high))).to(i64), 1);
  return {low - margin, high + margin};
}

Tensor repeat_each(const Tensor& x, int64_t dim, int64_t repeats, std::optional<int64_t> output_size) {
  if (repeats < 0) fail("repeat_interleave", "repeats is ", repeats, "; use 0 or more");
  const int64_t total = checked_numel("repeat_interleave", {x.size(dim), repeats});
  if (output_size.value_or(total) != total)
    fail("repeat_interleave", "output_size is ", *output_size, " and the repeats add up to ", total, "; leave it out");
  Shape shape = x.shape();
  shape.insert(shape.begin() + dim + 1, repeats);
  checked_numel("repeat_interleave", shape);
  const Tensor spaced = unsqueeze(x, dim + 1);
  Call copy = Formula::identity().bind({spaced}, "repeat_interleave");
  return flatten(copy.laid_out(Layout::row_major(shape)).run(), dim, dim + 1);
}

}  // namespace

Tensor bincount(const Tensor& x, const Tensor& weights, int64_t minlength, std::optional<int64_t> size) {
  const Along bins{"bincount", 0, whole_numbers_in("bincount", x)};
  if (x.dim() != 1) fail("bincount", "the tensor has shape ", x.shape(), " and must be 1-D; flatten it");
  if (minlength < 0) fail("bincount", "minlength is ", minlength, "; use 0 or more");
  if (weights.defined() && weights.shape() != x.shape())
    fail("bincount", "the weights have shape ", weights.shape(), " and the tensor ", x.shape(), "; give one for each");
  const Shape shape{std::max(minlength, classes_among("bincount", bins.index, size, "give bincount a size"))};
  checked_numel("bincount", shape);
  if (weights.defined()) return bins.sum(shape, weights.to(weights.dtype() == f32 ? f32 : f64));
  return bins.sum(shape, expand(ones({}, {i64, x.device()}), x.shape()));
}

Tensor histc(const Tensor& x, int64_t bins, double min, double max) {
  // What is not counted goes to one more bin.
  static const Formula bin_of("histc", Result::floating, [](Expr value, Expr low, Expr high, Expr count) {
    return where(logical_and(value >= low, value <= high), minimum((value - low) * count / (high - low), count - 1),
                 count);
  });
  check_defined("histc", x);
  if (bins < 1) fail("histc", "bins is ", bins, "; use 1 or more");
  if (!std::isfinite(min) || !std::isfinite(max) || min > max)
    fail("histc", "the range is from ", min, " to ", max, "; use finite bounds, the lower first");
  checked_numel("histc", {bins});
  if (x.numel() == 0) return zeros({bins}, {x.dtype(), x.device()});
  constexpr int64_t kExactInF32 = int64_t{1} << 24;
  const Tensor values = flatten(x.detach()).to(wide(x.dtype()) == f32 && bins <= kExactInF32 ? f32 : f64);
  const Options on{values.dtype(), x.device()};
  const auto [low, high] = min == max ? range_of_values(values) : std::pair(full({}, min, on), full({}, max, on));
  const Tensor counts = bincount(bin_of.with(values, low, high, bins).as(i64).run(), {}, 0, bins + 1);
  return narrow(counts, 0, 0, bins).to(x.dtype());
}

Tensor one_hot(const Tensor& x, int64_t num_classes) {
  static const Formula is_class("one_hot", Result::promoted, [](Expr label, Expr column) { return label == column; });
  const Tensor classes = whole_numbers_in("one_hot", x);
  if (num_classes == -1 && x.numel() == 0) fail("one_hot", "an empty tensor has no largest class; give num_classes");
  const int64_t count = classes_among("one_hot", classes, num_classes == -1 ? std::nullopt : std::optional(num_classes),
                                      "give one_hot num_classes");
  in_range("one_hot", classes, count);
  return is_class.with(unsqueeze(classes, -1), Argument::index({count})).as(i64).run();
}

Tensor repeat_interleave(const Tensor& x, const Operand& repeats, std::optional<int64_t> dim,
                         std::optional<int64_t> output_size) {
  constexpr const char* kName = "repeat_interleave";
  check_defined(kName, x);
  const auto at = static_cast<int64_t>(dim ? wrap_dim(kName, *dim, x.dim()) : 0);
  const Tensor entries = dim && x.dim() > 0 ? x : flatten(x);
  if (repeats.tensor() == nullptr) {
    if (repeats.number().dtype() != i64) fail(kName, "repeats is ", repeats.number().real(), "; use an integer");
    return repeat_each(entries, at, repeats.number().whole(), output_size);
  }

  check_same_device(kName, {x, *repeats.tensor()});
  const Tensor given = whole_numbers_in(kName, *repeats.tensor());
  if (given.dim() > 1 || (given.numel() != 1 && given.numel() != entries.size(at))) {
    fail(kName, "the repeats have shape ", given.shape(), " for ", entries.size(at),
         " entries; give a count for each, or one for all");
  }
  const Tensor counts = expand(flatten(given), {entries.size(at)}), total = sum(counts);
  in_range("repeat_interleave: one of the repeats is {}; use 0 or more", minimum(counts, 0), 1);
  const int64_t size = size_or_count(kName, output_size, total, "give the repeats' total as output_size");
  if (output_size)
    in_range("repeat_interleave: the repeats less output_size come to {}; give their total", total - size, 1);
  const Tensor sources = searchsorted(cumsum(counts, 0), arange(size, {i64, x.device()}), {.right = true});
  return Along::entries(kName, entries.shape().size(), at, sources).gather(entries);
}

}  // namespace ferry
