// Each layer of a decoder may work out the same angles, and check the same lengths. Beside matmuls of a few rows those
// launches count, and results this small cost nothing to keep for the whole step.
#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "engine/compile/passes/few_rows_kernel.h"
#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

/// The block that a tiny fusion or a check fills with its one result; otherwise -1.
int tiny_result_of(const Program& program, const Instruction& instruction) {
  if (const Fusion* fusion = instruction.fusion()) {
    const bool is_one = fusion->count <= kernels::kTinyFusion && fusion->stores.size() == 1;
    return is_one && program.covers_block(fusion->stores[0]) ? fusion->stores[0].access.block : -1;
  }
  const bool is_check = instruction.op != nullptr && !instruction.sealed && instruction.op->is_check();
  return is_check && instruction.outputs.size() == 1 ? instruction.outputs[0].block : -1;
}

bool gives_same_result(const Instruction& earlier, const Instruction& later) {
  if (earlier.device != later.device || (earlier.op == nullptr) != (later.op == nullptr)) return false;
  const auto is_same = [](const View& a, const View& b) {
    return a.access() == b.access() && a.layout.shape == b.layout.shape && a.layout.strides == b.layout.strides;
  };
  if (earlier.op != nullptr)
    return *earlier.op == *later.op && std::ranges::equal(earlier.inputs, later.inputs, is_same);
  if (earlier.fusion()->values != later.fusion()->values) return false;
  Fusion renamed = *later.fusion();
  renamed.stores[0].access.block = earlier.fusion()->stores[0].access.block;
  return renamed == *earlier.fusion();
}

}  // namespace

void eliminate_tiny_repeats(Program& program) {
  if (!multiplies_few_rows(program)) return;
  const Uses uses(program);
  std::vector<int> same(program.blocks.size());
  std::iota(same.begin(), same.end(), 0);
  std::unordered_map<int, std::vector<int>> originals;  // by the last of the blocks that they read
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    Instruction& instruction = program.instructions[position];
    instruction.for_each_block([&](int& block, Use use) { block = use == Use::read ? same[block] : block; });
    const int result = tiny_result_of(program, instruction);
    if (result < 0 || !program.blocks[result].is_temporary() || uses.writers[result].size() != 1) continue;
    const SmallVector<int, 8> reads = instruction.touches().reads;
    std::vector<int>& candidates = originals[reads.empty() ? -1 : reads.back()];
    const auto original = std::ranges::find_if(candidates, [&](int earlier) {
      return gives_same_result(program.instructions[earlier], instruction) &&
             std::ranges::none_of(reads, [&](int block) { return uses.is_written(block, earlier, position); });
    });
    if (original == candidates.end()) {
      if (std::ssize(candidates) == kNear) candidates.erase(candidates.begin());
      candidates.push_back(position);
    } else {
      same[result] = tiny_result_of(program, program.instructions[*original]);
      instruction = {instruction.name, instruction.device};
    }
  }
  eliminate_dead_code(program);
}

}  // namespace ferry::compiler
