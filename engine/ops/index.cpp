// The ops that read or write by an index along one dim. As in PyTorch, they take a 0-d tensor for a line of one.
#include <ferry/create.h>
#include <ferry/indexing.h>

#include "engine/formula/formula.h"
#include "engine/ops/creation.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

Tensor with_a_dim(const Tensor& x) { return x.dim() == 0 ? unsqueeze(x, 0) : x; }

/// Checks that `index` has as many dims as `other` and is no larger in any of them, except `free_dim`.
void check_within(const char* call, const Tensor& index, const Tensor& other, const char* role, std::size_t free_dim) {
  bool within = index.dim() == other.dim();
  for (std::size_t d = 0; within && d < index.shape().size(); ++d)
    within = d == free_dim || index.shape()[d] <= other.shape()[d];
  if (!within) {
    fail(call, "the index has shape ", index.shape(), " and ", role, ' ', other.shape(),
         "; the index needs as many dims, ", "and none of them larger",
         free_dim < other.shape().size() ? " but the indexed one" : "");
  }
}

/// For an index with a value for each item. An empty one may have any dtype and any number of dims.
Along along_elements(const char* call, const Tensor& x, int64_t dim, const Tensor& index) {
  check_same_device(call, {x, index});
  Along along{call, wrap_dim(call, dim, x.dim()), index.numel() == 0 ? index.to(i64) : checked_index(call, index)};
  const std::size_t dims = with_a_dim(x).shape().size();
  along.index = with_a_dim(along.index);
  if (index.numel() == 0 && index.shape().size() != dims) along.index = reshape(along.index, Shape(dims, 0));
  check_within(call, along.index, with_a_dim(x), "the tensor", along.dim);
  return along;
}

/// The part of `source` that such an index covers.
Tensor element_items(const Along& along, const Tensor& x, const Operand& source) {
  const Shape& shape = along.index.shape();
  Tensor items = source_for(along.call, x, source);
  if (items.dim() == 0) return expand(items, shape);
  check_within(along.call, along.index, items, "the source", shape.size());
  for (int64_t d = 0; d < items.dim(); ++d) {
    if (shape[d] < items.size(d)) items = narrow(items, d, 0, shape[d]);
  }
  return items;
}

/// For an index with a value for each entry of a dim.
Along along_entries(const char* call, const Tensor& x, int64_t dim, const Tensor& index) {
  check_same_device(call, {x, index});
  return Along::entries(call, std::max<int64_t>(x.dim(), 1), wrap_dim(call, dim, x.dim()), index);
}

Tensor entry_items(const Along& along, const Tensor& x, const Tensor& source) {
  const Shape shape = along.broadcast_over(with_a_dim(x).shape());
  Tensor items = with_a_dim(source_for(along.call, x, source));
  if (items.shape() != shape) {
    fail(along.call, "the source has shape ", source.shape(), "; for ", along.index.numel(), " indices into dim ",
         along.dim, " of ", x.shape(), " it must be ", shape);
  }
  return items;
}

Tensor with_items_added(const Along& along, const Tensor& x, const Tensor& items) {
  return x + reshape(along.sum(with_a_dim(x).shape(), items), x.shape());
}

Tensor with_items_put(const Along& along, const Tensor& x, const Tensor& items) {
  return reshape(along.put(with_a_dim(x), items), x.shape());
}

/// The number that changes no result of `reduce` in `dtype`.
Scalar neutral_of(ScatterReduce reduce, DType dtype) {
  if (reduce != ScatterReduce::amin && reduce != ScatterReduce::amax) return reduce == ScatterReduce::prod;
  const bool highest = reduce == ScatterReduce::amin;
  if (is_floating(dtype)) return highest ? kInfinity : -kInfinity;
  if (dtype == boolean) return highest;
  return highest ? integer_limits(dtype).second : integer_limits(dtype).first;
}

Tensor scattered_mean(const Along& along, const Tensor& table, const Tensor& items, bool include_self) {
  const DType dtype = wide(table.dtype());
  const Tensor total = with_items_added(along, table.to(dtype), items.to(dtype));
  // Lines that are broadcast copies of one another have the same counts.
  Along distinct = along;
  Shape lines = table.shape();
  for (std::size_t d = 0; d < lines.size(); ++d) {
    if (d == along.dim || lines[d] <= 1 || along.index.shape()[d] != lines[d] || along.index.strides()[d] != 0)
      continue;
    distinct.index = narrow(distinct.index, static_cast<int64_t>(d), 0, 1);
    lines[d] = 1;
  }
  const Tensor counts = distinct.sum(lines, expand(ones({}, {i64, table.device()}), distinct.index.shape()));
  const Tensor divisor = include_self ? counts + 1 : maximum(counts, 1);
  return (is_floating(dtype) ? total / divisor : floor_divide(total, divisor)).to(table.dtype());
}

}  // namespace

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  const Along along = along_elements("gather", x, dim, index);
  return reshape(along.gather(with_a_dim(x), along.index.shape()), index.shape());
}

Tensor take_along_dim(const Tensor& x, const Tensor& indices, std::optional<int64_t> dim) {
  constexpr const char* kName = "take_along_dim";
  check_same_device(kName, {x, indices});
  if (!dim) return take_along_dim(flatten(x), flatten(indices), 0);
  if (indices.dim() != x.dim()) {
    fail(kName, "the indices have shape ", indices.shape(), " and the tensor ", x.shape(),
         "; they need as many dims, so unsqueeze one");
  }
  if (x.dim() == 0) return reshape(take_along_dim(x, indices), {});
  const std::size_t at = wrap_dim(kName, *dim, x.dim());
  Shape lines = indices.shape();
  lines[at] = x.shape()[at];
  const Along along{kName, at, wrap_indices(kName, indices, lines[at])};
  return along.gather(expand(x, broadcast_shapes(kName, x.shape(), lines)));
}

Tensor take(const Tensor& x, const Tensor& index) {
  check_same_device("take", {x, index});
  return reshape(Along{"take", 0, flatten(wrap_indices("take", index, x.numel()))}.gather(flatten(x)), index.shape());
}

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  const Tensor items = along_entries("index_select", x, dim, index).gather(with_a_dim(x));
  return x.dim() == 0 && items.numel() == 1 ? reshape(items, {}) : items;
}

Tensor select_rows(const char* call, const Tensor& table, const Tensor& index) {
  Along rows = Along::entries(call, 2, 0, index);
  rows.ordered = true;
  return rows.gather(table);
}

Tensor scatter(const Tensor& x, int64_t dim, const Tensor& index, const Operand& source) {
  const Along along = along_elements("scatter", x, dim, index);
  return with_items_put(along, x, element_items(along, x, source));
}

Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const Along along = along_elements("scatter_add", x, dim, index);
  return with_items_added(along, x, element_items(along, x, source));
}

Tensor scatter_reduce(const Tensor& x, int64_t dim, const Tensor& index, const Operand& source, ScatterReduce reduce,
                      bool include_self) {
  const Along along = along_elements("scatter_reduce", x, dim, index);
  const Tensor items = element_items(along, x, source);
  Tensor table = with_a_dim(x);
  if (!include_self) table = along.put(table, element_items(along, x, neutral_of(reduce, x.dtype())));
  switch (reduce) {
    case ScatterReduce::sum: table = with_items_added(along, table, items); break;
    case ScatterReduce::mean: table = scattered_mean(along, table, items, include_self); break;
    case ScatterReduce::prod: table = along.put(table, items, ReduceOp::prod); break;
    case ScatterReduce::amax: table = along.put(table, items, ReduceOp::max); break;
    case ScatterReduce::amin: table = along.put(table, items, ReduceOp::min); break;
  }
  return reshape(table, x.shape());
}

Tensor index_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const Along along = along_entries("index_add", x, dim, index);
  return with_items_added(along, x, entry_items(along, x, source));
}

Tensor index_copy(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  const Along along = along_entries("index_copy", x, dim, index);
  return with_items_put(along, x, entry_items(along, x, source));
}

const Tensor& Tensor::index_copy_(int64_t dim, const Tensor& index, const Tensor& source) const& {
  const Along along = along_entries("index_copy_", *this, dim, index);
  along.put_(with_a_dim(*this), entry_items(along, *this, source));
  return *this;
}

const Tensor& Tensor::index_copy_(int64_t dim, const Tensor& index, const Tensor& source,
                                  const detail::WriteWatch& watch) const&& {
  return watch.start("index_copy_", index_copy_(dim, index, source), detail::WriteWatch::Outlives::no);
}

Tensor index_fill(const Tensor& x, int64_t dim, const Tensor& index, const Operand& value) {
  Along along = along_entries("index_fill", x, dim, index);
  const Shape table = with_a_dim(x).shape();
  const Tensor fill = source_for("index_fill", x, value);
  if (fill.dim() != 0) fail("index_fill", "the value has shape ", fill.shape(), " and must be 0-d; use index_copy");
  along.index = wrap_indices("index_fill", along.index, table[along.dim]);
  return with_items_put(along, x, expand(fill, along.broadcast_over(table)));
}

}  // namespace ferry
