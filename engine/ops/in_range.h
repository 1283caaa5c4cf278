// Checks values that may be on a GPU, without waiting for it.
#pragma once

#include <ferry/tensor.h>

#include <cstdint>

namespace ferry {

/// A copy of the i64 `values`, each of which must be at least 0 and below `size`. One that is not is reported as a bad
/// index is: at once on the CPU, at the next synchronisation on a GPU. `complaint` is a string literal: the call's
/// name, or a whole message such as "call: the count is {}; the fix", where {} stands for the value.
Tensor in_range(const char* complaint, const Tensor& values, std::int64_t size);

}  // namespace ferry
