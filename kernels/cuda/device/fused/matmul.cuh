// A matmul on Hopper's tensor cores, with a fused kernel as its epilogue. Each persistent thread block owns one strip
// of columns and goes down it a *patch* of 128 x 256 results at a time:
//
//   1. TMA loads tiles of both operands into a ring of shared-memory stages.
//   2. Two warpgroups multiply them with wgmma, add the bias, round as a separate matmul would, and write the patch to
//      shared memory.
//   3. A third warpgroup, the block's first, runs the epilogue (fused.cuh) on that patch while the others multiply the
//      next one.
#pragma once

#include "kernels/cuda/device/common/wgmma.cuh"
#include "kernels/cuda/device/fused/fused.cuh"
#include "kernels/cuda/device/params/fused_matmul.cuh"

namespace ferry::device {

/// `S` is the type of the operands and of the result, and a `Short` matmul has at most 8 tiles of terms.
template <class Part, class S, bool Short, Terms Left, Terms Right, bool Biased>
class MatmulBlock {
  static_assert(Part::kLanes * Part::V == kPatchColumns && Part::V == 8 && Part::N == 1);
  static_assert(Part::kLanes * Part::kGroups == kWarpgroupThreads);

  struct Stage {
    Tile left[kTilesDown], right[kTilesAcross];
  };

  struct Shared {
    Tile patch[kTilesDown][kTilesAcross];
    Stage stages[kMatmulStages];
    Ring<kMatmulStages, kTilesDown * 4> ring;
    Barrier written[kTilesDown], read[kTilesDown];  // of each row of the patch's tiles
  };
  static_assert(sizeof(Shared) == kMatmulSharedBytes);

 public:
  explicit MatmulBlock(void* const* blocks) : blocks_(blocks) {}

  __forceinline__ void run(const FusedMatmulParams& params) const {
    if (warp_in_block() == 0 && is_elected()) {
      shared().ring.init();
      for (Barrier& barrier : shared().written) barrier.init(kWarpgroupThreads);
      for (Barrier& barrier : shared().read) barrier.init(kWarpgroupThreads);
      publish_shared();
      for (u32 iteration = 0; iteration < kMatmulStages; ++iteration) fetch(params, iteration);
    }
    __syncthreads();
    const int group = group_in_block();
    group == 0 ? run_epilogue() : multiply_patches(params, group - 1);
  }

 private:
  static Shared& shared() {
    extern __shared__ __align__(1024) u8 memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  __forceinline__ u32 rows() const { return Part::rows(blocks_); }
  __forceinline__ u32 steps() const { return (Part::terms(blocks_) + kTileSide - 1) / kTileSide; }
  __forceinline__ u32 first_column() const { return blockIdx.x % Part::tiles(blocks_) * kPatchColumns; }
  __forceinline__ u32 first_row(u32 patch) const {
    return (blockIdx.x / Part::tiles(blocks_) + patch * Part::chunks(blocks_)) * kPatchRows;
  }

  template <Terms Layout, int Count>
  __forceinline__ static void fetch_tiles(Tile (&to)[Count], Barrier& done, const TensorMap& from, u32 first,
                                          u32 term) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const u32 place = first + i * kTileSide;
      copy_in(to[i], done, from, Layout == Terms::along ? term : place, Layout == Terms::along ? place : term);
    }
  }

  __forceinline__ void fetch(const FusedMatmulParams& params, u32 iteration) const {
    const u32 row = first_row(iteration / steps()), term = iteration % steps() * kTileSide;
    if (row >= rows()) return;
    Stage& stage = shared().stages[iteration % kMatmulStages];
    Barrier& done = shared().ring.fill(iteration, sizeof(Stage));
    fetch_tiles<Left>(stage.left, done, params.left, row, term);
    fetch_tiles<Right>(stage.right, done, params.right, first_column(), term);
  }

  __forceinline__ void multiply_patches(const FusedMatmulParams& params, int group) const {
    const Pack<u32, 4> bias = Biased ? share_of_bias(params) : Pack<u32, 4>{};
    const auto refill = [&](u32 iteration) { fetch(params, iteration); };
    u32 iteration = 0;
#pragma unroll 1
    for (u32 patch = 0; first_row(patch) < rows(); ++patch) {
      Sums<kPatchColumns> sums;
      const auto step = [&]<Old Sum>() {
        const Stage& stage = shared().stages[iteration % kMatmulStages];
        shared().ring.wait(iteration++);
        wgmma_begin();
        multiply<S, Sum>(sums, Factor<Left>{stage.left[group]}, Factor<Right>{stage.right[0]});
        wgmma_commit();
      };
      step.template operator()<Old::dropped>();
#pragma unroll 1
      for (u32 i = 1; i < steps(); ++i) {
        step.template operator()<Old::kept>();
        wgmma_wait<1>();
        shared().ring.release(iteration - 2, refill);
      }
      wgmma_wait();
      sums.pin();
      shared().ring.release(iteration - 1, refill);

      if (patch > 0) shared().read[group].wait(patch - 1);
#pragma unroll
      for (int tile = 0; tile < kTilesAcross; ++tile) {
        f32* of_tile = sums.at + tile * Sums<kTileSide>::kCount;
        if constexpr (Biased) add_bias(of_tile, bias, tile);
        Fragment<S>::rounded(of_tile).store(shared().patch[group][tile]);
      }
      shared().written[group].arrive();
    }
  }

  /// There are no registers for all the bias that a thread needs. So the 8 quads of a warp each hold that of 32
  /// columns.
  __forceinline__ Pack<u32, 4> share_of_bias(const FusedMatmulParams& params) const {
    Pack<u32, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 column = first_column() + threadIdx.x % 32 / 4 * 32 + Sums<32>::column(4 * i);
      pairs.at[i] = column < Part::columns(blocks_) ? static_cast<const u32*>(params.bias)[column / 2] : 0;
    }
    return pairs;
  }

  __forceinline__ static void add_bias(f32* sums, const Pack<u32, 4>& bias, int tile) {
    Fragment<S> spread;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int holder = threadIdx.x % 4 + (tile * 8 + i) / 4 * 4;
      spread.pairs[2 * i] = spread.pairs[2 * i + 1] = __shfl_sync(~0U, bias.at[i % 4], holder);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) sums[i] += spread[i];
  }

  /// Four warps cannot hide the time that memory takes, so a band is loaded while the one before it is computed. Beside
  /// a short matmul, which is bound by memory, it is also prefetched into L2 32 rows ahead.
  __forceinline__ void run_epilogue() const {
    constexpr u32 kBand = Part::kGroups * Part::U, kBands = kPatchRows / kBand, kAhead = 32 / kBand;
    static_assert(kAhead > 1 && kTileSide % kBand == 0);
    const auto top = [&](u32 band) { return first_row(band / kBands) + band % kBands * kBand; };
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    FusedThread<Part> thread(blocks_, blockIdx.x);
    thread.start();
    auto next = thread.load_band(top(0) < rows() ? top(0) : 0);  // in a shared kernel, a block may have no patch
#pragma unroll 1
    for (u32 band = 0; top(band) < rows(); ++band) {
      auto loaded = next;
      if (top(band + 1) < rows()) next = thread.load_band(top(band + 1));
      if (Short && top(band + kAhead) < rows()) thread.load_band(top(band + kAhead), Reach::cache);
      const u32 half = band % kBands * kBand / kTileSide, row = band * kBand % kTileSide;
      if (row == 0) shared().written[half].wait(band / kBands);
#pragma unroll
      for (int u = 0; u < Part::U; ++u) {
        const u8* piece = shared().patch[half][lane / 8].piece(row + u * Part::kGroups + warp, lane % 8);
        loaded.elements[u][0].matmul = *reinterpret_cast<const Loaded<S, 8, true>*>(piece);
      }
      if (row + kBand == kTileSide) shared().read[half].arrive();
      thread.run_band(loaded);
    }
    thread.finish();
  }

  void* const* blocks_;
};

}  // namespace ferry::device
