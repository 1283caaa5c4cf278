// Tries programs that take less and less memory, until one fits: the quickest; then one with small chunks and no
// carried casts; and then that one with ever more of its values recomputed. The list does not depend on the budget, so
// the least that any of them takes is a budget that works.
#include "engine/compile/memory_budget.h"

#include <algorithm>
#include <limits>
#include <ostream>

#include "engine/compile/passes/memory_passes.h"
#include "engine/compile/passes/passes.h"
#include "engine/compile/replay/arena.h"
#include "engine/compile/replay/call.h"

namespace ferry::compiler {
namespace {

/// For cuBLASLt's workspace, and the small blocks that a call takes beside its arena.
constexpr std::size_t kGpuAllowance = std::size_t{48} << 20;

/// Each program in the list aims at this share of the one before it, and the list ends after so many that gain nothing.
constexpr double kBudgetStep = 0.96;
constexpr int kMostIdleSteps = 8;

struct Footprint {
  Device device;
  std::size_t outside = 0;  // captured tensors and arguments
  std::size_t own = 0;

  std::size_t total() const { return outside + own; }
};

/// For each of the program's devices, in the order of their first blocks.
std::vector<Footprint> footprints_of(Program& program, const GuardsAndEffects& traced) {
  choose_direct(traced, program);
  assign_buffers(program);
  std::vector<Footprint> all;
  for (Block& block : program.blocks) {
    if (block.bytes == 0) continue;
    auto there = std::ranges::find(all, block.device, &Footprint::device);
    if (there == all.end()) {
      const std::size_t allowance = block.device.is_cuda() ? kGpuAllowance : 0;
      there = all.insert(there, {block.device, 0, Arena::needed(program, block.device) + allowance});
    }
    if (block.captured || block.given) {
      there->outside += block.bytes;
    } else if (block.direct) {
      there->own += block.bytes;
    }
    block.direct = false;
  }
  return all;
}

/// The first program that fits on its `number`th device, or else the smallest there. Returns what that takes.
Footprint shrink_on_device(Program& program, const GuardsAndEffects& traced, std::size_t number, std::size_t budget) {
  const Program whole = program;
  Footprint least = footprints_of(program, traced)[number];
  for (const bool holds_received : {false, true}) {
    if (holds_received && std::ranges::none_of(whole.instructions, &Instruction::crosses_devices)) break;
    EvictionAim aim{least.device, 1, holds_received};
    std::size_t lowest = std::numeric_limits<std::size_t>::max();
    for (int idle = 0; least.total() > budget && idle < kMostIdleSteps;) {
      aim.share *= kBudgetStep;
      std::optional<Program> smaller = with_evictions(whole, aim);
      if (!smaller) break;
      const Footprint found = footprints_of(*smaller, traced)[number];
      idle = found.total() < lowest ? 0 : idle + 1;
      lowest = std::min(lowest, found.total());
      if (found.total() >= least.total()) continue;
      least = found;
      program = std::move(*smaller);
    }
  }
  return least;
}

Footprint largest_of(const std::vector<Footprint>& all) {
  return all.empty() ? Footprint() : std::ranges::max(all, {}, &Footprint::total);
}

}  // namespace

void optimize_within(Program& program, const GuardsAndEffects& traced, std::size_t budget, std::ostream* log) {
  Program lean = program;
  rewrite_trace(program, Goal::speed, log);
  optimize(program, log);
  const std::vector<Footprint> quickest = footprints_of(program, traced);
  Footprint needed = largest_of(quickest);
  if (needed.total() > budget) {
    rewrite_trace(lean, Goal::memory, log);
    optimize(lean, log);
    std::vector<Footprint> reached;
    while (reached.size() < quickest.size()) reached.push_back(shrink_on_device(lean, traced, reached.size(), budget));
    needed = std::ranges::min(needed, largest_of(reached), {}, &Footprint::total);
    program = std::move(lean);
    if (log != nullptr)
      *log << concat("== within the memory budget: ", program.instructions.size(), " instructions\n") << program
           << '\n';
  }

  const bool fits = needed.total() <= budget;
  const bool any_fails = traced.peers != nullptr ? traced.peers->any("exceeds its memory budget", !fits) : !fits;
  if (!any_fails) return;
  if (fits)
    throw OutOfMemory("compile: the step does not fit its memory_budget in another process, which says what it needs");
  throw OutOfMemory(concat("compile: the step needs a memory_budget of ", needed.total(), " bytes (",
                           format_bytes(needed.total()), ") on ", needed.device, ", and it is ", format_bytes(budget),
                           "; its weights, state and arguments take ", format_bytes(needed.outside),
                           ". Raise the budget, or use smaller batches or more devices"));
}

}  // namespace ferry::compiler
