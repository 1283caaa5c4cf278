// Traces a step: its C++ code runs, its kernels do not, and the host's state is left as it was found.
#pragma once

#include <ferry/compile.h>

#include "engine/compile/boundary.h"

namespace ferry::compiler {

struct Recording {
  Program program;
  Boundary boundary;
  std::shared_ptr<const void> rest_of_results;

  /// The step left a tensor that it made somewhere other than in a gradient or its results. The program gives that
  /// tensor its values, but a replay would not make a new one.
  bool leaks = false;
};

/// The question that the processes of a step ask one another at each call, since they must all trace or all replay.
inline constexpr std::string_view kMustTrace = "a compiled step";

/// `peers_know` says that the other processes have been told of this trace.
Recording record(const detail::StepCache::Step& step, const std::vector<Tensor>& arguments, bool peers_know);

}  // namespace ferry::compiler
