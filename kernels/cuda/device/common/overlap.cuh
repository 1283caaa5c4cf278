// Programmatic dependent launch. From sm_90 on, a kernel in a graph may start while the ones before it still run, and
// use that time to fetch what it will read. On older GPUs a kernel starts after them, and these calls do nothing.
#pragma once

#include "kernels/cuda/device/common/common.cuh"

namespace ferry::device {

/// The next kernel may start once every block of this one has called it.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A kernel that is launched early must call this before it writes, and before it reads what others may be writing.
/// It must not read that through `__ldg` or a `__restrict__` pointer: the compiler may move such loads above the wait.
inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Asks L2 for the sector that holds an element. That is safe while others write it.
inline void prefetch_element(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

}  // namespace ferry::device
