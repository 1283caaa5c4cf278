// For passes that may hold values longer, as long as that does not raise the step's peak.
#pragma once

#include <span>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

class PeakMemory {
 public:
  /// Further bytes in use, or fewer, from one instruction to another, inclusive.
  struct Hold {
    int64_t bytes;
    int first, last;
  };

  PeakMemory(const Program& program, const Uses& uses);

  /// Books all of them, unless some instruction has no room.
  bool try_to_hold(std::span<const Hold> holds);

 private:
  void book(std::span<const Hold> holds, int64_t sign);

  std::vector<int64_t> live_;
  int64_t peak_;
};

}  // namespace ferry::compiler
