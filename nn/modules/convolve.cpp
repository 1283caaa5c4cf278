// A sequence is an image of one row.
#include "nn/modules/convolve.h"

#include <ferry/ops.h>

#include "engine/ops/convolution.h"

namespace ferry {

Tensor convolve_spatial(const char* call, const Tensor& x, const Tensor& weight, const ConvWindow& window,
                        const Shape& output) {
  if (output.size() == 1) {
    const ConvWindow of_row{
        {1, window.stride[0]}, {0, window.padding[0]}, {1, window.dilation[0]}, window.groups, window.transposed};
    return squeeze(convolve_spatial(call, unsqueeze(x, 2), unsqueeze(weight, 2), of_row, {1, output[0]}), 2);
  }
  const Taps taps = taps_along(window.stride, window.padding, window.dilation, window.groups);
  return (window.transposed ? transposed_convolution : convolution)(call, x, weight, taps, output);
}

}  // namespace ferry
