// Gather and the scatters. A thread takes a few items, or a whole line of them when they must come in a fixed order. It
// reads the item's index, reports it if it is out of range, and otherwise copies from the table or writes into it.
// So that the last of equal indices wins in a long line too, the line is sorted and the others are dropped first.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/index.cuh"

namespace ferry::device {

/// Calls `visit(item, table element)` along this thread's line. The element is null where the index is bad, or
/// names an entry of another rank.
template <class Item, class Entry, class I, int Rank, int Class, class Visit>
void for_each_pair(const IndexParams<Class>& p, Visit visit) {
  Item* items = p.items;
  const i64* index = p.index;
  Entry* table = p.table;
  const I position = I(blockIdx.x) * I(blockDim.x) + I(threadIdx.x);
  if (position >= p.loop.count) return;
  I offsets[3] = {};
  advance<Rank, 1>(p.loop, position, offsets);
#pragma unroll 1  // most lines are one item long
  for (i64 i = 0; i < p.length; ++i) {
    const i64 chosen = index[offsets[1] + i * p.index_stride];
    visit(items[offsets[0] + i * p.item_stride],
          p.reporter.accepts(chosen, p.table_size) ? table + offsets[2] + chosen * p.table_stride : nullptr);
  }
}

/// A thread takes U items, a block's width apart, and waits for memory twice: for all their indices, then their
/// entries.
template <class T, class I, int Rank, int U>
__global__ void gather(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  T* items = p.items;
  const i64* index = p.index;
  const T* table = p.table;
  const I first = I(blockIdx.x) * I(blockDim.x) * U + I(threadIdx.x), count = I(p.loop.count);
  if (first >= count) return;
  I offsets[U][3] = {};
  i64 chosen[U];
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const I position = first + u * I(blockDim.x);
    advance<Rank, 1>(p.loop, position < count ? position : first, offsets[u]);
    chosen[u] = index[offsets[u][1]];
  }
  bool held[U];
#pragma unroll
  for (int u = 0; u < U; ++u) held[u] = p.reporter.accepts(chosen[u], p.table_size);
  T entries[U];
#pragma unroll
  for (int u = 0; u < U; ++u) entries[u] = held[u] ? table[offsets[u][2] + chosen[u] * p.table_stride] : T{};
#pragma unroll
  for (int u = 0; u < U; ++u) {
    if (first + u * I(blockDim.x) < count) items[offsets[u][0]] = entries[u];
  }
}

template <class W>
void add_atomically(W* total, W term) {
  if constexpr (kSame<W, i64>) {
    atomicAdd(reinterpret_cast<u64*>(total), u64(term));
  } else {
    atomicAdd(total, term);
  }
}

template <class T, class I, int Rank>
__global__ void scatter_add(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  for_each_pair<const T, Wide<T>, I, Rank>(p, [](const T& item, Wide<T>* entry) {
    if (entry != nullptr) add_atomically(entry, convert<Wide<T>>(item));
  });
}

/// One long line of items for a short table, as in a histogram. So that not all threads queue for the same addresses,
/// each block adds into a table of its own in shared memory first. If the items are all `Equal` it only counts them.
template <class T, bool Equal>
__global__ void scatter_add_by_blocks(const __grid_constant__ IndexParams<size_class(3, 1)> p) {
  using Tally = Choose<Equal, u32, Wide<T>>;
  extern __shared__ __align__(8) u8 own_table[];
  Tally* tallies = reinterpret_cast<Tally*>(own_table);
  const T* items = p.items;
  const i64* index = p.index;
  Wide<T>* table = p.table;
  for (int bin = threadIdx.x; bin < p.table_size; bin += blockDim.x) tallies[bin] = 0;
  __syncthreads();
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < p.length; i += i64(gridDim.x) * blockDim.x) {
    const i64 chosen = index[i * p.index_stride];
    const Tally term = Equal ? Tally(1) : convert<Tally>(items[i * p.item_stride]);
    if (p.reporter.accepts(chosen, p.table_size)) add_atomically(tallies + (chosen - p.reporter.first), term);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < p.table_size; bin += blockDim.x) {
    const Wide<T> total = mul(Wide<T>(tallies[bin]), Equal ? convert<Wide<T>>(items[0]) : 1);
    if (tallies[bin] != 0) add_atomically(table + (bin + p.reporter.first) * p.table_stride, total);
  }
}

template <class T, class I, int Rank>
__global__ void scatter_add_in_order(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  for_each_pair<const T, Wide<T>, I, Rank>(p, [](const T& item, Wide<T>* entry) {
    if (entry != nullptr) *entry = scalar::add(*entry, convert<Wide<T>>(item));
  });
}

template <class T, class I, int Rank>
__global__ void scatter(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  for_each_pair<const T, T, I, Rank>(p, [](const T& item, T* entry) {
    if (entry != nullptr) *entry = item;
  });
}

/// Copies the indices, with `size` in place of each that is bad or that comes again later in its row.
__global__ void drop_overwritten(const __grid_constant__ DropOverwrittenParams p) {
  const i64 *index = p.index, *order = p.order;
  i64* kept = p.kept;
  const i64 place = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (place >= p.count) return;
  const i64 row = place - place % p.length, at = row + order[place], chosen = index[at];
  const bool comes_again = place + 1 < row + p.length && index[row + order[place + 1]] == chosen;
  kept[at] = p.reporter.accepts(chosen, p.size) && !comes_again ? chosen : p.size;
}

template <class T, scalar::ReduceOp F, class I, int Rank>
__global__ void scatter_reduce(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  using Bits = scalar::Choose<sizeof(T) == 4, u32, u64>;
  for_each_pair<const T, Bits, I, Rank>(p, [](const T& item, Bits* entry) {
    if (entry == nullptr) return;
    Bits found = *entry, expected, reduced;
    do {
      expected = found;
      T value;
      memcpy(&value, &expected, sizeof(T));
      value = scalar::reduce_pair<F>(value, item);
      memcpy(&reduced, &value, sizeof(T));
      if ((F == ReduceOp::min || F == ReduceOp::max) && reduced == expected) return;  // it only gets more extreme
      found = atomicCAS(entry, expected, reduced);
    } while (found != expected);
  });
}

/// A binary search for each value. Its first steps are the same for all, and are served by the caches.
template <class T, bool OrEqual>
__global__ void count_before(const __grid_constant__ SearchParams p) {
  const T* __restrict__ sorted = p.sorted, * __restrict__ values = p.values;
  i64* counts = p.counts;
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= p.count) return;
  const T* row = sorted + (p.count == p.of_row ? 0 : i / p.of_row * p.entries);
  const Wide<T> value = convert<Wide<T>>(values[i]);
  i64 count = 0;
  for (i64 left = p.entries; left > 0; left /= 2) {
    const Wide<T> entry = convert<Wide<T>>(row[count + left / 2]);
    if (OrEqual ? entry <= value : entry < value) count += left - left / 2;
  }
  counts[i] = value != value ? p.entries : count;
}

}  // namespace ferry::device
