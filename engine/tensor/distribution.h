// How the values of a tensor lie on a mesh. Along each axis of the mesh a tensor is split, partial or replicated.
// This is arithmetic on shapes alone: sharded.h ties it to memory.
#pragma once

#include <cstdint>

#include "engine/dispatch/attributes.h"
#include "engine/tensor/tensor_impl.h"

namespace ferry {

/// Some axes of a mesh: bit `a` stands for axis `a`. Together they act as one axis, in row-major order.
using AxisSet = std::uint32_t;

/// The shape of a mesh, which its ranks fill in row-major order. A *line* along some axes is a set of ranks that differ
/// only in those axes.
struct Grid {
  Shape sizes;

  /// The axes with more than one rank. Only those appear in a distribution.
  AxisSet axes() const;

  /// How many ranks a line has, and the place of `rank` in its line.
  int count(AxisSet along) const;
  int index(int rank, AxisSet along) const;

  /// The rank at `index` in the line of `rank`.
  int neighbour(int rank, AxisSet along, int index) const;
};

/// `length` in `count` pieces, of which the first take the remainder.
Shape even_lengths(int64_t length, int64_t count);

/// One dim of a tensor, divided among the ranks of each line along some axes.
struct Split {
  AxisSet axes = 0;
  std::size_t dim = 0;
  Shape lengths = {};   // of the range of each rank of a line
  int64_t repeats = 1;  // how often that pattern of ranges repeats: above 1 if a reshape merged outer dims into it
  bool yields = false;  // split only to save memory, so an op's other inputs decide its sharding

  /// The most even split. It takes the `even_lengths` along each axis in turn.
  static Split even(const Grid& grid, AxisSet axes, const Shape& shape, std::size_t dim);

  /// Where the first range of a line's rank begins, and where the pattern begins again.
  int64_t start(int index) const;
  int64_t period() const { return start(static_cast<int>(lengths.size())); }

  /// The part of `size` entries that falls to a line's rank.
  int64_t share(int64_t size, int index) const;

  /// Whether each range holds whole patterns of `inner`.
  bool encloses(const Split& inner) const;

  /// Whether each rank holds the same elements under both.
  bool operator==(const Split& other) const {
    return axes == other.axes && dim == other.dim && repeats == other.repeats && lengths == other.lengths;
  }
};

/// A tensor is replicated along the axes that are named neither in a split nor as partial. Two splits share a dim only
/// if one encloses the other, as when [batch, length] is flattened with both dims split.
struct Distribution {
  std::vector<Split> splits = {};  // ordered by their axes
  AxisSet partial = 0;

  bool is_split() const { return !splits.empty(); }
  bool is_partial() const { return partial != 0; }
  bool is_replicated() const { return !is_split() && !is_partial(); }

  AxisSet split_axes() const;

  /// The axes along which the ranks hold different values.
  AxisSet varying_axes() const { return split_axes() | partial; }

  /// The first split that has one of `axes`, or null.
  const Split* split_on(AxisSet axes) const;
  bool splits_dim(std::size_t dim) const;

  /// Whether exactly `axes` make a split that yields, does not repeat and has its dim to itself, as `fully_shard`'s do.
  bool has_lone_yielding_split(AxisSet axes) const;

  /// Whether `split` can be added: its axes split nothing yet, and it nests with the other splits of its dim.
  bool admits(const Split& split) const;

  /// With a split that it admits, whose axes are then no longer partial. One without axes changes nothing.
  Distribution with(Split split) const;

  /// Replicated along `axes`, and along the other axes of the splits that have one of them.
  Distribution without(AxisSet axes) const;

  /// The same splits, and nothing partial.
  Distribution reduced() const { return {splits}; }

  /// What `split` divides in the line of `rank`, once the other splits have taken their shares.
  Split in_line(const Split& split, const Grid& grid, int rank) const;

  Shape piece_shape(Shape whole, const Grid& grid, int rank) const;

  /// The index of the first element of a rank's piece. Unless a split repeats, the piece is the box that starts there.
  Shape piece_start(std::size_t dims, const Grid& grid, int rank) const;

  /// The dense layout of a rank's piece, with its dims in the memory order of `whole`.
  Layout piece_layout(const Layout& whole, const Grid& grid, int rank) const;

  Attributes attributes() const;

  bool operator==(const Distribution&) const = default;
};

}  // namespace ferry
