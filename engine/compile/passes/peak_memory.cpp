#include "engine/compile/passes/peak_memory.h"

#include <algorithm>

namespace ferry::compiler {

PeakMemory::PeakMemory(const Program& program, const Uses& uses)
    : live_(live_bytes(program, uses)), peak_(std::ranges::max(live_)) {}

bool PeakMemory::try_to_hold(std::span<const Hold> holds) {
  const auto fits = [&](const Hold& hold) {
    return hold.first > hold.last || *std::max_element(&live_[hold.first], &live_[hold.last] + 1) <= peak_;
  };
  book(holds, 1);
  if (std::ranges::all_of(holds, fits)) return true;
  book(holds, -1);
  return false;
}

void PeakMemory::book(std::span<const Hold> holds, int64_t sign) {
  for (const auto& [bytes, first, last] : holds) {
    for (int position = first; position <= last; ++position) live_[position] += sign * bytes;
  }
}

}  // namespace ferry::compiler
