// Compiles the kernels of many launches at once, where each would otherwise compile its own when its turn came.
#pragma once

#include <memory>
#include <span>

#include "kernels/runtime/graph.h"

namespace ferry::kernels {

/// Rehearses the tasks, which runs nothing, and starts to compile the kernels that they lack. While the result lives,
/// the calling thread's launches take them from it. A task must not time anything, or wait for the GPU.
[[nodiscard]] std::shared_ptr<const void> compile_ahead(CudaStream& stream, std::span<GraphTask> tasks);

}  // namespace ferry::kernels
