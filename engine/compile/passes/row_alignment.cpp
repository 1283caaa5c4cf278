// A GPU's quick matmuls need rows that start on 16 bytes. A temporary whose rows do not, such as the logits over 50,257
// words, gets a gap after each row. That costs nothing, where the matmul would otherwise work on padded copies.
#include <algorithm>

#include "engine/compile/passes/passes.h"
#include "engine/compile/passes/row_moves.h"

namespace ferry::compiler {
namespace {

bool is_large_matmul(const Instruction& instruction) {
  constexpr int64_t kShortestSide = 32;  // below it, other kernels than cuBLASLt's run
  const auto is_large = [](const View& view) {
    return std::min(view.layout.shape.back(), view.layout.shape.end()[-2]) >= kShortestSide;
  };
  return instruction.op != nullptr && instruction.op->kind() == "matmul" && instruction.device.is_cuda() &&
         is_large(instruction.inputs[0]) && is_large(instruction.inputs[1]) &&
         kernels::numel(instruction.outputs[0].layout.shape) >= 16 * kernels::kTinyFusion;
}

void align_rows_of(Program& program, const Uses& uses, const View& matrix) {
  constexpr int64_t kAligned = 8, kCacheLine = 64, kLongRow = 2048;
  const auto [step, row] = std::minmax(matrix.layout.strides.back(), matrix.layout.strides.end()[-2]);
  const bool has_moved = matrix.block >= std::ssize(uses.users);
  if (has_moved || (matrix.dtype != bf16 && matrix.dtype != f16) || step != 1 || row % kAligned == 0) return;
  const int64_t unit = row < kLongRow ? kAligned : kCacheLine;
  const RowMove move{static_cast<int>(program.blocks.size()), row, kernels::ceil_div(row, unit) * unit};
  const auto may_mind_gaps = [&](int user) {  // which move what was aligned, and bar the kernels for small matmuls
    const Instruction& other = program.instructions[user];
    return other.op != nullptr && other.op->op_class() != OpClass::movement && !is_large_matmul(other);
  };
  RowMoves moves(program, uses);
  if (program.open.is_open(move.from) || program.open.is_open(move.to) ||
      std::ranges::any_of(uses.users[matrix.block], may_mind_gaps) || !moves.add(matrix, move)) {
    return;
  }
  const Block old = program.blocks[matrix.block];
  const auto size = static_cast<int64_t>(itemsize(matrix.dtype));
  program.add_block(kernels::ceil_div(static_cast<int64_t>(old.bytes), row * size) * move.to * size, old.device);
  std::move(moves).apply();
}

}  // namespace

void align_rows(Program& program) {
  if (std::ranges::none_of(program.instructions, is_large_matmul)) return;
  const Uses uses(program);
  for (const Instruction& instruction : program.instructions) {
    if (!is_large_matmul(instruction)) continue;
    // Each is copied only when its turn comes, since two may share a block.
    for (const std::size_t input : {0, 1}) align_rows_of(program, uses, View(instruction.inputs[input]));
    align_rows_of(program, uses, View(instruction.outputs[0]));
  }
}

}  // namespace ferry::compiler
