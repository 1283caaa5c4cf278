#pragma once

#include "kernels/runtime/backend.h"
#include "kernels/runtime/gpu_description.h"
#include "tests/support/testing.h"

namespace ferry::testing {

/// Skips the test unless the first GPU is sm_80 or later.
inline Device tensor_core_device() {
  const Device device = gpu_devices().front();
  if (!kernels::description_of(kernels::cuda_backend(device.index())).has_mma) SKIP("the GPU is older than sm_80");
  return device;
}

}  // namespace ferry::testing
