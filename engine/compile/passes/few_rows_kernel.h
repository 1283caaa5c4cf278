// Builds a kernels::FewRowsFusion from the instructions that it replaces.
#pragma once

#include <functional>

#include "engine/compile/ir/program.h"
#include "kernels/ir/few_rows.h"

namespace ferry::compiler {

class FewRowsKernel {
 public:
  /// Nothing unless the instruction is a matmul of few rows.
  static std::optional<FewRowsKernel> of(const Instruction& instruction);

  int left_block() const { return left_.block; }

  /// Whether an epilogue stores into the block.
  bool stores(int block) const;

  // Each takes in an instruction, if one kernel can then run all. After false, this object is of no more use.
  bool add_matmul(const Instruction& instruction);    // with the same left operand
  bool add_reader(const Instruction& instruction);    // of what the epilogues store
  bool add_prologue(const Instruction& instruction);  // which writes the left operand

  /// The instruction, without the stores that no other reads.
  Instruction finish(const Program& program, const std::function<bool(int)>& is_unread,
                     const std::function<bool(int)>& is_constant) &&;

 private:
  bool add_epilogue(Fusion epilogue);
  bool add_put(const Instruction& instruction);

  kernels::FewRowsFusion fusion_;
  StridedAccess left_;
  std::vector<StridedAccess> results_;  // of each product
};

/// Whether most of its matmuls have few rows. Other steps gain little by these kernels, which are made for one shape.
bool multiplies_few_rows(const Program& program);

}  // namespace ferry::compiler
