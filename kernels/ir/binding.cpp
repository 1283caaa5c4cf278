#include "kernels/ir/binding.h"

#include <algorithm>

namespace ferry::kernels {

bool Binding::is_open(int64_t size) const {
  return size != 0 && std::ranges::any_of(sizes, [&](const auto& open) { return size % open.placeholder == 0; });
}

bool Binding::is_open(double number) const {
  return std::ranges::find(numbers, number, &Pair<double>::placeholder) != numbers.end();
}

bool Binding::is_open(const StridedAccess& access) const {
  const auto has_open = [&](const IndexMap::Dim& dim) { return is_open(dim.size) || is_open(dim.stride); };
  return is_open(access.offset) || std::ranges::any_of(access.index_map.dims(), has_open);
}

int64_t Binding::operator()(int64_t size) const {
  int64_t bound = 1;
  for (const auto [placeholder, value] : sizes) {
    for (; size != 0 && size % placeholder == 0; size /= placeholder) bound *= value;
  }
  return size * bound;
}

double Binding::operator()(double number) const {
  const auto open = std::ranges::find(numbers, number, &Pair<double>::placeholder);
  return open == numbers.end() ? number : open->value;
}

StridedAccess Binding::operator()(const StridedAccess& access) const {
  StridedAccess bound{access.block, access.dtype, (*this)(access.offset)};
  for (const auto [size, stride] : access.index_map.dims()) bound.index_map.then((*this)(size), (*this)(stride));
  return bound;
}

void Binding::apply(Fusion& fusion) const {
  const auto bind = [this](auto&... places) { ((places = (*this)(places)), ...); };
  bind(fusion.count, fusion.columns, fusion.chunks);
  for (Fusion::Value& value : fusion.values) {
    if (value.has_access()) bind(value.access);
    bind(value.instruction.constant, value.divisor);
  }
  for (Fusion::Store& store : fusion.stores) bind(store.access, store.divisor);
  if (!fusion.matmul) return;
  bind(fusion.matmul->terms);
  for (auto* matrix : {&fusion.matmul->left, &fusion.matmul->right, &fusion.matmul->bias})
    bind(matrix->offset, matrix->stride, matrix->term_stride);
}

}  // namespace ferry::kernels
