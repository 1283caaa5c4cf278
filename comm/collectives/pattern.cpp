#include "comm/collectives/pattern.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ferry::comm {

bool Division::is_even() const {
  const auto like_first = [&](int64_t length) { return length == rows[0][0]; };
  return std::all_of(rows.begin(), rows.end(),
                     [&](const Shape& row) { return std::all_of(row.begin(), row.end(), like_first); });
}

std::string_view Pattern::name() const {
  if (cut && join) return "all_to_all";
  if (cut) return sources.count == 1 ? "scatter" : "reduce_scatter";
  if (join) return targets.count == 1 ? "gather" : "all_gather";
  if (sources.count > 1) return targets.count == 1 ? "reduce_add" : "all_reduce";
  return targets.count == 1 ? "send" : "broadcast";
}

Shape Pattern::piece_shape(int source, int target) const {
  Shape piece = shape;
  if (cut) piece[cut->dim] = cut->lengths(source)[target];
  if (join) piece[join->dim] = join->lengths(target)[source];
  return piece;
}

Shape Pattern::result_shape(int target) const {
  Shape result = piece_shape(0, target);
  if (join) result[join->dim] = std::accumulate(join->lengths(target).begin(), join->lengths(target).end(), int64_t{0});
  return result;
}

Pattern Pattern::transposed() const {
  Pattern other = *this;
  std::swap(other.sources, other.targets);
  std::swap(other.cut, other.join);
  return other;
}

Buffers pieces_of(const Buffer& whole, const std::optional<Division>& division, int index) {
  if (!division) return {whole};
  Buffers pieces;
  int64_t start = 0;
  for (const int64_t length : division->lengths(index)) {
    pieces.push_back(whole.slice(division->dim, std::exchange(start, start + length), length));
  }
  return pieces;
}

}  // namespace ferry::comm
