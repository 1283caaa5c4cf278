// The generated kernels that are loaded. There is no end to how many a program can ask for, so unlike the written
// ones of launch.h they have owners, and are unloaded some time after the last has gone.
#pragma once

#include <memory>

#include "kernels/cuda/runtime/launch.h"

namespace ferry::kernels::cuda {

/// For launches on the device's compute stream, and for graphs that are launched there.
using OwnedKernel = std::shared_ptr<const Kernel>;

/// Null unless the device has the kernel of this source.
OwnedKernel find_module(Gpu& gpu, const std::string& source);
OwnedKernel load_module(Gpu& gpu, const std::string& source, const Cubin& cubin);

/// If many kernels have no owner, waits for the compute stream and unloads those that were asked for longest ago.
void unload_idle_modules(Gpu& gpu);

}  // namespace ferry::kernels::cuda
