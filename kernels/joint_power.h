#pragma once

#include <span>

#include "kernels/map.h"

namespace ferry::kernels {

/// Folds many dense buffers of one dtype into the 0-d `out`, of its wide dtype: the sum of their squares for
/// Fold::sum, or the largest magnitude for Fold::max. The order is fixed, so results repeat to the bit.
void joint_power(CudaStream& stream, std::span<const Buffer> buffers, Fold fold, const Buffer& out);

}  // namespace ferry::kernels
