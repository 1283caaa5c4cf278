// What launches need to know of `compile_ahead` (kernels/runtime/compile_ahead.h).
#pragma once

#include <optional>

#include "kernels/cuda/runtime/compiler.h"

namespace ferry::kernels::cuda {

/// Whether the calling thread's launches only say which kernels they need.
bool is_rehearsing();

/// The kernel, which may have been compiled ahead. In a rehearsal there is none yet.
std::optional<Cubin> cubin_of(const KernelSource& source, int architecture);

}  // namespace ferry::kernels::cuda
