// How the blocks of device/fused/few_rows.cuh share a matmul.
#pragma once

#include <span>

#include "kernels/cuda/device/params/few_rows.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry::kernels::cuda {

struct FewRowsTiling {
  struct Problem {
    DType dtype;
    int64_t rows, terms;
    std::span<const int64_t> columns;  // of each epilogue
    bool along_terms, stages_left;
    bool has_long_prologue = false;  // which takes many registers
  };

  FewRowsTiling(const Problem& problem, const GpuDescription& gpu);

  LaunchConfig config() const;

  device::FewRowsTile tile;
  int resident = 2;  // the blocks of an SM that the registers must leave room for
  int64_t blocks = 0;
};

}  // namespace ferry::kernels::cuda
