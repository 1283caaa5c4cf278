#include <ferry/comm.h>
#include <ferry/ops.h>

#include "engine/check.h"

namespace ferry::comm {

std::vector<Tensor> broadcast(const Tensor& x, const std::vector<Device>& devices) {
  std::vector<Tensor> copies;
  for (const Device& device : devices) copies.push_back(x.to(device));
  return copies;
}

std::vector<Tensor> scatter(const Tensor& x, const std::vector<Device>& devices, int64_t dim) {
  if (devices.empty()) fail("scatter", "the list of devices is empty; name at least one");
  const auto count = static_cast<int64_t>(devices.size());
  Shape sizes;
  for (int64_t i = 0; i < count; ++i) sizes.push_back(x.size(dim) / count + (i < x.size(dim) % count ? 1 : 0));
  std::vector<Tensor> pieces = split(x, sizes, dim);
  for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = pieces[i].to(devices[i]);
  return pieces;
}

Tensor gather(const std::vector<Tensor>& pieces, const Device& destination, int64_t dim) {
  std::vector<Tensor> moved;
  for (const Tensor& piece : pieces) moved.push_back(piece.to(destination));
  return cat(moved, dim);
}

Tensor reduce_add(const std::vector<Tensor>& parts, const Device& destination) {
  if (parts.empty()) fail("reduce_add", "the list is empty; pass at least one tensor");
  Tensor total = parts[0].to(destination);
  for (std::size_t i = 1; i < parts.size(); ++i) total = total + parts[i].to(destination);
  return total;
}

}  // namespace ferry::comm
