// A fusion or a pointwise primitive that repeats a near one is left without readers, so dead code elimination removes
// it.
#include <algorithm>
#include <numeric>

#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

/// Whether the two compute the same values into the same places of their blocks.
bool repeats(const Fusion& earlier, const Fusion& later) {
  if (earlier.values != later.values || earlier.stores.size() != later.stores.size()) return false;
  Fusion renamed = later;
  for (std::size_t i = 0; i < later.stores.size(); ++i) renamed.stores[i].access.block = earlier.stores[i].access.block;
  return renamed == earlier;
}

bool has_same_layout(const View& a, const View& b) {
  return a.dtype == b.dtype && a.layout.offset == b.layout.offset && a.layout.same_strides(b.layout);
}

bool repeats(const Instruction& earlier, const Instruction& later) {
  if (earlier.device != later.device || (earlier.op == nullptr) != (later.op == nullptr)) return false;
  if (later.op == nullptr) return repeats(*earlier.fusion(), *later.fusion());
  return std::ranges::equal(earlier.inputs, later.inputs, {}, &View::block, &View::block) &&
         std::ranges::equal(earlier.inputs, later.inputs, has_same_layout) &&
         std::ranges::equal(earlier.outputs, later.outputs, has_same_layout) && *earlier.op == *later.op;
}

/// What it stores. There is nothing unless it is an instruction that may be dropped for another.
SmallVector<Fusion::Store, 2> results_of(const Instruction& instruction) {
  SmallVector<Fusion::Store, 2> stores;
  if (const Fusion* fusion = instruction.fusion()) {
    for (const Fusion::Store& store : fusion->stores) stores.push_back(store);
  } else if (instruction.op != nullptr && !instruction.sealed && instruction.op->op_class() == OpClass::pointwise) {
    for (const View& output : instruction.outputs) stores.push_back({output.access()});
  }
  return stores;
}

}  // namespace

void eliminate_common_subexpressions(Program& program) {
  const Uses uses(program);
  const auto is_written_once = [&](const Fusion::Store& store) {
    const int block = store.access.block;
    return program.blocks[block].is_temporary() && uses.writers[block].size() == 1 && program.covers_block(store);
  };

  std::vector<int> same(program.blocks.size()), candidates;
  std::iota(same.begin(), same.end(), 0);
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    program.prefetch(position);
    Instruction& instruction = program.instructions[position];
    instruction.for_each_block([&](int& block, Use use) { block = use == Use::read ? same[block] : block; });
    const auto results = results_of(instruction);
    if (results.empty() || !std::all_of(results.begin(), results.end(), is_written_once)) continue;
    std::erase_if(candidates, [&](int earlier) { return position - earlier > kNear; });
    const auto original = std::find_if(candidates.begin(), candidates.end(), [&](int earlier) {
      const SmallVector<int, 8>& reads = uses.of_instruction[earlier].reads;
      return repeats(program.instructions[earlier], instruction) &&
             std::none_of(reads.begin(), reads.end(),
                          [&](int block) { return uses.is_written(block, earlier, position); });
    });
    if (original == candidates.end()) {
      candidates.push_back(position);
      continue;
    }
    const auto originals = results_of(program.instructions[*original]);
    for (std::size_t i = 0; i < results.size(); ++i) same[results[i].access.block] = originals[i].access.block;
  }
  eliminate_dead_code(program);
}

}  // namespace ferry::compiler
