// Convolutions over 1, 2 or 3 dims, by way of the engine's over 2 or 3.
#pragma once

#include <ferry/tensor.h>

#include <cstdint>

namespace ferry {

/// Each Shape has a number for each spatial dim.
struct ConvWindow {
  Shape stride, padding, dilation;
  std::int64_t groups;
  bool transposed;
};

/// The arguments have been checked, `x` has its batch dim, and `output` is the result's spatial shape.
Tensor convolve_spatial(const char* call, const Tensor& x, const Tensor& weight, const ConvWindow& window,
                        const Shape& output);

}  // namespace ferry
