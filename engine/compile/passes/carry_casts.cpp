// Mixed precision reads each weight to cast it, just after the last call's optimizer had it in a register. So the cast
// moves across the end of the step: to behind the update, with which it fuses, and into memory that outlasts the call.
// replay/carried_copies.h casts again before a call if anything else has written the weight.
#include <algorithm>
#include <map>
#include <numeric>

#include "engine/compile/passes/memory_passes.h"
#include "engine/compile/passes/passes.h"
#include "engine/formula/formula_op.h"

namespace ferry::compiler {
namespace {

/// The casts of smaller tensors share a launch, and cost little.
constexpr std::size_t kFewestCarriedBytes = std::size_t{32} << 10;

bool may_be_carried(const Block& copy) { return copy.is_temporary() && copy.bytes >= kFewestCarriedBytes; }

/// Whether it narrows all of a captured tensor, as that was when the call began, and the step updates that later.
bool is_early_cast(const Program& program, const Uses& uses, int position) {
  const Instruction& instruction = program.instructions[position];
  const auto* formula = instruction.op != nullptr ? instruction.op->as<FormulaOp>() : nullptr;
  if (formula == nullptr || formula->reduction || !formula->body->program.is_copy() || instruction.inputs.size() != 1)
    return false;
  const View &from = instruction.inputs[0], &to = instruction.outputs[0];
  const Block &source = program.blocks[from.block], &copy = program.blocks[to.block];
  const auto& updates = uses.writers[from.block];
  return source.captured && !updates.empty() && updates.front() > position && may_be_carried(copy) &&
         uses.writers[to.block].size() == 1 && !uses.readers[to.block].empty() &&
         itemsize(to.dtype) < itemsize(from.dtype) && from.layout.same_strides(to.layout) && from.layout.is_dense() &&
         from.access().bytes() == source.bytes && to.access().bytes() == copy.bytes;
}

/// The positions of the casts of each block to each dtype. Micro-batches each have one.
using Casts = std::map<std::pair<int, DType>, std::vector<int>>;

/// Whether the step holds most of the copies at once anyway, for backward. One that drops them and casts again, as
/// activation checkpointing and fully sharded weights do, has asked for the memory.
bool holds_copies(const Program& program, const Uses& uses, const Casts& casts) {
  std::vector<int64_t> changes(program.instructions.size() + 1);
  int64_t all = 0;
  for (const auto& [key, positions] : casts) {
    for (const int position : positions) {
      const int block = program.instructions[position].outputs[0].block;
      const auto bytes = static_cast<int64_t>(program.blocks[block].bytes);
      all += position == positions[0] ? bytes : 0;
      changes[position] += bytes;
      changes[uses.users[block].back() + 1] -= bytes;
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return 2 * std::ranges::max(changes) >= all;
}

/// Also drops the instructions that have been emptied.
void insert_after_each(Program& program, std::vector<std::vector<Instruction>> after) {
  auto added = after.begin();
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    if (instruction.op != nullptr || !instruction.fusions.empty())
      program.instructions.push_back(std::move(instruction));
    std::ranges::move(*added++, std::back_inserter(program.instructions));
  }
}

}  // namespace

void carry_casts(Program& program) {
  if (std::ranges::none_of(program.blocks, may_be_carried)) return;
  const Uses uses(program);
  Casts casts;
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    if (!is_early_cast(program, uses, position)) continue;
    const Instruction& cast = program.instructions[position];
    casts[{cast.inputs[0].block, cast.outputs[0].dtype}].push_back(position);
  }
  if (casts.empty() || !holds_copies(program, uses, casts)) return;

  std::vector<std::vector<Instruction>> after(program.instructions.size());
  for (const auto& [key, positions] : casts) {
    Instruction cast = program.instructions[positions[0]];
    const int copy = cast.outputs[0].block;
    int last = uses.writers[key.first].back();
    for (const int position : positions) {
      const int own = program.instructions[position].outputs[0].block;
      program.instructions[position] = {};
      for (const int reader : uses.readers[own])
        program.instructions[reader].for_each_block(
            [&](int& block, Use /*use*/) { block = block == own ? copy : block; });
      last = std::max(last, uses.readers[own].back());
    }
    program.blocks[copy].captured = true;
    program.carried.push_back({key.first, copy, cast.inputs[0].dtype, key.second});
    after[last].push_back(std::move(cast));
  }
  insert_after_each(program, std::move(after));
}

void delay_carried_casts(Program& program) {
  if (program.carried.empty() || !program.uses_gpu()) return;
  const Uses uses(program);
  std::vector<std::vector<Instruction>> after(program.instructions.size());
  for (const CarriedCast& cast : program.carried) {
    if (uses.readers[cast.copy].empty()) continue;
    const int update = uses.writers[cast.copy].back(), reader = uses.readers[cast.copy].back();
    const auto& next_users = uses.users[uses.of_instruction[reader].writes.back()];
    if (next_users.size() < 2 || next_users[1] < update || next_users[1] > update + kNear) continue;
    const std::vector<bool> waits = uses.followers(update, next_users[1] - update);
    if (std::ranges::count(waits, true) == 0 && program.instructions[update].fusion() != nullptr &&
        program.instructions[next_users[1]].fusion() != nullptr) {
      after[next_users[1]].push_back(std::exchange(program.instructions[update], {}));
    }
  }
  insert_after_each(program, std::move(after));
}

}  // namespace ferry::compiler
