// The passes outside the pipeline, which trade memory and time.
#pragma once

#include <iosfwd>
#include <optional>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// What a program is made for: the least time, or the least memory that needs no recomputation.
enum class Goal { speed, memory };

/// Runs the row-wise primitives around a huge temporary, such as the logits, on a chunk of its rows at a time.
void chunk_rows(Program& program, Goal goal);

/// The trace in chunks, for a plan that many shapes share. Nothing unless a temporary is several times the least that
/// is cut, since each count of chunks needs a plan of its own.
std::optional<Program> chunked_if_vast(const Program& traced);

/// Casts each weight for the next call, where this one updates it.
void carry_casts(Program& program);

/// Runs those two, and prints to `log`, if there is one. They turn a whole trace, with its real sizes, into another
/// trace, so they come before `optimize`.
void rewrite_trace(Program& program, Goal goal, std::ostream* log);

struct EvictionAim {
  Device device;
  double share = 1;  // of the program's peak there

  /// What came from another device, as a gathered weight does, is never sent again. So what was computed from it can be
  /// computed again only if it is held for that.
  bool holds_received = false;
};

/// An optimized program that recomputes values so as to come near the aim. Nothing if that takes several times its own
/// work.
std::optional<Program> with_evictions(Program program, const EvictionAim& aim);

}  // namespace ferry::compiler
