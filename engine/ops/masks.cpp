// nonzero, masked_select and masked_scatter. The running sum of a mask gives each true element its place in the list.
#include "engine/ops/masks.h"

#include <ferry/create.h>
#include <ferry/indexing.h>
#include <ferry/searching.h>

#include <algorithm>

#include "engine/dispatch/stages/trace.h"
#include "engine/formula/formula.h"
#include "engine/ops/creation.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/in_range.h"

namespace ferry {
namespace {

/// For each element of the flattened mask, its place among the true ones, held between 0 and `last`.
Tensor places_in_list(const Tensor& mask, int64_t last) {
  static const Formula place("place", Result::promoted,
                             [](Expr count, Expr most) { return minimum(maximum(count - 1, 0), most); });
  return place(cumsum(flatten(mask), 0), last);
}

/// Row-major `positions` in `shape`, as [positions, dims].
Tensor coordinates_of(const Tensor& positions, const Shape& shape) {
  static const Formula coordinate("nonzero", Result::promoted,
                                  [](Expr position, Expr stride, Expr size) { return fmod(position / stride, size); });
  if (shape.size() == 1) return unsqueeze(positions, 1);
  const Strides strides = kernels::row_major(shape);
  std::vector<Tensor> columns;
  for (std::size_t d = 0; d < shape.size(); ++d) columns.push_back(coordinate(positions, strides[d], shape[d]));
  return stack(columns, 1);
}

/// The shape that `x` and `mask` broadcast to.
Shape masked_shape(const char* call, const Tensor& x, const Tensor& mask) {
  check_same_device(call, {x, mask});
  if (mask.dtype() != boolean) fail(call, "the mask is ", mask.dtype(), " and must be bool; make one with x != 0");
  return broadcast_shapes(call, x.shape(), mask.shape());
}

Tensor nonzero_indices(const char* call, const Tensor& x, std::optional<int64_t> size, int64_t fill_value) {
  check_defined(call, x);
  const Tensor mask = x.to(boolean), count = sum(mask);
  const int64_t rows = size_or_count(call, size, count, "use nonzero_static, which is told the size");
  if (x.dim() == 0) return zeros({rows, 0}, {i64, x.device()});
  const Tensor indices = coordinates_of(true_positions(call, mask, rows), x.shape());
  return size ? masked_fill(indices, unsqueeze(arange(rows, {i64, x.device()}) >= count, 1), fill_value) : indices;
}

}  // namespace

int64_t size_or_count(const char* call, std::optional<int64_t> size, const Tensor& count, std::string_view fix) {
  if (!size) refuse_in_trace(call, concat("make a tensor whose shape depends on values; ", fix));
  return checked_numel(call, {size ? *size : count.item<int64_t>()});
}

Tensor select_or_fill(const char* call, const Tensor& x, std::size_t dim, const Tensor& positions, const Tensor& count,
                      Scalar fill) {
  check_in_range_of(call, fill, x.dtype());
  const Along along = Along::entries(call, x.shape().size(), dim, positions);
  if (x.shape()[dim] == 0 && positions.numel() > 0)
    return full(along.broadcast_over(x.shape()), fill, {x.dtype(), x.device()});
  if (!count.defined()) return along.gather(x);
  const Tensor is_left = arange(positions.numel(), {i64, count.device()}) >= count;
  return masked_fill(along.gather(x), reshape(is_left, along.index.shape()), fill);
}

Tensor spread_over(const char* call, const Tensor& mask, const Tensor& values, std::size_t dim) {
  const int64_t entries = values.shape()[dim];
  const Along along = Along::entries(call, values.shape().size(), dim, places_in_list(mask, entries - 1));
  const Tensor spread = entries > 0 ? along.gather(values)
                                    : zeros(along.broadcast_over(values.shape()), {values.dtype(), values.device()});
  return unflatten(spread, static_cast<int64_t>(dim), mask.shape());
}

Tensor nonzero(const Tensor& x) { return nonzero_indices("nonzero", x, std::nullopt, 0); }

Tensor nonzero_static(const Tensor& x, int64_t size, int64_t fill_value) {
  return nonzero_indices("nonzero_static", x, size, fill_value);
}

Tensor masked_select(const Tensor& x, const Tensor& mask, std::optional<int64_t> size, Scalar fill_value) {
  const Shape shape = masked_shape("masked_select", x, mask);
  const Tensor chosen = expand(mask, shape), count = sum(chosen);
  const int64_t length = size_or_count("masked_select", size, count, "give masked_select a size, or use where");
  const Tensor positions = true_positions("masked_select", chosen, length);
  return select_or_fill("masked_select", flatten(expand(x, shape)), 0, positions, size ? count : Tensor(), fill_value);
}

Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source) {
  const Tensor chosen = expand(mask, masked_shape("masked_scatter", x, mask));
  const Tensor values = flatten(source_for("masked_scatter", x, source));
  in_range("masked_scatter: the source has {} too few elements; it needs one for each true element of the mask",
           relu(sum(chosen) - values.numel()), 1);
  return where(chosen, spread_over("masked_scatter", chosen, values, 0), x);
}

}  // namespace ferry
