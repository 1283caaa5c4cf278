// An instruction as a matmul of two matrices, for the passes that fuse one.
#pragma once

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

struct MatmulOf {
  int64_t rows, columns;
  Fusion::MatmulOperands operands;
  StridedAccess result;  // row-major, and of the operands' dtype
};

/// Nothing unless it is one.
std::optional<MatmulOf> matmul_of(const Instruction& instruction);

}  // namespace ferry::compiler
