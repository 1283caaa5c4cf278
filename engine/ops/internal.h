// Ops that the engine and the layers above it use, and users do not.
#pragma once

#include <ferry/tensor.h>

#include <limits>

namespace ferry {

struct ReducedDims;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Undoes a broadcast from `shape`.
Tensor sum_to(const Tensor& x, const Shape& shape);

/// `norm`, as the dtype of `x` or its wide form.
Tensor norm_in(DType dtype, const Tensor& x, double p, const Dims& dims, bool keepdim);

/// The gradients of prod, and of min and max. `gradient` broadcasts over `x`.
Tensor prod_gradient(const Tensor& gradient, const Tensor& x, const ReducedDims& dims);
Tensor extreme_gradient(const Tensor& gradient, const Tensor& x, const Tensor& extreme, const ReducedDims& dims);

/// The rows of a 2-D `table` that the 1-D `index` names. Unlike index_select's, its gradient is always deterministic.
Tensor select_rows(const char* call, const Tensor& table, const Tensor& index);

/// `sort(list).values`, without finding the indices. A zero may lose its sign.
Tensor sorted_values(const char* call, const Tensor& list);

/// A view with dim `from` moved to `to`, and the others in their order.
Tensor move_dim(const Tensor& x, std::size_t from, std::size_t to);

/// The transpose of slicing: a tensor of `shape` whose slice at `starts` and `steps` is `x`, with `fill` elsewhere.
Tensor embed(const Tensor& x, const Shape& shape, const Shape& starts, const Shape& steps, Scalar fill = 0);

}  // namespace ferry
