#include "engine/tensor/sharded.h"

#include <algorithm>
#include <functional>

namespace ferry {
namespace {

bool has_layout(const Tensor& x, const Layout& layout) {
  const Layout& own = impl(x).layout;
  return own.offset == layout.offset && own.shape == layout.shape && own.strides == layout.strides;
}

/// The split of a view that lies wholly on one rank of each line. Any dim could serve as the split one; a dim of size 1
/// is preferred, as it is most likely the one that was sliced.
std::optional<Split> held_by_one(const Layout& view, Split split, std::size_t holder) {
  if (view.shape.empty()) return std::nullopt;
  const int64_t* single = std::find(view.shape.begin(), view.shape.end(), 1);
  if (single != view.shape.end()) split.dim = single - view.shape.begin();
  split.repeats = 1;
  std::ranges::fill(split.lengths, 0);
  split.lengths[holder] = view.shape[split.dim];
  return split;
}

// Dims whose stride is a multiple of the period stay within a rank. Of the others, the one with the largest stride must
// be the split dim, and each of its entries must lie within one rank's range.
std::optional<Split> split_of(const Split& stripe, const Layout& view) {
  const int64_t period = stripe.period(), first = view.offset % period;
  std::optional<std::size_t> dim;
  int64_t span = 1;
  for (std::size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 1 || view.strides[d] % period == 0) continue;
    span += (view.shape[d] - 1) * view.strides[d];
    if (!dim || view.strides[d] > view.strides[*dim]) dim = d;
  }
  const int64_t stride = dim ? view.strides[*dim] : 1, size = dim ? view.shape[*dim] : 1;
  const int64_t entry_span = span - (size - 1) * stride;

  Split found{.axes = stripe.axes, .dim = dim.value_or(0), .yields = stripe.yields};
  if (first + span > period) {
    const auto uneven = [stride](int64_t width) { return width % stride != 0; };
    if (first + entry_span > stride || std::ranges::any_of(stripe.lengths, uneven)) return std::nullopt;
    if (size * stride % period != 0) return std::nullopt;
    found.repeats = size * stride / period;
  }
  const int64_t entries = size / found.repeats;
  int64_t end = 0, counted = 0;
  for (const int64_t width : stripe.lengths) {
    end += width;
    const int64_t begun = std::clamp<int64_t>(kernels::ceil_div(end - first, stride), 0, entries);
    if (begun > 0 && first + (begun - 1) * stride + entry_span > end) return std::nullopt;
    found.lengths.push_back(begun - std::exchange(counted, begun));
  }
  const int64_t* holder = std::find(found.lengths.begin(), found.lengths.end(), entries);
  return holder == found.lengths.end() ? found : held_by_one(view, found, holder - found.lengths.begin());
}

// Each stripe in turn takes the other ranks' ranges out of the storage.
Layout local_layout(const Shards& shards, const Layout& view, const Distribution& found, const Grid& grid, int rank) {
  Layout local{found.piece_shape(view.shape, grid, rank), view.strides, view.offset};
  if (kernels::numel(local.shape) == 0) return Layout::row_major(local.shape);
  for (const Split& split : found.splits) {
    local.offset += split.start(grid.index(rank, split.axes)) * view.strides[split.dim];
  }
  for (const Split& stripe : shards.stripes) {
    const int index = grid.index(rank, stripe.axes);
    const int64_t period = stripe.period(), width = stripe.lengths[index];
    for (int64_t& stride : local.strides) {
      if (stride % period == 0) stride = stride / period * width;
    }
    local.offset = local.offset / period * width + local.offset % period - stripe.start(index);
  }
  return local;
}

std::optional<Distribution> find_distribution(const Tensor& x) {
  const Shards& shards = Shards::of(x);
  if (!shards.distribution.is_split() || has_layout(x, shards.whole)) return shards.distribution;
  Distribution found{.partial = shards.distribution.partial};
  for (std::size_t i = 0; i < shards.stripes.size() && x.numel() > 0; ++i) {
    std::optional<Split> split = split_of(shards.stripes[i], impl(x).layout);
    if (!split || !found.admits(*split)) return std::nullopt;
    found = found.with(std::move(*split));
  }
  return found;
}

}  // namespace

std::size_t DeviceMesh::first_replica(std::size_t i, AxisSet varying) const {
  if (!shares_devices) return i;
  const int place = grid.index(ranks[i], varying);
  std::size_t first = 0;
  while (devices[first] != devices[i] || grid.index(ranks[first], varying) != place) ++first;
  return first;
}

std::string DeviceMesh::along(AxisSet axes) const {
  std::string text;
  for (std::size_t axis = 0; axis < axis_names.size(); ++axis) {
    if ((axes >> axis & 1U) != 0) text += concat(text.empty() ? " along " : " and ", axis_names[axis]);
  }
  return text;
}

DType DeviceMesh::piece_dtype(DType dtype, const Distribution& distribution) const {
  return distribution.is_partial() && is_floating(dtype) && !rounds_terms ? kernels::wide(dtype) : dtype;
}

Shards::Shards(const DeviceMesh& mesh, Layout whole, DType dtype)
    : Storage(backend_of(mesh.devices.empty() ? cpu() : mesh.devices.front()),
              kernels::numel(whole.shape) * itemsize(dtype), Backing::later),
      mesh(mesh),
      whole(std::move(whole)) {}

void Shards::hold(const Distribution& given, Tensors held) {
  for (const Tensor& piece : pieces) impl(piece).storage->retire();
  distribution = given;
  gathered = nullptr;
  pieces = mesh.make_pieces(given.varying_axes(), [&](std::size_t i) { return std::move(held[i]); });
  stripes = distribution.splits;
  for (Split& stripe : stripes) {
    // The stride of a dim of size 1 is never used, so it may be anything.
    const int64_t stride = whole.shape[stripe.dim] == 1 ? kernels::numel(whole.shape) : whole.strides[stripe.dim];
    for (int64_t& length : stripe.lengths) length *= stride;
  }
  std::ranges::stable_sort(stripes, std::greater(), &Split::period);
}

Shards::Version::Version(const Tensor& x)
    : storage_(impl(x).storage), version_(impl(x).storage->version()), generation_(impl(x).storage->generation()) {}

std::shared_ptr<Storage> Shards::Version::current() const {
  std::shared_ptr<Storage> storage = storage_.lock();
  return storage != nullptr && storage->version() == version_ && storage->generation() == generation_ ? storage
                                                                                                      : nullptr;
}

std::shared_ptr<Storage> Shards::Cast::source_of(const Tensor& x) const {
  return has_layout(x, Shards::of(x).whole) && impl(x).storage->version() == 0 ? source.current() : nullptr;
}

Tensor Shards::view(std::size_t piece, Layout layout) const {
  layout.offset += impl(pieces[piece]).layout.offset;
  return has_layout(pieces[piece], layout) ? pieces[piece] : alias(pieces[piece], std::move(layout));
}

Tensor declare(Layout layout, DType dtype, const Device& device) {
  const DeviceMesh& mesh = *DeviceMesh::of(device);
  auto shards = std::make_shared<Shards>(mesh, layout, dtype);
  return detail::TensorImpl::make(std::move(shards), std::move(layout), dtype, mesh.device());
}

Tensor allocate(Layout layout, DType dtype, const Device& device, const Distribution& distribution) {
  const DeviceMesh& mesh = *DeviceMesh::of(device);
  Tensors pieces = mesh.make_pieces(distribution.varying_axes(), [&](std::size_t i) {
    return allocate(distribution.piece_layout(layout, mesh.grid, mesh.ranks[i]), mesh.piece_dtype(dtype, distribution),
                    mesh.devices[i]);
  });
  return assemble(std::move(layout), device, distribution, std::move(pieces), dtype);
}

Tensor assemble(Layout layout, const Device& device, const Distribution& distribution, Tensors pieces,
                std::optional<DType> dtype) {
  const DeviceMesh& mesh = *DeviceMesh::of(device);
  const DType own = dtype ? *dtype : pieces.front().dtype(), held = mesh.piece_dtype(own, distribution);
  pieces = mesh.make_pieces(distribution.varying_axes(), [&](std::size_t i) {
    return with_layout(pieces[i].detach().to(held), distribution.piece_layout(layout, mesh.grid, mesh.ranks[i]));
  });
  Tensor whole = declare(std::move(layout), own, device);
  Shards::of(whole).hold(distribution, std::move(pieces));
  return whole;
}

std::optional<Located> locate(const Tensor& x) {
  const Shards& shards = Shards::of(x);
  if (has_layout(x, shards.whole)) return Located{shards.distribution, shards.pieces};
  const std::optional<Distribution> found = find_distribution(x);
  if (!found) return std::nullopt;
  const DeviceMesh& mesh = shards.mesh;
  const Layout& view = impl(x).layout;
  return Located{*found, mesh.make_pieces(found->varying_axes(), [&](std::size_t i) {
                   return shards.view(
                       i, found->is_split() ? local_layout(shards, view, *found, mesh.grid, mesh.ranks[i]) : view);
                 })};
}

Tensor memory_of(const Tensor& x) { return alias(x, Shards::of(x).whole); }

Distribution distribution_of(const Tensor& x) {
  return mesh_of(x) == nullptr ? Distribution() : find_distribution(x).value_or(Distribution());
}

bool is_split_along(const Tensor& x, int64_t dim) {
  return distribution_of(x).splits_dim(dim < 0 ? dim + x.dim() : dim);
}

Tensors pieces_of(const Tensor& x) {
  ++tensor_uses;  // a compiled step reaches its arguments in no other way
  const DeviceMesh* mesh = mesh_of(x);
  return mesh == nullptr ? Tensors{x} : mesh->pieces_as(x, distribution_of(x));
}

std::vector<Device> members_of(const Device& device) {
  const DeviceMesh* mesh = DeviceMesh::of(device);
  return mesh == nullptr ? std::vector{device} : mesh->devices;
}

bool is_modelled(const Tensor& x) {
  if (mesh_of(x) == nullptr) return impl(x).storage->backend().is_modelled();
  return std::ranges::any_of(Shards::of(x).pieces, is_modelled);
}

Tensor placed_like(const Tensor& x, const Tensor& model) {
  const DeviceMesh* mesh = mesh_of(model);
  if (mesh == nullptr) return x.to(model.device());
  const Distribution wanted = distribution_of(model).reduced();
  if (x.device() == model.device() && distribution_of(x) == wanted) return x;
  return mesh->transfer(x, model.device(), wanted);
}

}  // namespace ferry
