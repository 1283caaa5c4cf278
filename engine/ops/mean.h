// A mean whose sum cannot overflow: each term, and the divisor, is multiplied by `mean_scale`.
#pragma once

#include <cmath>

#include "engine/formula/formula.h"

namespace ferry {

/// The largest power of two below 1 / `count`. Scaling by it is exact, unless a term becomes subnormal. The scaled
/// divisor is never 1, which would trace as a plain sum, so a count that is a power of two shares the others' kernels.
inline double mean_scale(double count) { return count > 1 ? std::ldexp(1.0, -std::ilogb(count) - 1) : 1; }

/// The formula value * scale.
inline const Formula& scaled_term() {
  static const Formula formula("mean", Result::floating, [](Expr value, Expr scale) { return value * scale; });
  return formula;
}

}  // namespace ferry
