// Primitives write straight into the block that a formula would only move their results to.
//   - A rank's term of a half-precision gradient is f32 already, so its cast to the weight's dtype is a plain copy.
//   - The gradient of a tied table is a matmul's result plus a scatter into zeros. Scattered into that result instead,
//     it touches only the rows that the batch names.
// What a formula makes is left to `fuse`.
#include <algorithm>

#include "engine/compile/passes/passes.h"
#include "engine/formula/formula_op.h"
#include "engine/ops/gather_scatter.h"

namespace ferry::compiler {
namespace {

/// Null unless the instruction is a formula of whole blocks that all have one layout and dtype, and of nothing else.
const kernels::ScalarProgram* math_of_whole_blocks(const Program& program, const Instruction& instruction) {
  const auto* formula = instruction.op != nullptr ? instruction.op->as<FormulaOp>() : nullptr;
  if (formula == nullptr || formula->reduction || instruction.outputs.size() != 1 ||
      formula->slots.size() != instruction.inputs.size()) {
    return nullptr;
  }
  const View& result = instruction.outputs[0];
  const auto is_whole = [&](const View& view) {
    return view.dtype == result.dtype && view.layout.same_strides(result.layout) &&
           view.access().bytes() == program.blocks[view.block].bytes;
  };
  return is_whole(result) && std::ranges::all_of(instruction.inputs, is_whole) ? &formula->body->program : nullptr;
}

bool is_plain_sum(const kernels::ScalarProgram& math) {
  const auto& code = math.code();
  return math.inputs() == 2 && code.size() == 1 && code[0].function == kernels::Function::add &&
         code[0].arguments[0] != code[0].arguments[1];
}

class DirectWrites {
 public:
  explicit DirectWrites(Program& program) : program_(program), uses_(program) {
    for (const auto& users : uses_.users) makers_.push_back(users.empty() ? -1 : users[0]);
  }

  void visit(int position) {
    Instruction& formula = program_.instructions[position];
    const kernels::ScalarProgram* math = math_of_whole_blocks(program_, formula);
    if (math == nullptr || !(math->is_copy() || is_plain_sum(*math))) return;
    const int target = formula.outputs[0].block;
    const Block& block = program_.blocks[target];
    if (block.captured || block.given || makers_[target] != position) return;

    std::vector<int> makers;
    for (const View& input : formula.inputs) makers.push_back(private_maker(input.block, position));
    std::ranges::sort(makers);
    if (makers.front() < 0 || (makers.size() == 2 && makers[0] == makers[1])) return;
    Instruction& last = program_.instructions[makers.back()];
    if (makers.size() == 2) {
      OpPointer adding = scatter_into_target(*last.op);
      if (adding == nullptr || formula.outputs[0].dtype != kernels::wide(formula.outputs[0].dtype)) return;
      last.op = std::move(adding);
      last.inputs.push_back(last.outputs[0]);
    }
    for (const int maker : makers) {
      program_.instructions[maker].for_each_block([&](int& own, Use /*use*/) {
        if (std::ranges::count(formula.inputs, own, &View::block) > 0) own = target;
      });
    }
    makers_[target] = makers.size() == 1 ? makers[0] : -1;
    formula.op = nullptr;
  }

 private:
  /// The primitive that makes a block for the instruction at `reader` alone, or -1. Among logical ranks only one rank's
  /// own will do, since what they share differs with where they lie.
  int private_maker(int block, int reader) const {
    const auto& users = uses_.users[block];
    if (!program_.blocks[block].is_temporary() || users.size() != 2 || users[1] != reader || makers_[block] < 0)
      return -1;
    const Instruction &maker = program_.instructions[makers_[block]], &user = program_.instructions[reader];
    const bool is_primitive = maker.op != nullptr && maker.op->as<FormulaOp>() == nullptr;
    return is_primitive && (!keeps_bits_ || (user.rank.is_one() && maker.rank == user.rank)) ? makers_[block] : -1;
  }

  Program& program_;
  const Uses uses_;
  const bool keeps_bits_ = has_logical_ranks(program_);
  std::vector<int> makers_;  // the first instruction that writes each block by now, or -1
};

}  // namespace

void write_directly(Program& program) {
  DirectWrites pass(program);
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    program.prefetch(position);
    pass.visit(position);
  }
  std::erase_if(program.instructions,
                [](const Instruction& each) { return each.op == nullptr && each.fusions.empty(); });
}

}  // namespace ferry::compiler
