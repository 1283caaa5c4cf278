// A stable merge sort of each row. A value becomes an unsigned key, and ties go by column, so no two entries are equal.
//
// 1. sort_tiles: each thread sorts a few entries in its registers, and the block merges those in shared memory.
// 2. merge_pairs, pass after pass: each block makes one tile of the merge of two runs.
// 3. Or, if the entries are too few to fill the GPU, merge_by_ranks joins many runs at once: an entry's new place is
//    its own plus the number of entries that precede it in each other run, found by binary search.
//
// Threads and blocks find their shares of a merge as in Odeh et al., "Merge Path: Parallel Merging Made Simple", 2012.
// Only the first `kept` of a run go on, which makes a top-k cheap.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/sort.cuh"

namespace ferry::device {

/// As large as two keys, which is what the host allots.
template <class Key>
struct alignas(2 * sizeof(Key)) Ranked {
  u32 column;
  Key key;

  /// It comes after every entry of a row.
  static Ranked absent() { return {~0U, ~Key(0)}; }

  bool operator<(const Ranked& other) const {
    if constexpr (sizeof(Key) == 4) return (u64(key) << 32 | column) < (u64(other.key) << 32 | other.column);
    return key < other.key || (key == other.key && column < other.column);
  }
};

/// Keys are in the order of their values, with NaN last and the two zeros equal. A half type leaves the low bits zero.
template <class Key, class T>
Key key_of(T stored) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  Wide<T> value = convert<Wide<T>>(stored);
  if constexpr (kReal<Wide<T>>) {
    if (value != value) return ~Key(0);
    if (value == 0) return kSign;
    Key bits;
    memcpy(&bits, &value, sizeof(Key));
    return (bits & kSign) != 0 ? Key(0) - bits : bits | kSign;
  } else {
    return kSame<T, u32> ? Key(value) : Key(value) ^ kSign;
  }
}

template <class T, class Key>
T value_of(Key key) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (kReal<Wide<T>>) {
    const Key bits = (key & kSign) != 0 ? key ^ kSign : Key(0) - key;
    Wide<T> value;
    memcpy(&value, &bits, sizeof(Key));
    return convert<T>(value);
  } else {
    return T(kSame<T, u32> ? key : key ^ kSign);
  }
}

template <class Key>
void put(const SortParams& p, Ranked<Key> entry, i64 row, i64 place) {
  Ranked<Key>* __restrict__ runs = p.runs;
  i64* __restrict__ indices = p.indices;
  if (indices != nullptr) {
    indices[row * p.kept + place] = entry.column;
  } else {
    runs[row * p.columns + place] = entry;
  }
}

/// A block's entries in shared memory. A gap after each thread's share keeps the shares in different banks.
template <class Key, int Threads = kSortThreads>
struct SortTile {
  using Share = Ranked<Key>[kSortedByThread];
  Ranked<Key> entries[Threads * (kSortedByThread + 1)];

  Ranked<Key>& operator[](u32 place) { return entries[place + place / kSortedByThread]; }

  /// All threads call it, and may then read any place.
  __forceinline__ void replace_with(const Share& own) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSortedByThread; ++i) (*this)[threadIdx.x * kSortedByThread + i] = own[i];
    __syncthreads();
  }

  /// The entries from `skipped` on of the merge of the runs [first, second) and [second, end).
  __forceinline__ void merge(int first, int second, int end, int skipped, Share& own) {
    int low = max(skipped - (end - second), 0);  // how many of those skipped are of the first run
    for (int high = min(skipped, second - first); low < high;) {
      const int middle = (low + high) / 2;
      const bool is_skipped = (*this)[first + middle] < (*this)[second + skipped - 1 - middle];
      low = is_skipped ? middle + 1 : low;
      high = is_skipped ? high : middle;
    }
    const auto head = [&](int place, int limit) { return place < limit ? (*this)[place] : Ranked<Key>::absent(); };
    int left = first + low, right = second + skipped - low;
    Ranked<Key> a = head(left, second), b = head(right, end);
#pragma unroll
    for (Ranked<Key>& next : own) {
      const bool from_right = b < a;
      next = from_right ? b : a;
      left += from_right ? 0 : 1;
      right += from_right ? 1 : 0;
      const Ranked<Key> following = head(from_right ? right : left, from_right ? end : second);
      a = from_right ? a : following;
      b = from_right ? following : b;
    }
  }
};

/// `run` is a power of two from kSortedByThread to a block's entries. A row's last run may be short.
template <class T, class Key, int Threads>
__global__ void __launch_bounds__(Threads) sort_tiles(const __grid_constant__ SortParams p) {
  const T* __restrict__ values = p.from;
  constexpr int kEntries = Threads * kSortedByThread;
  __shared__ SortTile<Key, Threads> tile;
  // A block has several whole rows, or one run of a row.
  const int run = int(p.run), bits = __ffs(run) - 1;
  const u32 runs_of_row = u32((p.columns + run - 1) >> bits);
  const i64 first_row = i64(blockIdx.x / runs_of_row) * (kEntries >> bits), start = i64(blockIdx.x % runs_of_row) * run;
#pragma unroll
  for (int i = 0; i < kSortedByThread; ++i) {
    const int place = i * Threads + threadIdx.x;
    const i64 row = first_row + (place >> bits), column = start + (place & (run - 1));
    const Key key = key_of<Key>(values[minimum(row, p.rows - 1) * p.columns + minimum(column, p.columns - 1)]);
    tile[place] = column < p.columns ? Ranked<Key>{u32(column), p.descending ? ~key : key} : Ranked<Key>::absent();
  }
  __syncthreads();

  const int own_first = threadIdx.x * kSortedByThread;
  Ranked<Key> own[kSortedByThread];
#pragma unroll
  for (int i = 0; i < kSortedByThread; ++i) own[i] = tile[own_first + i];
  // Batcher's network, in which each merge begins by mirroring, so that every exchange moves the later entry up.
  static_assert(kSortedByThread == 8);
  constexpr int kPartners[] = {1, 3, 1, 7, 2, 1};
#pragma unroll
  for (const int partner : kPartners) {
#pragma unroll
    for (int i = 0; i < kSortedByThread; ++i) {
      if ((i ^ partner) < i) continue;
      const Ranked<Key> a = own[i], b = own[i ^ partner];
      own[i] = b < a ? b : a;
      own[i ^ partner] = b < a ? a : b;
    }
  }
  tile.replace_with(own);
  for (int sorted = kSortedByThread; sorted < run; sorted *= 2) {
    const int first = own_first & -(2 * sorted);
    tile.merge(first, first + sorted, first + 2 * sorted, own_first - first, own);
    tile.replace_with(own);
  }
  for (int place = threadIdx.x; place < kEntries; place += Threads) {
    const i64 row = first_row + (place >> bits), rank = place & (run - 1);
    if (row < p.rows && rank < p.kept && start + rank < p.columns) put(p, tile[place], row, start + rank);
  }
}

/// How many of the first `skipped` entries of a merge are of `a`. The warp tries 32 answers at a time.
template <class Key>
i64 split_of_merge(const Ranked<Key>* a, i64 in_a, const Ranked<Key>* b, i64 in_b, i64 skipped) {
  i64 low = maximum<i64>(skipped - in_b, 0), high = minimum(skipped, in_a);
  while (low < high) {
    const i64 step = (high - low + 31) / 32, tried = low + (threadIdx.x % 32 + 1) * step - 1;
    low += step * __popc(__ballot_sync(~0U, tried < high && a[tried] < b[skipped - 1 - tried]));
    high = minimum(high, low + step - 1);
  }
  return low;
}

/// Two runs of `run` columns become one.
template <class Key>
__global__ void __launch_bounds__(kSortThreads) merge_pairs(const __grid_constant__ SortParams p) {
  __shared__ SortTile<Key> tile;
  __shared__ i64 splits[2];
  const u32 pairs = u32((p.columns + 2 * p.run - 1) / (2 * p.run));
  const u32 tiles = u32((minimum(2 * p.run, p.kept) + kSortTile - 1) / kSortTile);
  const i64 row = blockIdx.x / tiles / pairs, start = blockIdx.x / tiles % pairs * 2 * p.run;
  const i64 held = minimum(p.run, p.kept), in_a = minimum(held, p.columns - start);
  const i64 in_b = maximum<i64>(minimum(held, p.columns - start - p.run), 0);
  const i64 skipped = i64(blockIdx.x % tiles) * kSortTile;
  const int count = int(minimum<i64>(maximum<i64>(minimum(in_a + in_b, p.kept) - skipped, 0), kSortTile));
  if (count == 0) return;
  const Ranked<Key>* __restrict__ a = static_cast<const Ranked<Key>*>(p.from.get()) + row * p.columns + start;
  const Ranked<Key>* __restrict__ b = a + p.run;
  if (const int warp = threadIdx.x / 32; warp < 2) {
    const i64 split = split_of_merge(a, in_a, b, in_b, skipped + warp * count);
    if (threadIdx.x % 32 == 0) splits[warp] = split;
  }
  __syncthreads();

  const i64 first_of_a = splits[0];
  const int of_a = int(splits[1] - first_of_a);
  Ranked<Key> own[kSortedByThread];
#pragma unroll
  for (int i = 0; i < kSortedByThread; ++i) {
    const int place = min(i * kSortThreads + int(threadIdx.x), count - 1);
    own[i] = *(place < of_a ? a + first_of_a + place : b + (skipped - first_of_a) + (place - of_a));
  }
#pragma unroll
  for (int i = 0; i < kSortedByThread; ++i) tile[i * kSortThreads + threadIdx.x] = own[i];
  __syncthreads();
  tile.merge(0, of_a, count, min(int(threadIdx.x) * kSortedByThread, count), own);
  tile.replace_with(own);
  for (int place = threadIdx.x; place < count; place += kSortThreads) put(p, tile[place], row, start + skipped + place);
}

/// kRankedWays runs of `run` columns become one. Each of the 32 values of threadIdx.x takes one of a run's kept
/// entries, and threadIdx.y one of the other runs to search.
template <class Key>
__global__ void merge_by_ranks(const __grid_constant__ SortParams p) {
  const i64 columns = p.columns, run = p.run, held = minimum(run, p.kept), runs_of_row = (columns + run - 1) / run;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 place = thread % held, own = thread / held % runs_of_row, row = thread / held / runs_of_row;
  const bool exists = row < p.rows && own * run + place < columns;
  const Ranked<Key>* __restrict__ from = p.from;
  const Ranked<Key> entry = exists ? from[row * columns + own * run + place] : Ranked<Key>::absent();

  const i64 other = (own ^ (threadIdx.y + 1)) * run;
  u32 preceding = 0;
  for (u32 high = exists ? u32(maximum<i64>(minimum(held, columns - other), 0)) : 0; preceding < high;) {
    const u32 middle = preceding + (high - preceding) / 2;
    if (from[row * columns + other + middle] < entry) {
      preceding = middle + 1;
    } else {
      high = middle;
    }
  }
  __shared__ u32 of_run[kRankedWays - 1][32];
  of_run[threadIdx.y][threadIdx.x] = preceding;
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int way = 1; way < kRankedWays - 1; ++way) preceding += of_run[way][threadIdx.x];
  if (exists && place + preceding < p.kept) put(p, entry, row, (own & -kRankedWays) * run + place + preceding);
}

}  // namespace ferry::device
