#include <ostream>

#include "engine/compile/passes/memory_passes.h"
#include "engine/compile/passes/passes.h"

namespace ferry::compiler {

void rewrite_trace(Program& program, Goal goal, std::ostream* log) {
  // On logical ranks nothing may depend on the number of devices, as a budget does, or on what else a device holds.
  const bool keeps_bits = has_logical_ranks(program);
  const std::size_t blocks = program.blocks.size();
  chunk_rows(program, keeps_bits ? Goal::speed : goal);
  if (goal == Goal::speed && !keeps_bits) carry_casts(program);
  if (log == nullptr) return;
  if (program.blocks.size() > blocks) *log << "== chunk_rows has cut the trace into chunks\n";
  if (!program.carried.empty())
    *log << concat("== carry_casts has moved ", program.carried.size(), " casts of the trace\n");
}

}  // namespace ferry::compiler
