#include "kernels/cuda/ops/order_rows.h"

#include "kernels/cuda/device/params/index.cuh"
#include "kernels/cuda/device/params/order_rows.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/sort.h"

namespace ferry::kernels::cuda {

bool ranks_ids(const Indexing& indexing) {
  constexpr int64_t kMostRanked = 1 << 14;
  const int64_t rows = indexing.items.shape[0];
  return rows <= kMostRanked && indexing.size() < (int64_t{1} << 32) / rows;
}

void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order,
                const Clearing& clearing) {
  using device::kOrderThreads;
  const int64_t rows = ids.shape[1], held = clearing.is_named == nullptr ? 0 : indexing.table.shape[0];
  if (!ranks_ids(indexing)) return argsort(stream, {ids, order, rows, false});
  const int64_t ranking = ceil_div(rows, kOrderThreads / 32 * int64_t{device::kRankedByWarp});
  const int64_t marking = ceil_div(held, device::kMarkedByBlock);
  launch(stream, "ops/order_rows.cuh", "order_rows",
         {.grid = {ranking + marking + ceil_div(clearing.packs, int64_t{kOrderThreads} * device::kClearedByThread)},
          .block = {kOrderThreads}},
         device::OrderRowsParams{.index = checked(stream, ids.data),
                                 .order = checked(stream, order),
                                 .rows = static_cast<std::uint32_t>(rows),
                                 .size = static_cast<std::uint32_t>(indexing.size()),
                                 .ranking_blocks = static_cast<std::uint32_t>(ranking),
                                 .marking_blocks = static_cast<std::uint32_t>(marking),
                                 .is_named = checked(stream, clearing.is_named),
                                 .first = static_cast<std::uint32_t>(indexing.first),
                                 .held = static_cast<std::uint32_t>(held),
                                 .table = checked(stream, indexing.table.data),
                                 .cleared_packs = static_cast<std::uint32_t>(clearing.packs)});
}

}  // namespace ferry::kernels::cuda
