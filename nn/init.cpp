#include "nn/init.h"

#include <ferry/ops.h>
#include <ferry/random.h>

#include <cmath>

namespace ferry::nn {

Tensor uniform_parameter(const Shape& shape, std::int64_t fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  const Tensor values = rand(shape);
  return values.copy_(values * (2 * bound) - bound).requires_grad_();
}

}  // namespace ferry::nn
