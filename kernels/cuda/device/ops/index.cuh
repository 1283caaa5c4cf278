// Gather and the scatters. A thread takes one item, or one whole line of items when they must come in a fixed order. It
// reads the item's index, reports it if it is out of range, and otherwise copies from the table or writes into it.
// So that the last of equal indices wins in a long line too, the line is sorted and the others are dropped first.
#pragma once

#include "kernels/cuda/device/common/overlap.cuh"
#include "kernels/cuda/device/params/index.cuh"

namespace ferry::device {

/// Calls `visit(item, table element)` along this thread's line. The element is null where the index is bad, or
/// names an entry of another rank.
template <class Item, class Entry, class I, int Rank, int Class, class Visit>
void for_each_pair(const IndexParams<Class>& p, Visit visit) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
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

template <class T, class I, int Rank>
__global__ void gather(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  for_each_pair<T, const T, I, Rank>(p, [](T& item, const T* entry) { item = entry ? *entry : T{}; });
}

template <class T, class I, int Rank>
__global__ void scatter_add(const __grid_constant__ IndexParams<size_class(3, Rank)> p) {
  for_each_pair<const T, Wide<T>, I, Rank>(p, [](const T& item, Wide<T>* entry) {
    if (entry == nullptr) return;
    if constexpr (kReal<Wide<T>>) {
      atomicAdd(entry, convert<Wide<T>>(item));
    } else {
      atomicAdd(reinterpret_cast<u64*>(entry), u64(convert<i64>(item)));
    }
  });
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
      found = atomicCAS(entry, expected, reduced);
    } while (found != expected);
  });
}

}  // namespace ferry::device
