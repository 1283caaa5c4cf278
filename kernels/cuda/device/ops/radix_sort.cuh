// A stable sort of long rows by one byte of the keys at a time, from the lowest: Adinets and Merrill, "Onesweep: A
// Faster Least Significant Digit Radix Sort for GPUs", 2022.
//
// count_digits makes a histogram of each digit. Then each launch of sort_by_digit moves the entries once, tile by tile:
// 1. Each warp ranks its entries among those with the same digit, and the block orders its tile in shared memory.
// 2. It publishes how many entries it has of each digit, and adds up the counts of the tiles before it, until it meets
//    one that has already published such a sum. Tiles are taken in order, so those before it are running.
// 3. It writes each digit's entries behind theirs.
//
// A digit that all keys of a row share is skipped, so small integers and half types take few passes.
#pragma once

#include "kernels/cuda/device/common/block_sum.cuh"
#include "kernels/cuda/device/ops/sort.cuh"

namespace ferry::device {

template <class Key>
u32 digit_of(Key key, int digit) {
  return u32(key >> 8 * digit) % kDigitValues;
}

/// A thread's share of a tile. Each warp has one stretch of it, in rounds of 32 neighbours.
template <class Key>
struct RadixShare {
  static constexpr int kDigits = sizeof(Key), kRounds = radix_rounds(sizeof(Key)), kTile = kRounds * kDigitValues;

  RadixShare(const RadixSortParams& p, u32 tile)
      : row_start(blockIdx.x / p.tiles * p.columns),
        first(tile * kTile),
        count(int(minimum<i64>(p.columns - first, kTile))) {}

  static int place(int round) { return (threadIdx.x / 32 * kRounds + round) * 32 + threadIdx.x % 32; }
  bool has(int round) const { return place(round) < count; }

  /// A place beyond the end repeats the last.
  i64 offset(int round) const { return row_start + first + min(place(round), count - 1); }

  template <class T>
  __forceinline__ void keys_from_values(const RadixSortParams& p, Key (&keys)[kRounds]) const {
    const T* __restrict__ values = p.values;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      keys[round] = key_of<Key>(values[offset(round)]) ^ (p.descending ? ~Key(0) : 0);
  }

  i64 row_start;
  u32 first;
  int count;
};

template <class T, class Key>
__global__ void __launch_bounds__(kDigitValues) count_digits(const __grid_constant__ RadixSortParams p) {
  using Share = RadixShare<Key>;
  __shared__ u32 counts[Share::kDigits][kDigitValues];
  const Share own(p, blockIdx.x % p.tiles);
  Key keys[Share::kRounds];
  own.template keys_from_values<T>(p, keys);
  for (auto& of_digit : counts) of_digit[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Share::kRounds * Share::kDigits; ++i) {
    const int round = i / Share::kDigits, digit = i % Share::kDigits;
    if (own.has(round)) atomicAdd(&counts[digit][digit_of(keys[round], digit)], 1);
  }
  __syncthreads();
  u32* histograms = p.histograms;
  for (int digit = 0; digit < Share::kDigits; ++digit) {
    if (const u32 count = counts[digit][threadIdx.x]; count != 0)
      atomicAdd(histograms + (blockIdx.x / p.tiles * Share::kDigits + digit) * kDigitValues + threadIdx.x, count);
  }
}

/// The lanes of the warp that have the same `value` as this one.
inline u32 lanes_with_digit(u32 value) {
  u32 lanes = ~0U;
#pragma unroll
  for (u32 bit = 1; bit < kDigitValues; bit *= 2) {
    const u32 with_bit = __ballot_sync(~0U, value & bit);
    lanes &= (value & bit) != 0 ? with_bit : ~with_bit;
  }
  return lanes;
}

/// One value of the digit, in the tiles of a row. A word's upper half says what its lower half holds, and for which
/// pass, so that the words are cleared only once.
struct PublishedCounts {
  volatile u64* words;
  u32 tile, of_one_tile;  // the tag of a tile's own count; that of a sum is the next

  void publish(u32 count, bool is_sum) const {
    words[i64(tile) * kDigitValues] = u64(of_one_tile + is_sum) << 32 | count;
  }

  u32 sum_of_earlier_tiles() const {
    constexpr int kAtOnce = 4;
    u32 sum = 0;
    for (int left = tile; left > 0;) {
      u64 seen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) seen[i] = words[i64(max(left - 1 - i, 0)) * kDigitValues];
#pragma unroll
      for (const u64 word : seen) {
        if (left == 0 || word >> 32 < of_one_tile) break;
        sum += u32(word);
        left = word >> 32 > of_one_tile ? 0 : left - 1;
      }
    }
    return sum;
  }
};

/// Where a thread takes one value of the digit, that is threadIdx.x. The result is indices if `ByIndex`, or values.
template <class T, class Key, bool ByIndex = true>
__global__ void __launch_bounds__(kDigitValues, ByIndex ? 3 : 4)
    sort_by_digit(const __grid_constant__ RadixSortParams p) {
  using Share = RadixShare<Key>;
  constexpr int kWarps = kDigitValues / 32;
  __shared__ Key ordered_keys[Share::kTile];
  __shared__ u32 ordered_columns[ByIndex ? Share::kTile : 1], taken_tile, shifts[kDigitValues];
  __shared__ u16 places[kWarps][kDigitValues];  // each warp's count of each value, and later where they go in the tile
  const i64 row = blockIdx.x / p.tiles;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  const u32* histograms =
      static_cast<const u32*>(p.histograms.get()) + row * Share::kDigits * kDigitValues + threadIdx.x;
  u32 in_row[Share::kDigits], passes = 0;  // a bit for each digit that is not skipped
#pragma unroll
  for (int digit = 0; digit < Share::kDigits; ++digit) in_row[digit] = histograms[digit * kDigitValues];
  if (threadIdx.x == 0) taken_tile = atomicAdd(static_cast<u32*>(p.taken.get()) + row * Share::kDigits + p.digit, 1);
  for (auto& of_warp : places) of_warp[threadIdx.x] = 0;
#pragma unroll
  for (int digit = 0; digit < Share::kDigits; ++digit) passes |= !__syncthreads_or(in_row[digit] == p.columns) << digit;
  if (passes == 0) passes = 1;  // equal keys still need their result written
  if ((passes >> p.digit & 1) == 0) return;
  const int pass = __popc(passes & ((1 << p.digit) - 1));

  // Each pass reads the half of the scratch memory that the one before it wrote.
  const Share own(p, taken_tile);
  const i64 written = pass % 2 * p.rows * p.columns, read = p.rows * p.columns - written;
  Key* all_keys = p.keys;
  u32* all_columns = p.origins;
  Key keys[Share::kRounds];
  u32 columns[Share::kRounds], ranks[Share::kRounds];
  if (pass == 0) own.template keys_from_values<T>(p, keys);
#pragma unroll
  for (int round = 0; round < Share::kRounds; ++round) {
    if (pass > 0) keys[round] = all_keys[read + own.offset(round)];
    if (ByIndex) columns[round] = pass > 0 ? all_columns[read + own.offset(round)] : own.first + Share::place(round);
  }

#pragma unroll
  for (int round = 0; round < Share::kRounds; ++round) {
    if (!own.has(round)) keys[round] = ~Key(0);  // and so it stays at the end
    const u32 value = digit_of(keys[round], p.digit), fellows = lanes_with_digit(value);
    ranks[round] = places[warp][value] + __popc(fellows & ((1U << lane) - 1));
    __syncwarp();
    if (fellows >> lane == 1) places[warp][value] = ranks[round] + 1;
    __syncwarp();
  }
  __syncthreads();

  u32 in_tile = 0;
  for (auto& of_warp : places) in_tile += of_warp[threadIdx.x];
  const PublishedCounts earlier{static_cast<u64*>(p.published.get()) + row * p.tiles * kDigitValues + threadIdx.x,
                                taken_tile, u32(2 * pass + 1)};
  earlier.publish(in_tile, false);
  // One sum finds the entries with a lower digit both in the row and in the tile.
  const u64 lower = sum_of_earlier_threads<kDigitValues>(u64(histograms[p.digit * kDigitValues]) << 32 | in_tile);
  u32 next = u32(lower);
  for (auto& of_warp : places) {
    const u32 count = of_warp[threadIdx.x];
    of_warp[threadIdx.x] = next;
    next += count;
  }
  __syncthreads();
#pragma unroll
  for (int round = 0; round < Share::kRounds; ++round) {
    const u32 place = places[warp][digit_of(keys[round], p.digit)] + ranks[round];
    ordered_keys[place] = keys[round];
    if (ByIndex) ordered_columns[place] = columns[round];
  }
  const u32 before = earlier.sum_of_earlier_tiles();
  earlier.publish(before + in_tile, true);
  shifts[threadIdx.x] = u32(lower >> 32) + before - u32(lower);
  __syncthreads();

  i64* indices = p.result;
  T* sorted = p.result;
  const bool is_last = passes >> p.digit == 1;
#pragma unroll 4
  for (int place = threadIdx.x; place < own.count; place += kDigitValues) {
    const Key key = ordered_keys[place];
    const u32 rank = place + shifts[digit_of(key, p.digit)];
    if (!is_last) {
      all_keys[written + own.row_start + rank] = key;
      if (ByIndex) all_columns[written + own.row_start + rank] = ordered_columns[place];
    } else if (!ByIndex) {
      sorted[own.row_start + rank] = value_of<T>(key);
    } else if (rank < p.kept) {
      indices[row * p.kept + rank] = ordered_columns[place];
    }
  }
}

}  // namespace ferry::device
