// A value that a fusion overwrites gets a block of its own, which is then a temporary with one writer. Other passes may
// recompute it or drop it: so a gradient that clipping scales in place is never stored unscaled. Where the value is
// still stored, `reuse_buffers` joins the two blocks again.
#include <algorithm>
#include <numeric>

#include "engine/compile/passes/passes.h"

namespace ferry::compiler {

void split_live_ranges(Program& program) {
  std::vector<int> writes_left(program.blocks.size());
  for (Instruction& instruction : program.instructions) {
    instruction.for_each_block([&](int block, Use use) { writes_left[block] += use == Use::write ? 1 : 0; });
  }
  std::vector<int> names(program.blocks.size());  // of each block's value, at this point of a walk from the end
  std::iota(names.begin(), names.end(), 0);
  for (int64_t position = std::ssize(program.instructions) - 1; position >= 0; --position) {
    program.prefetch(position, -1);
    Instruction& instruction = program.instructions[position];
    SmallVector<int, 4> overwritten;
    if (instruction.fusions.size() == 1 && instruction.fusions[0].count > kernels::kTinyFusion) {
      for (const Fusion::Store& store : instruction.fusions[0].stores) {
        const Block& block = program.blocks[store.access.block];
        if (!block.captured && !block.given && writes_left[store.access.block] > 1 && program.covers_block(store))
          overwritten.push_back(store.access.block);
      }
    }
    instruction.for_each_block([&](int& block, Use use) {
      if (use == Use::write) --writes_left[std::exchange(block, names[block])];
    });
    for (const int block : overwritten)
      names[block] = program.add_block(program.blocks[block].bytes, Device(program.blocks[block].device));
    instruction.for_each_block([&](int& block, Use use) { block = use == Use::read ? names[block] : block; });
  }
}

}  // namespace ferry::compiler
