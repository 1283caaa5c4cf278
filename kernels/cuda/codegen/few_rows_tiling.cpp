// A kernel has two or three blocks for each SM, which between them take all of its shared memory. Kernels that start
// early get whichever places come free first, so with fewer blocks some SMs would get several and others none.
#include "kernels/cuda/codegen/few_rows_tiling.h"

#include <algorithm>

namespace ferry::kernels::cuda {

FewRowsTiling::FewRowsTiling(const Problem& problem, const GpuDescription& gpu)
    : tile{.rows = static_cast<int>(problem.rows),
           .width = 8,
           .stages = 1,
           .left_pieces = problem.stages_left ? static_cast<int>(problem.terms * itemsize(problem.dtype) / 16) : 0} {
  constexpr int kStaticSharedBytes = 256;  // for a prologue's reductions
  const auto tiles_of = [&](int64_t width) {
    int64_t count = 0;
    for (const int64_t columns : problem.columns) count += ceil_div(columns, width);
    return count;
  };
  // Wide strips read the left operand fewer times, and longer runs of weights whose columns are neighbours.
  const bool reads_left_often = problem.rows > (problem.dtype == f32 ? 1 : problem.stages_left ? 8 : 2);
  const int widest = reads_left_often || !problem.along_terms ? 32 : 8;
  if (!problem.along_terms && problem.dtype != f32) tile.width = 16;  // a sector
  // But they must still share out about as evenly.
  const auto columns_of_block = [&](int64_t width) { return ceil_div(tiles_of(width), gpu.sms) * width; };
  const auto fits = [&](device::FewRowsTile wider) {
    wider.width *= 2;
    wider.stages = 2;
    return wider.shared_bytes() + kStaticSharedBytes <= gpu.shared_bytes_per_block;
  };
  while (tile.width < widest && fits(tile) &&
         5 * columns_of_block(int64_t{2} * tile.width) <= 6 * columns_of_block(tile.width))
    tile.width *= 2;

  const bool has_few_registers = problem.stages_left && !problem.has_long_prologue && tile.width == 8 &&
                                 (problem.dtype != f32 || problem.rows == 1);
  resident = has_few_registers ? 3 : 2;
  constexpr int kForOthers = 18 << 10;  // the driver, and a block of attention
  const int room = (gpu.shared_bytes_per_sm - kForOthers) / resident, stage_bytes = 16 * tile.ring_pieces();
  tile.stages = std::max(2, 1 + (room - tile.shared_bytes()) / stage_bytes);
  // If none fits the launch must fail, and an empty grid would not.
  resident = std::clamp<int>(
      gpu.resident_blocks({device::kFewRowsThreads, 0, tile.shared_bytes() + kStaticSharedBytes}), 1, resident);
  blocks = std::min(tiles_of(tile.width), int64_t{resident} * gpu.sms);
}

LaunchConfig FewRowsTiling::config() const {
  return {.grid = {blocks},
          .block = {device::kFewRowsThreads},
          .shared_bytes = static_cast<std::size_t>(tile.shared_bytes()),
          .placement = {.start = Start::early}};
}

}  // namespace ferry::kernels::cuda
