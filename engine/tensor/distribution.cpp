#include "engine/tensor/distribution.h"

#include <algorithm>
#include <numeric>

namespace ferry {
namespace {

bool has_axis(AxisSet axes, std::size_t axis) { return (axes >> axis & 1U) != 0; }

}  // namespace

AxisSet Grid::axes() const {
  AxisSet found = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) found |= sizes[axis] > 1 ? AxisSet{1} << axis : 0;
  return found;
}

int Grid::count(AxisSet along) const {
  int64_t ranks = 1;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) ranks *= has_axis(along, axis) ? sizes[axis] : 1;
  return static_cast<int>(ranks);
}

int Grid::index(int rank, AxisSet along) const {
  int64_t found = 0, step = 1, rest = rank;
  for (std::size_t axis = sizes.size(); axis-- > 0; rest /= sizes[axis]) {
    if (!has_axis(along, axis)) continue;
    found += rest % sizes[axis] * step;
    step *= sizes[axis];
  }
  return static_cast<int>(found);
}

int Grid::neighbour(int rank, AxisSet along, int index) const {
  int64_t found = 0, step = 1, rest = rank, place = index;
  for (std::size_t axis = sizes.size(); axis-- > 0; rest /= sizes[axis], step *= sizes[axis]) {
    const bool moves = has_axis(along, axis);
    found += (moves ? place : rest) % sizes[axis] * step;
    if (moves) place /= sizes[axis];
  }
  return static_cast<int>(found);
}

Shape even_lengths(int64_t length, int64_t count) {
  Shape lengths;
  for (int64_t i = 0; i < count; ++i) lengths.push_back(length / count + (i < length % count ? 1 : 0));
  return lengths;
}

Split Split::even(const Grid& grid, AxisSet axes, const Shape& shape, std::size_t dim) {
  Shape lengths{shape[dim]};
  for (std::size_t axis = 0; axis < grid.sizes.size(); ++axis) {
    if (!has_axis(axes, axis)) continue;
    for (const int64_t length : std::exchange(lengths, {})) {
      for (const int64_t share : even_lengths(length, grid.sizes[axis])) lengths.push_back(share);
    }
  }
  return {axes & grid.axes(), dim, std::move(lengths)};
}

int64_t Split::start(int index) const { return std::accumulate(lengths.begin(), lengths.begin() + index, int64_t{0}); }

int64_t Split::share(int64_t size, int index) const {
  const int64_t whole = period();
  if (size == 0 || whole == 0) return 0;
  const int64_t common = std::gcd(size, whole);  // so that nothing overflows
  return size / common * (lengths[index] / (whole / common));
}

bool Split::encloses(const Split& inner) const {
  const int64_t pattern = inner.period();
  return pattern == 0 || std::ranges::all_of(lengths, [pattern](int64_t length) { return length % pattern == 0; });
}

AxisSet Distribution::split_axes() const {
  AxisSet axes = 0;
  for (const Split& split : splits) axes |= split.axes;
  return axes;
}

const Split* Distribution::split_on(AxisSet axes) const {
  const auto found = std::ranges::find_if(splits, [axes](const Split& split) { return (split.axes & axes) != 0; });
  return found == splits.end() ? nullptr : &*found;
}

bool Distribution::splits_dim(std::size_t dim) const { return std::ranges::count(splits, dim, &Split::dim) > 0; }

bool Distribution::has_lone_yielding_split(AxisSet axes) const {
  const Split* split = split_on(axes);
  return split != nullptr && split->axes == axes && split->yields && split->repeats == 1 &&
         std::ranges::count(splits, split->dim, &Split::dim) == 1;
}

bool Distribution::admits(const Split& split) const {
  return std::ranges::all_of(splits, [&](const Split& other) {
    return (other.axes & split.axes) == 0 && (other.dim != split.dim || other.encloses(split) || split.encloses(other));
  });
}

Distribution Distribution::with(Split split) const {
  Distribution result = *this;
  if (split.axes == 0) return result;
  result.partial &= ~split.axes;
  const auto place = std::ranges::upper_bound(result.splits, split.axes, {}, &Split::axes);
  result.splits.insert(place, std::move(split));
  return result;
}

Distribution Distribution::without(AxisSet axes) const {
  Distribution result{splits, partial & ~axes};
  std::erase_if(result.splits, [axes](const Split& split) { return (split.axes & axes) != 0; });
  return result;
}

Split Distribution::in_line(const Split& split, const Grid& grid, int rank) const {
  Split seen = split;
  for (const Split& other : splits) {
    if (other.axes == split.axes || other.dim != split.dim) continue;
    const int index = grid.index(rank, other.axes);
    if (other.encloses(split)) {
      seen.repeats = other.share(seen.repeats, index);
    } else {
      for (int64_t& length : seen.lengths) length = other.share(length, index);
    }
  }
  return seen;
}

Shape Distribution::piece_shape(Shape whole, const Grid& grid, int rank) const {
  for (const Split& split : splits) whole[split.dim] = split.share(whole[split.dim], grid.index(rank, split.axes));
  return whole;
}

Shape Distribution::piece_start(std::size_t dims, const Grid& grid, int rank) const {
  Shape start(dims, 0);
  for (const Split& split : splits) start[split.dim] += split.start(grid.index(rank, split.axes));
  return start;
}

Layout Distribution::piece_layout(const Layout& whole, const Grid& grid, int rank) const {
  Layout piece = whole.packed();
  if (!is_split()) return piece;
  piece.shape = piece_shape(std::move(piece.shape), grid, rank);
  return piece.packed();
}

Attributes Distribution::attributes() const {
  Attributes all{{"partial", partial}};
  for (const Split& split : splits) {
    all =
        std::move(all) +
        Attributes{{"split", split.dim}, {"axes", split.axes}, {"lengths", split.lengths}, {"repeats", split.repeats}};
  }
  return all;
}

}  // namespace ferry
