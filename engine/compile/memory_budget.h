// Optimizes a traced step so that it fits `CompileOptions::memory_budget`.
#pragma once

#include <iosfwd>

#include "engine/compile/trace/guards_and_effects.h"

namespace ferry::compiler {

/// Throws OutOfMemory, in all of the step's processes, if it cannot fit in one of them.
void optimize_within(Program& program, const GuardsAndEffects& traced, std::size_t budget, std::ostream* log);

}  // namespace ferry::compiler
