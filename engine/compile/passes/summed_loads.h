// Recognises casts and plain adds among fusions.
#pragma once

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// What a fusion loads, if it stores only the sum of one or two tensors that lie in the result's order. A sum of one is
/// a copy or a cast. Nothing for any other instruction.
SmallVector<StridedAccess, 2> summed_loads(const Instruction& instruction);

}  // namespace ferry::compiler
