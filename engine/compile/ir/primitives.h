// What passes ask of an instruction's primitive, which answers only for tensors, and a primitive that they add.
#pragma once

#include "engine/compile/ir/program.h"
#include "engine/dispatch/axes.h"

namespace ferry::compiler {

Axes axes_of(const Instruction& instruction);
double multiply_adds_of(const Instruction& instruction);

/// A formula that stores the sum of one or two `terms` of its own shape. It runs where `beside` does.
Instruction summing(const Instruction& beside, const std::vector<View>& terms, const View& sum);

/// Gives `piece`, whose operands are already those of `length` entries from `start` along `label`, the op for them.
void narrow_op(Instruction& piece, int64_t label, int64_t start, int64_t length);

}  // namespace ferry::compiler
