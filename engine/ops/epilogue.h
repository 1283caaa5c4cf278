// What a product's kernel can do to its result as it stores it.
#pragma once

#include "engine/formula.h"

namespace ferry {

const Formula& gelu_by_tanh();

/// An op like `op` with a second output, `math` of the first, in the same dtype and layout. Null unless `op` is a
/// product and its library knows `math`. It is only ever launched, and is not recorded.
OpPointer with_epilogue(const Op& op, const FormulaBody& math);

}  // namespace ferry
