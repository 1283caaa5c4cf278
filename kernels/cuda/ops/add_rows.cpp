// Two launches: order_rows.cuh orders the ids, and add_rows.cuh sums each id's rows. If the table starts as zeros, the
// first clears its start, and the second those of the other rows that no id names.
#include "kernels/cuda/ops/add_rows.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/device/params/order_rows.cuh"
#include "kernels/cuda/ops/table_shard.h"
#include "kernels/ops/map.h"
#include "kernels/ops/sort.h"

namespace ferry::kernels::cuda {
namespace {

/// The zeros that the two launches write, in packs of 16 bytes from the table's start.
struct TableClearing {
  int64_t packs = 0;
  int64_t early = 0;         // those of the first launch
  bool* is_named = nullptr;  // for each row of the table
};

/// Whether the ids are few enough to be ranked in one pass, and not sorted.
bool ranks_ids(const Indexing& indexing) {
  constexpr int64_t kMostRanked = 1 << 14;
  const int64_t rows = indexing.items.shape[0];
  return rows <= kMostRanked && indexing.size() < (int64_t{1} << 32) / rows;
}

/// Empty unless the launches can clear the table.
TableClearing clearing_of(const Indexing& indexing) {
  constexpr int64_t kPackBytes = 16, kPacksWhileRanking = 192;  // for each id
  const Buffer& table = indexing.table;
  const int64_t rows = indexing.items.shape[0], columns = indexing.items.shape[1];
  const int64_t row_bytes = columns * static_cast<int64_t>(itemsize(table.dtype));
  const int64_t packs = table.shape[0] * row_bytes / kPackBytes;
  const bool is_packs = table.strides[0] == columns && aligned(table.data, kPackBytes) && row_bytes % kPackBytes == 0;
  if (!indexing.clears || !ranks_ids(indexing) || !is_packs || packs >= 1U << 31) return {};
  return {packs, std::min(packs, rows * kPacksWhileRanking)};
}

/// Writes the stable order of `ids` [1, rows], which are dense.
void order_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order,
                const TableClearing& clearing) {
  using device::kOrderThreads;
  const int64_t rows = ids.shape[1], held = clearing.is_named == nullptr ? 0 : indexing.table.shape[0];
  if (!ranks_ids(indexing)) return argsort(stream, {ids, order, rows, false});
  const int64_t ranking = ceil_div(rows, kOrderThreads / 32 * int64_t{device::kRankedByWarp});
  const int64_t marking = ceil_div(held, device::kMarkedByBlock);
  launch(stream, "ops/order_rows.cuh", "order_rows",
         {.grid = {ranking + marking + ceil_div(clearing.early, int64_t{kOrderThreads} * device::kClearedByThread)},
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
                                 .cleared_packs = static_cast<std::uint32_t>(clearing.early)});
}

void add_ordered_rows(CudaStream& stream, const Indexing& indexing, const Buffer& ids, int64_t* order,
                      const TableClearing& clearing) {
  const Buffer &items = indexing.items, &table = indexing.table;
  const int64_t rows = items.shape[0], columns = items.shape[1];
  const int64_t threads = items.dtype == f64 ? 128 : 256;  // a block stages 32 KB at most
  const auto has_packs = [](const Buffer& buffer) {
    return buffer.strides[1] == 1 && buffer.strides[0] % 4 == 0 && aligned(buffer.data, 4 * itemsize(buffer.dtype));
  };
  const int pack = columns % 4 == 0 && has_packs(items) && has_packs(table) ? 4 : 1;
  const int64_t adding = ceil_div(rows, threads) * ceil_div(columns, 32);
  launch(stream, "ops/add_rows.cuh", instance("add_rows", items.dtype, pack, threads, indexing.clears),
         {.grid = {adding + ceil_div(clearing.packs - clearing.early, threads * device::kClearedByThread)},
          .block = {threads}},
         device::AddRowsParams{.items = checked(stream, items.data),
                               .index = checked(stream, ids.data),
                               .order = checked(stream, order),
                               .table = origin_of_table(stream, indexing, itemsize(table.dtype)),
                               .rows = rows,
                               .columns = columns,
                               .row_stride = items.strides[0],
                               .column_stride = items.strides[1],
                               .table_rows = table.shape[0],
                               .table_stride = table.strides[0],
                               .reporter = shard_reporter(stream, indexing),
                               .adding_blocks = static_cast<std::uint32_t>(adding),
                               .is_named = checked(stream, clearing.is_named),
                               .cleared_packs = static_cast<std::uint32_t>(clearing.early)});
}

bool moves_rows(const Indexing& indexing) {
  const Buffer& items = indexing.items;
  return indexing.dim == 0 && items.shape.size() == 2 && numel(items.shape) > 0 && is_floating(items.dtype) &&
         (indexing.index.strides[1] == 0 || items.shape[1] == 1) && indexing.table.strides[1] == 1;
}

}  // namespace

bool try_add_rows(CudaStream& stream, const Indexing& indexing) {
  if (!moves_rows(indexing)) return false;
  const int64_t rows = indexing.items.shape[0];
  Buffer ids{indexing.index.data, i64, {1, rows}, {0, indexing.index.strides[0]}};
  const Scratch order(stream, rows * sizeof(int64_t)), dense(stream, ids.strides[1] == 1 ? 0 : rows * sizeof(int64_t));
  if (dense.data() != nullptr) {
    const Buffer strided = std::exchange(ids, dense_buffer(dense.data(), i64, ids.shape));
    copy(stream, strided, ids);
  }
  TableClearing clearing = clearing_of(indexing);
  if (indexing.clears && clearing.packs == 0) fill(stream, Source::of(0), indexing.table);
  const Scratch is_named(stream, clearing.packs == 0 ? 0 : indexing.table.shape[0]);
  clearing.is_named = is_named.data<bool>();
  order_rows(stream, indexing, ids, order.data<int64_t>(), clearing);
  add_ordered_rows(stream, indexing, ids, order.data<int64_t>(), clearing);
  return true;
}

}  // namespace ferry::kernels::cuda
