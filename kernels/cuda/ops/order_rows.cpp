#include "kernels/cuda/ops/order_rows.h"

#include "kernels/cuda/device/params/order_rows.cuh"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/ops/map.h"
#include "kernels/ops/sort.h"

namespace ferry::kernels::cuda {

void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order) {
  using device::kOrderThreads;
  constexpr int64_t kMostRanked = 1 << 14, kPackBytes = 16;  // more ids are sorted sooner than ranked
  const Buffer& table = indexing.table;
  const int64_t rows = ids.shape[1], table_bytes = numel(table.shape) * static_cast<int64_t>(itemsize(table.dtype));
  const bool ranks = rows <= kMostRanked && indexing.size() < (int64_t{1} << 32) / rows;
  const bool is_packs =
      table.strides[0] == table.shape[1] && aligned(table.data, kPackBytes) && table_bytes % kPackBytes == 0;
  const bool clears = indexing.clears && ranks && is_packs;
  if (indexing.clears && !clears) fill(stream, Source::of(0), table);
  if (!ranks) return argsort(stream, {ids, order, rows, false});

  const int64_t ranking = ceil_div(rows, kOrderThreads / 32 * int64_t{device::kRankedByWarp});
  const int64_t packs = clears ? table_bytes / kPackBytes : 0;
  launch(stream, "ops/order_rows.cuh", "order_rows",
         {.grid = {ranking + ceil_div(packs, kOrderThreads * int64_t{device::kClearedByThread})},
          .block = {kOrderThreads}},
         device::OrderRowsParams{.index = checked(stream, ids.data),
                                 .order = checked(stream, order),
                                 .rows = static_cast<std::uint32_t>(rows),
                                 .size = static_cast<std::uint32_t>(indexing.size()),
                                 .ranking_blocks = static_cast<std::uint32_t>(ranking),
                                 .cleared = checked(stream, table.data),
                                 .cleared_packs = packs});
}

}  // namespace ferry::kernels::cuda
