// A scan with any associative function (kernels/ops/prefix.h). A *team* takes one chunk of a line, a tile at a time.
// It is one thread, where lines are short or lie side by side, and otherwise a warp or the whole block.
//
// 1. Each warp loads its part of the tile, in rounds of 32 neighbours.
// 2. It scans each round with shuffles, doubling the distance each time, and joins it to the rounds before.
// 3. It joins those to the warps before its own, and to the earlier tiles.
//
// If lines are too few to fill the GPU they are cut into chunks, and scanned by "reduce, then scan" (Merrill and
// Grimshaw, "Parallel Scan for Stream Architectures", 2009): a first launch finds each chunk's total, and in the second
// a team starts from the totals before its own. Unlike a look-back, that repeats to the bit.
#pragma once

#include "kernels/cuda/device/common/common.cuh"
#include "kernels/cuda/device/params/scan.cuh"
#include "kernels/ops/prefix.h"

namespace ferry::device {

/// The value that thread `lane` of the warp has.
template <class T>
__forceinline__ T from_lane(T value, int lane) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(~0U, word, lane);
  memcpy(&value, words, sizeof(T));
  return value;
}

/// `Size` is 1, 32 or kScanThreads.
template <Running F, class W, int Size>
struct ScanTeam {
  using P = Prefix<F, W>;
  static_assert(sizeof(P) <= kPrefixBytes);
  static constexpr int kLanes = Size < 32 ? Size : 32;

  /// Where this thread's element of a round lies in a tile of `Rounds`.
  template <int Rounds>
  static int place(int round) {
    return (threadIdx.x % Size / kLanes * Rounds + round) * kLanes + threadIdx.x % kLanes;
  }

  /// Replaces each element of a tile with its prefix, and moves `carried` from before the tile to after it.
  template <int Rounds>
  __forceinline__ static void scan(P (&tile)[Rounds], P& carried) {
    P of_warp = Size > 32 ? P() : carried;
#pragma unroll
    for (P& element : tile) {
      element = of_warp.then(scan_round<Rounds>(element));
      of_warp = Size == 1 ? element : from_lane(element, 31);
    }
    if constexpr (Size <= 32) {
      carried = of_warp;
    } else {
      __shared__ u64 totals[Size / 32][kPrefixBytes / 8];
      __syncthreads();  // an earlier call may still be reading
      if (threadIdx.x % 32 == 0) memcpy(totals[threadIdx.x / 32], &of_warp, sizeof(P));
      __syncthreads();
      P before = carried;
#pragma unroll
      for (int warp = 0; warp < Size / 32; ++warp) {
        if (warp == threadIdx.x / 32) before = carried;
        memcpy(&of_warp, totals[warp], sizeof(P));
        carried = carried.then(of_warp);
      }
#pragma unroll
      for (P& element : tile) element = before.then(element);
    }
  }

 private:
  template <int Rounds>
  __forceinline__ static P scan_round(P element) {
    const int lane = threadIdx.x % kLanes;
    if constexpr (F == Running::count && kLanes == 32 && Rounds > 1) {  // a tile's elements are 0 or 1
      return {__popc(__ballot_sync(~0U, element.total != 0) << (31 - lane))};
    }
#pragma unroll
    for (int gap = 1; gap < kLanes; gap *= 2) {
      const P joined = from_lane(element, lane >= gap ? lane - gap : lane).then(element);
      if (lane >= gap) element = joined;
    }
    return element;
  }
};

/// The first of two launches has `Totals`.
template <Running F, class In, class Out, int Rank, int Size, bool Totals>
__global__ void __launch_bounds__(kScanThreads)
    prefix_scan(const __grid_constant__ PrefixScanParams<size_class(3, Rank)> p) {
  using W = Wide<In>;
  using Team = ScanTeam<F, W, Size>;
  using P = Prefix<F, W>;
  const i64 team = i64(blockIdx.x) * (kScanThreads / Size) + threadIdx.x / Size;
  const i64 line = Size < kScanThreads ? team : team / p.chunks, chunk = Size < kScanThreads ? 0 : team % p.chunks;
  if (line >= p.lines.count) return;
  i64 offsets[3] = {};
  advance<Rank, 1>(p.lines, line, offsets);
  const In* in = static_cast<const In*>(p.in.get()) + offsets[0];
  Out* out = static_cast<Out*>(p.out.get()) + offsets[1];
  const In* factors = p.extra;
  i64* positions = p.extra;
  P* totals = p.totals;

  // A place beyond the end holds the prefix of nothing.
  P carried;
  if constexpr (!Totals && Size == kScanThreads) {
    for (i64 start = 0; start < chunk; start += Size) {
      P earlier[1];
      if (start + threadIdx.x < chunk) earlier[0] = totals[line * p.chunks + start + threadIdx.x];
      Team::scan(earlier, carried);
    }
  }
  constexpr bool kInAnyOrder = Totals && (F == Running::sum || F == Running::count);
  P own[1];
  const i64 end = minimum((chunk + 1) * p.chunk, p.length);
  for (i64 start = chunk * p.chunk; start < end; start += Size * kScanRounds) {
    // Places within a tile take 32 bits.
    const int in_tile = int(minimum<i64>(end - start, Size * kScanRounds));
    const In* tile_in = in + start * p.in_stride;
    W values[kScanRounds];
    P tile[kScanRounds];
#pragma unroll
    for (int round = 0; round < kScanRounds; ++round) {
      const int wanted = Team::template place<kScanRounds>(round), place = min(wanted, in_tile - 1);
      const i64 i = start + place;
      values[round] = convert<W>(tile_in[place * p.in_stride]);
      const W factor = F == Running::linear && i > 0 ? convert<W>(factors[offsets[2] + (i - 1) * p.extra_stride]) : 0;
      tile[round] = wanted < in_tile ? P::of(values[round], factor, i) : P();
      if constexpr (kInAnyOrder) own[0] = own[0].then(tile[round]);
    }
    if constexpr (!kInAnyOrder) Team::scan(tile, carried);
#pragma unroll
    for (int round = 0; round < kScanRounds; ++round) {
      const int place = Team::template place<kScanRounds>(round);
      const i64 i = start + place;
      if (Totals || place >= in_tile) continue;
      const P& prefix = tile[round];
      if constexpr (F == Running::count) {
        if (values[round] != 0 && prefix.total <= p.listed) out[(prefix.total - 1) * p.out_stride] = i;
      } else {
        out[i * p.out_stride] = convert<Out>(prefix.result());
      }
      if constexpr (F == Running::min || F == Running::max)
        positions[offsets[2] + i * p.extra_stride] = prefix.position;
    }
  }
  if constexpr (kInAnyOrder) Team::scan(own, carried);
  if (Totals && threadIdx.x == 0) totals[team] = carried;
}

}  // namespace ferry::device
