// The primitive under `ctc_loss`, which checks its arguments.
#pragma once

#include <ferry/tensor.h>

namespace ferry {

/// Each sample's log-probability, summed over its alignments. `emissions` is a wide [steps, batch, states], `may_skip`
/// a bool [batch, states], and the others are i64 [batch, 1]: from 0 to `steps`, and 0 or more.
Tensor ctc_log_likelihood(const Tensor& emissions, const Tensor& may_skip, const Tensor& durations,
                          const Tensor& labels);

}  // namespace ferry
