#pragma once

#include <ferry/tensor.h>

namespace ferry {

/// The rows of a 2-D `table` that the 1-D `index` names. Unlike index_select's, its gradient always repeats to the bit.
Tensor select_rows(const char* call, const Tensor& table, const Tensor& index);

}  // namespace ferry
