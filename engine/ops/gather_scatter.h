// The three primitives under every op that indexes: one reads a table along a dim, one sums into zeros, and one writes.
#pragma once

#include <ferry/tensor.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "kernels/ir/scalar.h"

namespace ferry {

/// Pairs each of some *items* with the element of a *table* at the same place, but at `index` along `dim`. In the other
/// dims there are no more items than the table has, and the index has their size or is broadcast from 1.
struct Along {
  const char* call;  // a string literal
  std::size_t dim;
  Tensor index;          // i64
  bool ordered = false;  // whether sums come in a fixed order even outside deterministic mode

  /// For an index that names whole entries of `dim`, among `dims` dims. Throws unless it is 0-d or 1-D, of integers.
  static Along entries(const char* call, std::size_t dims, std::size_t dim, const Tensor& index);

  /// The shape of the items if the index is broadcast over a table of this shape.
  Shape broadcast_over(const Shape& table) const;

  /// The items of `table`. `shape` is the index's, or `broadcast_over` the table's.
  Tensor gather(const Tensor& table, const Shape& shape) const;
  Tensor gather(const Tensor& table) const { return gather(table, broadcast_over(table.shape())); }

  /// A table of `shape` that holds the sum of each element's items.
  Tensor sum(const Shape& shape, const Tensor& items) const;

  /// A copy of `table` with the items written into it: the last of each element's, or their prod, min or max with it.
  Tensor put(const Tensor& table, const Tensor& items, std::optional<scalar::ReduceOp> reduce = {}) const;

  /// Writes the items into `table` itself, and touches no other element.
  void put_(const Tensor& table, const Tensor& items) const;
};

class Op;

/// For `compile`: a sum into zeros as one that adds to its wide output, which is also its last input. Null for other
/// ops.
std::shared_ptr<const Op> scatter_into_target(const Op& op);

/// `index` as i64, with the size of its dim added to those that count from the end.
Tensor wrap_indices(const char* call, const Tensor& index, std::int64_t size);

/// A tensor operand, which must have the dtype of `x`, or a number as a 0-d tensor of that dtype beside `x`.
Tensor source_for(const char* call, const Tensor& x, const Operand& source);

}  // namespace ferry
