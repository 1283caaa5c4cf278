// What runs side by side within one GPU's graph. Instructions of one lane keep their order, and those of two lanes wait
// for each other only where they share memory. Collectives have a lane, as they have a stream in eager code. So do
// logical ranks, whose kernels are too small to keep every SM busy to their ends.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/compile/replay/hazards.h"
#include "kernels/runtime/graph.h"

namespace ferry::compiler {

/// Whether it is a collective that a GPU's graph can hold.
bool is_recordable_collective(const Instruction& instruction);

/// For each of the instructions at `positions`, the earlier ones among them that it waits for. With `branches`, only
/// collectives keep to a lane.
std::vector<std::vector<int>> dependencies_in_lanes(const Program& program, std::span<const int> positions,
                                                    std::span<const AddressRange> ranges, bool branches);

/// The graph of those instructions, under the watch of the transports of its collectives.
std::shared_ptr<const kernels::Graph> with_watchers(std::unique_ptr<const kernels::Graph> graph, const Program& program,
                                                    std::span<const int> positions);

}  // namespace ferry::compiler
