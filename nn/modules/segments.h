// Runs of consecutive items whose bounds are on the device, so that no shape depends on them.
#pragma once

#include <ferry/ops.h>
#include <ferry/statistics.h>

namespace ferry {

/// The length of each run, from where each ends.
inline Tensor segment_lengths(const Tensor& ends) { return diff(pad(ends, {1, 0})); }

}  // namespace ferry
