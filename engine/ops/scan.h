// The scan that other ops build on. The public ones are in <ferry/ops.h> and <ferry/statistics.h>.
#pragma once

#include <ferry/tensor.h>

#include <cstdint>

namespace ferry {

/// The row-major positions of the first `size` true elements, and zeros after the last.
Tensor true_positions(const char* call, const Tensor& mask, std::int64_t size);

}  // namespace ferry
