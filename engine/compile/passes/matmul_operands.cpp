#include "engine/compile/passes/matmul_operands.h"

namespace ferry::compiler {
namespace {

/// A view as one dim, counted back from the last, and all the others as one, if they lie evenly.
struct Split {
  Split(const View& view, std::size_t from_end) {
    const Shape& shape = view.layout.shape;
    const std::size_t dim = shape.size() - from_end;
    IndexMap rest;
    for (std::size_t d = shape.size(); d-- > 0;) {
      if (d != dim) rest.then(shape[d], view.layout.strides[d]);
    }
    chosen = {shape[dim], view.layout.strides[dim]};
    if (rest.dims().size() <= 1) others = rest.dims().empty() ? IndexMap::Dim{1, chosen.size} : rest.dims()[0];
    matrix = {view.block, view.layout.offset, others.stride, chosen.stride};
  }

  IndexMap::Dim chosen{}, others{};  // the second has no size if they do not
  Fusion::MatmulOperands::Matrix matrix;
};

}  // namespace

std::optional<MatmulOf> matmul_of(const Instruction& instruction) {
  const auto form = instruction.op == nullptr ? std::nullopt : instruction.op->as_matmul();
  if (!form || instruction.inputs.back().block == instruction.outputs[0].block) return std::nullopt;  // it accumulates
  const Split left(instruction.inputs[form->left], form->left_contracted),
      right(instruction.inputs[form->right], form->right_contracted), out(instruction.outputs[0], form->columns);
  const int64_t rows = left.others.size, columns = out.chosen.size;
  if (out.chosen.stride != 1 || out.others != IndexMap::Dim{rows, columns} || right.others.size != columns)
    return std::nullopt;
  const StridedAccess result = instruction.outputs[0].access();
  if (result.dtype != instruction.inputs[form->left].dtype) return std::nullopt;  // a rank's wide terms
  MatmulOf matmul{rows, columns, {result.dtype, left.chosen.size, left.matrix, right.matrix}, result};
  if (instruction.inputs.size() == 3) matmul.operands.bias = Split(instruction.inputs[2], 1).matrix;
  return matmul;
}

}  // namespace ferry::compiler
