#include "engine/compile/replay/lanes.h"

#include <algorithm>

#include "engine/dispatch/collective_op.h"

namespace ferry::compiler {
namespace {

constexpr int kLaneOfCollectives = 0, kCommonLane = 1, kFirstLaneOfRanks = 2, kLanesOfRanks = 8;

const CollectiveOp* collective_of(const Instruction& instruction) {
  return instruction.op != nullptr ? instruction.op->as<CollectiveOp>() : nullptr;
}

int lane_of(const Instruction& instruction) {
  if (collective_of(instruction) != nullptr) return kLaneOfCollectives;
  return instruction.rank.is_one() ? kFirstLaneOfRanks + instruction.rank.rank % kLanesOfRanks : kCommonLane;
}

}  // namespace

bool is_recordable_collective(const Instruction& instruction) {
  const CollectiveOp* collective = collective_of(instruction);
  return collective != nullptr && instruction.device.is_cuda() && collective->can_be_recorded();
}

std::vector<std::vector<int>> dependencies_in_lanes(const Program& program, std::span<const int> positions,
                                                    std::span<const AddressRange> ranges, bool branches) {
  const auto lane_at = [&](int position) { return lane_of(program.instructions[position]); };
  if (!branches && std::ranges::all_of(positions, [&](int position) { return lane_at(position) == kCommonLane; })) {
    std::vector<std::vector<int>> chain(positions.size());
    for (int task = 1; task < std::ssize(chain); ++task) chain[task] = {task - 1};
    return chain;
  }
  // A lane is a block that all of its instructions write, at an address that no memory has.
  std::vector<AddressRange> with_lanes(ranges.begin(), ranges.end());
  for (std::uintptr_t lane = 0; lane < kFirstLaneOfRanks + kLanesOfRanks; ++lane)
    with_lanes.push_back({~lane - 1, ~lane});
  std::vector<Touches> touches;
  for (const int position : positions) {
    Touches& own = touches.emplace_back(program.instructions[position].touches());
    const int lane = lane_at(position);
    if (!branches || lane == kLaneOfCollectives) own.writes.push_back(static_cast<int>(ranges.size()) + lane);
  }
  return direct_dependencies(touches, with_lanes);
}

std::shared_ptr<const kernels::Graph> with_watchers(std::unique_ptr<const kernels::Graph> graph, const Program& program,
                                                    std::span<const int> positions) {
  const auto collective_at = [&](int position) { return collective_of(program.instructions[position]); };
  if (std::ranges::none_of(positions, collective_at)) return graph;
  const auto watched = std::make_shared<CollectiveGraph>(std::move(graph));
  for (const int position : positions) {
    if (const CollectiveOp* collective = collective_at(position)) collective->note_graph(watched);
  }
  return watched;
}

}  // namespace ferry::compiler
