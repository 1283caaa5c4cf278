#include "engine/compile/ir/primitives.h"

#include "engine/formula/formula_op.h"
#include "kernels/support/immortal.h"

namespace ferry::compiler {
namespace {

/// Tensors of the views' forms, without memory.
Tensors hollow_tensors(const std::vector<View>& views, const Device& device) {
  const auto storage = std::make_shared<Storage>(backend_of(device), 0);
  Tensors tensors;
  for (const View& view : views) tensors.push_back(detail::TensorImpl::make(storage, view.layout, view.dtype, device));
  return tensors;
}

}  // namespace

Axes axes_of(const Instruction& instruction) {
  return instruction.op->axes(hollow_tensors(instruction.inputs, instruction.device),
                              hollow_tensors(instruction.outputs, instruction.device));
}

double multiply_adds_of(const Instruction& instruction) {
  return instruction.op->multiply_adds(hollow_tensors(instruction.inputs, instruction.device),
                                       hollow_tensors(instruction.outputs, instruction.device));
}

Instruction summing(const Instruction& beside, const std::vector<View>& terms, const View& sum) {
  using kernels::ScalarProgram;
  static const FormulaBody& one = immortal<FormulaBody>("cast", ScalarProgram(1, {}, {0}));
  static const FormulaBody& two =
      immortal<FormulaBody>("add", ScalarProgram(2, {{kernels::Function::add, {0, 1}}}, {2}));
  const FormulaBody& body = terms.size() == 1 ? one : two;
  const auto op = std::make_shared<FormulaOp>(body, body.name);
  for (int term = 0; term < std::ssize(terms); ++term) op->slots.push_back({term, {}});
  op->shape = sum.layout.shape;
  op->compute = wide(sum.dtype);
  op->dtypes = {sum.dtype};
  return {.name = body.name,
          .device = beside.device,
          .op = op,
          .inputs = terms,
          .outputs = {sum},
          .settings = beside.settings,
          .rank = beside.rank};
}

void narrow_op(Instruction& piece, int64_t label, int64_t start, int64_t length) {
  const Tensors inputs = hollow_tensors(piece.inputs, piece.device),
                outputs = hollow_tensors(piece.outputs, piece.device);
  if (OpPointer own = piece.op->for_piece({label, start, length, inputs, outputs})) piece.op = std::move(own);
}

}  // namespace ferry::compiler
