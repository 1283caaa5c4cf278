// The gradient of an embedding, table[index[i]] += items[i] for whole rows, as a segmented sum over the sorted index.
// The sort is stable and one thread adds up each element, so the rows of an id are added in the order of i.
//
// 1. A block takes `Threads` consecutive entries of the sorted index, and 32 columns. It owns the runs of equal ids
//    that begin among them.
// 2. It loads all those rows into shared memory at once, so a frequent id does not wait for one load at a time.
// 3. A team of 32 / V lanes, with V columns each, adds up the runs that begin among its 32 / V entries.
// 4. If the last run goes on, the block follows it through the next `Threads` entries, and so on.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/index.cuh"

namespace ferry::device {

/// `FromZero` says that the table holds zeros, which it then need not load.
template <class T, int V, int Threads, bool FromZero = false>
__global__ void __launch_bounds__(Threads) add_rows(const __grid_constant__ AddRowsParams p) {
  constexpr int kTeam = 32 / V;
  const T* items = p.items;
  const i64 *index = p.index, *order = p.order;
  Wide<T>* table = p.table;
  __shared__ Pack<T, V> staged[Threads][kTeam];
  __shared__ Pack<Wide<T>, V> carried[kTeam];  // the sums of the run that goes on
  __shared__ i64 ids[Threads];
  __shared__ u32 bounds[Threads / 32];  // a bit for each entry at which the run before it ends
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, member = lane % kTeam;
  const u32 team = (~0U >> (32 - kTeam)) << (lane - member);
  const u32 tiles = (p.columns + 31) / 32;
  const i64 column = i64(blockIdx.x % tiles) * 32 + member * V, first = i64(blockIdx.x / tiles) * Threads;
  const auto row_at = [&](i64 place) { return read_only(order + maximum<i64>(minimum(place, p.rows - 1), 0)); };
  const auto id_at = [&](i64 place) { return read_only(index + row_at(place)); };
  const i64 id_before = id_at(first - 1), last_id = id_at(first + Threads - 1);

  struct Entry {
    i64 row, id, previous_id, next_id;
  };
  const auto entry_at = [&](i64 place) {
    return Entry{row_at(place), id_at(place), id_at(place - 1), id_at(place + 1)};
  };
  Entry ahead = entry_at(first + threadIdx.x);
  for (i64 start = first;; start += Threads) {
    const i64 place = start + threadIdx.x;
    const auto [row, id, previous_id, next_id] = ahead;
    const bool is_bound = place >= p.rows || id != previous_id, goes_on = place + 1 < p.rows && id == next_id;
    const bool owned = place < p.rows && (start == first ? first == 0 || id != id_before : id == last_id) &&
                       p.reporter.accepts(id, p.table_rows);
    const u32 warp_bounds = __ballot_sync(~0U, is_bound);
    if (lane == 0) bounds[warp] = warp_bounds;
    ids[threadIdx.x] = id;
    if (!FromZero && owned && is_bound && column < p.columns)  // a team would wait for its sums one after another
      asm volatile("prefetch.global.L2 [%0];" ::"l"(table + id * p.table_stride + column));

    Pack<T, V> packs[kTeam] = {};
#pragma unroll
    for (int r = 0; r < kTeam; ++r) {
      const i64 offset = __shfl_sync(~0U, owned ? row * p.row_stride : -1, r, kTeam);
      if (offset < 0 || column >= p.columns) continue;
      packs[r] = *reinterpret_cast<const Pack<T, V>*>(items + (offset + column * p.column_stride));
    }
    ahead = entry_at(place + Threads);  // while those loads are in flight
#pragma unroll
    for (int r = 0; r < kTeam; ++r) staged[threadIdx.x - member + r][member] = packs[r];
    __syncthreads();

    u32 heads = __ballot_sync(~0U, owned && (is_bound || threadIdx.x == 0)) & team;
    for (; heads != 0 && column < p.columns; heads &= heads - 1) {
      const int head = __ffs(heads) - 1;
      int word = warp;
      u32 later = warp_bounds & ~1U << head;
      while (later == 0 && ++word < Threads / 32) later = bounds[word];
      const int begin = warp * 32 + head, end = word * 32 + (later == 0 ? 0 : __ffs(later) - 1);

      Wide<T>* sum = table + ids[begin] * p.table_stride + column;
      Wide<T> totals[V] = {};
      if (start != first) load<V>(carried[member].at, totals);
      if (start == first && !FromZero) load<V>(sum, totals);
#pragma unroll 16
      for (int r = begin; r < end; ++r) {
        const Pack<T, V> pack = staged[r][member];
#pragma unroll
        for (int v = 0; v < V; ++v) totals[v] += convert<Wide<T>>(pack.at[v]);
      }
      store<V>(sum, totals);
      if (end == Threads) store<V>(carried[member].at, totals);
    }
    if (!__syncthreads_or(owned && goes_on && threadIdx.x == Threads - 1)) return;
  }
}

}  // namespace ferry::device
