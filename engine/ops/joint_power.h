#pragma once

#include "engine/op.h"

namespace ferry {

/// The sum of |x|^p over all elements of all `tensors`, or the largest |x| if `p` is infinite: 0-d, in the wide dtype.
/// The tensors are dense, not empty, and of one device and dtype. It has no gradient.
Tensor joint_power(Inputs tensors, double p);

}  // namespace ferry
