// What a call does around its program: it brings the inputs in, and leaves the effects that the trace noted.
#pragma once

#include "engine/compile/replay/arena.h"
#include "engine/compile/trace/guards_and_effects.h"

namespace ferry::compiler {

/// Marks the arguments and results that are better used where they lie than copied.
void choose_direct(const GuardsAndEffects& traced, Program& program);

/// Gives the frame the captured and direct memory, and lets go of the gradients that will be replaced. Returns the
/// tensors of the inputs: the arguments, and then the gradients that are read.
std::vector<Tensor> begin_call(const GuardsAndEffects& traced, Frame& frame, const std::vector<Tensor>& given);

/// The last thing before the program runs. It also counts the program's writes, of which a failed run makes some.
void copy_in(const GuardsAndEffects& traced, Frame& frame, const Program& program, const std::vector<Tensor>& inputs);

/// Leaves the step's effects, and returns its results.
std::vector<Tensor> finish_call(const GuardsAndEffects& traced, Frame& frame, const std::vector<Tensor>& inputs);

}  // namespace ferry::compiler
