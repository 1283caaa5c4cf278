// Every collective is one pattern. Each source sends each target a piece: its whole tensor, or a slice of it. Each
// target concatenates its pieces along a dim, or reduces them. Swapping the sides gives the transpose, which is the
// derivative.
//
//   sources -> targets   whole, reduced  cut              joined       cut and joined
//   one -> all           broadcast       scatter
//   all -> one           reduce_add                       gather
//   all -> all           all_reduce      reduce_scatter   all_gather   all_to_all
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "engine/tensor/distribution.h"
#include "kernels/ops/map.h"

namespace ferry::comm {

using kernels::Buffer;
using kernels::ReduceOp;
using std::int64_t;
using Buffers = SmallVector<Buffer, 8>;

/// Consecutive ranks of a group.
struct Ranks {
  int first = 0, count = 1;

  bool has(int rank) const { return rank >= first && rank - first < count; }
};

/// How the tensors of one side are divided among the ranks of the other.
struct Division {
  std::size_t dim = 0;
  std::vector<Shape> rows;  // the pieces' lengths, for each rank of this side; a single row serves them all

  const Shape& lengths(int index) const { return rows[rows.size() == 1 ? 0 : index]; }
  bool is_even() const;
};

/// Its functions number sources and targets from 0, each within its own side.
struct Pattern {
  Ranks sources = {}, targets = {};
  DType dtype = f32;
  Shape shape = {};  // of a piece, except in the dims that are cut or joined
  std::optional<Division> cut = {}, join = {};
  ReduceOp reduce = ReduceOp::sum;
  int divisor = 1;
  bool exact = false;  // whether the reduction must follow rank order

  /// The dtype of the results, where sums of wide terms are rounded as they arrive. Such a pattern is never recorded.
  std::optional<DType> rounded = {};

  /// Whether logical ranks on one device get one tensor for their equal results. Such a pattern has all ranks
  /// as its targets, and is never recorded.
  bool shares_results = false;

  /// Whether each source holds the sum of its whole subtree of logical ranks already (comm/groups/sum_tree.h). Such a
  /// pattern is never recorded.
  bool presummed = false;

  DType result_dtype() const { return rounded.value_or(dtype); }
  bool reduces() const { return !join && sources.count > 1; }
  std::string_view name() const;
  Shape piece_shape(int source, int target) const;
  Shape result_shape(int target) const;
  Pattern transposed() const;
};

/// The views that `division` makes of the tensor of rank `index`; without one, just `whole`.
Buffers pieces_of(const Buffer& whole, const std::optional<Division>& division, int index);

}  // namespace ferry::comm
