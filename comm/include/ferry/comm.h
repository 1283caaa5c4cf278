#pragma once

#include <ferry/tensor.h>

#include <cstdint>
#include <vector>

namespace ferry::comm {

/// A copy of `x` on each device. Its backward is `reduce_add`.
std::vector<Tensor> broadcast(const Tensor& x, const std::vector<Device>& devices);

/// `x` cut along `dim` into one piece a device. The first pieces take the remainder; some may be empty.
std::vector<Tensor> scatter(const Tensor& x, const std::vector<Device>& devices, std::int64_t dim = 0);

/// The pieces joined along `dim` on `destination`.
Tensor gather(const std::vector<Tensor>& pieces, const Device& destination, std::int64_t dim = 0);

/// The sum of the parts on `destination`.
Tensor reduce_add(const std::vector<Tensor>& parts, const Device& destination);

}  // namespace ferry::comm
