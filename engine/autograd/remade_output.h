// For an op whose derivative reads its result, but which must let the caller write that in place, and for which a copy
// in every call would cost too much.
#pragma once

#include "engine/autograd/tape.h"

namespace ferry {

/// A second base of such an op. The tape then accepts a write to its first output, and its `backward` computes that
/// output again if it `is_overwritten`.
struct RemakesOutput {};

/// Whether a saved tensor has been written since.
bool is_overwritten(const Port& port);

}  // namespace ferry
