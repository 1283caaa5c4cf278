// Fused kernels compile side by side as soon as a program is made. This does the same for those of its primitives.
#pragma once

#include <memory>

#include "engine/compile/replay/arena.h"

namespace ferry::compiler {

/// For a prepared frame, before the program's first run. Hold the result until that has ended.
[[nodiscard]] std::shared_ptr<const void> compile_primitives_ahead(const Program& program, Frame& frame);

}  // namespace ferry::compiler
