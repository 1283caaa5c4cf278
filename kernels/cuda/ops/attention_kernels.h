// The GPU's implementations of attention. attention.cpp lists them in the order of preference.
#pragma once

#include <string>

#include "kernels/ops/attention.h"

namespace ferry::kernels::cuda {

struct AttentionKernel {
  const char* name;

  /// Why it does not take the problem; empty if it does. It looks at no address, and starts with
  /// `Attention::feature_beyond`.
  std::string (*refusal)(CudaStream& stream, const Attention& problem);

  void (*run)(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses);
};

/// device/ops/attention.cuh, with Hopper's wgmma and with the mma.sync of sm_80 and later. They take every feature, and
/// the second takes all that the first does.
extern const AttentionKernel kWgmmaAttention, kMmaAttention;

/// device/ops/few_queries.cuh
extern const AttentionKernel kFewQueriesAttention;

}  // namespace ferry::kernels::cuda
