// One norm over many tensors, as gradient clipping needs.
#pragma once

#include "engine/dispatch/op.h"

namespace ferry {

/// Over all elements of all `tensors`, the sum of |x|^p in f64 if `p` is 1 or 2, or the largest |x| in the wide dtype
/// if it is infinite. The tensors are dense, not empty, and of one device and dtype. The result is 0-d, and has no
/// gradient.
Tensor global_norm_power(Inputs tensors, double p);

/// The same for `p` = 2, for `compile`: formulas first reduce each large tensor to the norms of its rows, and fuse with
/// the kernel that makes it.
Tensor sum_of_squares_by_rows(Inputs tensors);

/// The result's dtype, for tensors of `dtype`.
DType global_norm_power_dtype(DType dtype, double p);

}  // namespace ferry
