// Tensor cores take channels in eights. cuDNN pads others itself, but its copies take twice as long as they need to.
#pragma once

#include "kernels/ops/convolution.h"

namespace ferry::kernels::cuda {

/// Has cuDNN convolve copies whose channels are padded with zeros. False unless that pays, and cuDNN takes them.
bool try_padded_channels(CudaStream& stream, const Convolution& convolution);

}  // namespace ferry::kernels::cuda
