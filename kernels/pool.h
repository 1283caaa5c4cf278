// Pooling and interpolation over planes. Each element that a kernel writes gathers its own terms, backward as well, so
// results repeat to the bit. No buffer is empty.
#pragma once

#include <cstdint>

#include "kernels/backend.h"
#include "kernels/buffer.h"
#include "kernels/window.h"

namespace ferry::kernels {

using scalar::Axis;
using scalar::Planes;
using scalar::Window;

struct Pooling {
  Window window;
  Planes planes;
  DType dtype;
  const void* from;
  void* to;
};

/// Each output is the weighted sum of its window. If `transposed`, it goes from the outputs to the inputs.
void resample(CpuStream& stream, const Pooling& pooling, bool transposed);
void resample(CudaStream& stream, const Pooling& pooling, bool transposed);

/// Each output is the maximum of its window. `winners`, laid out as the outputs, gets row * width + column of each.
void pool_max(CpuStream& stream, const Pooling& pooling, std::int32_t* winners);
void pool_max(CudaStream& stream, const Pooling& pooling, std::int32_t* winners);

/// From the outputs to the inputs: each gets the sum of the outputs that it won.
void unpool_max(CpuStream& stream, const Pooling& pooling, const std::int32_t* winners);
void unpool_max(CudaStream& stream, const Pooling& pooling, const std::int32_t* winners);

}  // namespace ferry::kernels
