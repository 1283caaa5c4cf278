// Sorting and sampling. Sorts are stable, in either direction, and NaN counts as the largest value.
#pragma once

#include <ferry/random.h>
#include <ferry/tensor.h>

#include <cstdint>

namespace FERRY_PUBLIC ferry {

struct Sorted {
  Tensor values;   // differentiable
  Tensor indices;  // i64: where along the dim each value was
};

Sorted sort(const Tensor& x, std::int64_t dim = -1, bool descending = false);
Tensor argsort(const Tensor& x, std::int64_t dim = -1, bool descending = false);

/// The first `k` of a sort: the largest, falling, or else the smallest, rising.
Sorted topk(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool largest = true);

/// Draws i64 indices [..., num_samples] in proportion to `weights` [..., categories], which need not sum to 1. They
/// must be finite and not negative, and a row needs one above zero, or `num_samples` without replacement; on a GPU a
/// row that is not so throws at the next synchronisation. A generator's state gives the same draw on any device.
Tensor multinomial(const Tensor& weights, std::int64_t num_samples, bool replacement = false,
                   Generator& generator = default_generator());

}  // namespace ferry
