// Matmuls that add to what their result's memory holds.
#pragma once

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// Whether the instruction is a matmul without a bias.
bool can_accumulate(const Instruction& instruction);

/// Makes it `total += product`. `total` has the result's layout, and its dtype or the wide form of that.
void accumulate_into(Instruction& matmul, const View& total);

}  // namespace ferry::compiler
