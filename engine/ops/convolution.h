// The primitives under <ferry/conv.h>, which checks their arguments. The tensors all have 4 dims, or all 5.
#pragma once

#include <ferry/tensor.h>

#include "kernels/ops/convolution.h"

namespace ferry {

using kernels::Sides;
using kernels::Taps;

/// From a number for each of 2 or 3 spatial dims.
Taps taps_along(const Shape& stride, const Shape& padding, const Shape& dilation, std::int64_t groups);

/// `call` is a string literal, and `output` the result's spatial shape.
Tensor convolution(const char* call, const Tensor& x, const Tensor& weight, const Taps& taps, const Shape& output);

/// The transpose of that map in `x`, which is also its data gradient.
Tensor transposed_convolution(const char* call, const Tensor& y, const Tensor& weight, const Taps& taps,
                              const Shape& output);

}  // namespace ferry
