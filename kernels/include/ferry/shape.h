#pragma once

#include <ferry/small_vector.h>

#include <cstdint>
#include <iosfwd>

namespace FERRY_PUBLIC ferry {

/// The size of each dim. An empty shape is a 0-d tensor's.
using Shape = SmallVector<std::int64_t, 5>;

/// The step along each dim, in elements.
using Strides = Shape;

std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace ferry
