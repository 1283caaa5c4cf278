#include "kernels/ir/strided_access.h"

#include <algorithm>
#include <vector>

#include "kernels/ir/binding.h"

namespace ferry::kernels {
namespace {

/// The range that an access's offsets lie in, modulo `period`. It may run past the period.
std::pair<int64_t, int64_t> range_modulo(const StridedAccess& access, int64_t period) {
  const int64_t first = access.offset % period;
  int64_t last = first;
  for (const IndexMap::Dim& dim : access.index_map.dims()) last += (dim.size - 1) * (dim.stride % period);
  return {first, last};
}

bool ranges_may_meet(const StridedAccess& a, const StridedAccess& b) {
  if (a.offset >= b.offset + b.index_map.extent() || b.offset >= a.offset + a.index_map.extent()) return false;
  return std::none_of(a.index_map.dims().begin(), a.index_map.dims().end(), [&](const IndexMap::Dim& dim) {
    if (dim.stride == 0) return false;
    const auto [a_first, a_last] = range_modulo(a, dim.stride);
    const auto [b_first, b_last] = range_modulo(b, dim.stride);
    return std::max(a_last, b_last) < dim.stride && (a_last < b_first || b_last < a_first);
  });
}

}  // namespace

IndexMap& IndexMap::then(int64_t size, int64_t stride) {
  if (size == 1) return *this;
  if (!dims_.empty() && stride == dims_.back().size * dims_.back().stride) {
    dims_.back().size *= size;
  } else {
    dims_.push_back({size, stride});
  }
  return *this;
}

IndexMap& IndexMap::then(const IndexMap& outer) {
  for (const Dim& dim : outer.dims_) then(dim.size, dim.stride);
  return *this;
}

int64_t IndexMap::distinct() const {
  int64_t count = 1;
  for (const Dim& dim : dims_) count *= dim.stride == 0 ? 1 : dim.size;
  return count;
}

int64_t IndexMap::extent() const {
  int64_t last = 0;
  for (const Dim& dim : dims_) last += (dim.size - 1) * dim.stride;
  return last + 1;
}

std::pair<IndexMap, IndexMap> IndexMap::cut(int64_t count) const {
  IndexMap inner, outer;
  for (const Dim& dim : dims_) {
    const int64_t taken = std::min(dim.size, count);
    inner.then(taken, dim.stride);
    outer.then(dim.size / taken, dim.stride * taken);
    count /= taken;
  }
  return {inner, outer};
}

Strides IndexMap::strides_in(const Shape& sizes) const {
  Strides strides;
  IndexMap rest = *this;
  for (const int64_t size : sizes) {
    strides.push_back(rest.dims_.front().stride);
    rest = rest.cut(size).second;
  }
  return strides;
}

std::optional<Shape> common_sizes(std::span<const IndexMap* const> index_maps, int64_t cut) {
  std::vector<int64_t> ends{cut};
  for (const IndexMap* index_map : index_maps) {
    int64_t end = 1;
    for (const IndexMap::Dim& dim : index_map->dims()) ends.push_back(end *= dim.size);
  }
  std::sort(ends.begin(), ends.end());
  Shape sizes;
  int64_t done = 1;
  for (const int64_t end : ends) {
    if (end % done != 0) return std::nullopt;
    if (end > done) sizes.push_back(end / std::exchange(done, end));
  }
  return sizes;
}

bool may_overlap(const StridedAccess& a, const StridedAccess& b) {
  if (a.block != b.block) return false;
  if (a.dtype != b.dtype || ranges_may_meet(a, b)) return true;
  if (found_disjoint != nullptr) found_disjoint->emplace_back(a, b);
  return false;
}

}  // namespace ferry::kernels
