// The host program's own kernel, which knows nothing of ferry.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

/// Queues y = x + sin(x)^2 for `count` elements. They may be the same array.
cudaError_t launch_snake(const double* x, double* y, std::int64_t count, cudaStream_t stream);
