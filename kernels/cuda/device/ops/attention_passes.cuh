// What the passes of device/ops/attention.cuh share: which tiles a warpgroup owns, and which it steps through.
#pragma once

#include "kernels/cuda/device/ops/attention_scores.cuh"

namespace ferry::device {

inline int count_of(AttentionHead heads) { return heads.batch * heads.key_head * heads.member; }

inline AttentionHead head_at(u32 index, AttentionHead heads) {
  const u32 outer = heads.member == 1 ? index : index / heads.member, batch = outer / heads.key_head;
  return {int(batch), int(outer - batch * heads.key_head), int(index - outer * heads.member)};
}

/// The head and the tiles that a block owns, one for each of its warpgroups.
template <class V>
struct Owner {
  using Variant = V;
  using Cores = typename V::Cores;
  using Tile = typename V::Tile;
  static constexpr int kPanels = V::kPanels, kGroups = V::kBlock.groups;

  /// Whether a warpgroup often meets a step that is wholly hidden: one that is there for its neighbour.
  static constexpr bool kSkips = kGroups > 1;

  const AttentionParams& job;
  AttentionHead head;
  int first_tile, tile;  // of the block, and of this warpgroup

  /// The heads that the L2 cache holds go together, and among them the blocks that have the most steps if attention is
  /// causal go first, so that the GPU ends on short ones.
  __forceinline__ Owner(const AttentionParams& job, bool last_tile_first) : job(job) {
    const u32 all_heads = count_of(job.owners), per_head = gridDim.x / all_heads, from_end = gridDim.x - 1 - blockIdx.x;
    const u32 first_head = from_end / (job.cached_heads * per_head) * job.cached_heads;
    const u32 heads = min(u32(job.cached_heads), all_heads - first_head), within = from_end - first_head * per_head;
    const u32 rank = within / heads;
    head = head_at(first_head + within % heads, job.owners);
    first_tile = (last_tile_first ? rank : per_head - 1 - rank) * kGroups;
    tile = first_tile + (kGroups == 1 ? 0 : group_in_block());
  }

  template <class Copier>
  __forceinline__ static void fetch(Tile* to, const Rows& from, const Copier& copy) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) copy(to[panel], from, panel);
  }

  /// a b^T, where each is an array of panels.
  __forceinline__ static void times_transposed(Square& sums, Tile* a, Tile* b) {
    Cores::template times_transposed<Old::dropped>(sums, a[0], b[0]);
#pragma unroll
    for (int panel = 1; panel < kPanels; ++panel) Cores::template times_transposed<Old::kept>(sums, a[panel], b[panel]);
  }

  template <int Panels>
  __forceinline__ static void add_product(Square (&sums)[Panels], const Fragment<typename V::T>& a, Tile* b) {
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) Cores::add_product(sums[panel], a, b[panel]);
  }
};

template <int Panels>
__forceinline__ void pin(Square (&sums)[Panels]) {
#pragma unroll
  for (Square& panel : sums) panel.pin();
}

template <int Panels>
__forceinline__ void scale_rows(Square (&sums)[Panels], f32 first_row, f32 second_row) {
#pragma unroll
  for (Square& panel : sums) {
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) panel.at[i] *= Square::which_row(i) == 0 ? first_row : second_row;
  }
}

/// A pass whose warpgroups own queries. It streams keys and values, from the first that any of them sees to the last.
template <class V>
struct OverKeys : Owner<V> {
  using Owner<V>::job, Owner<V>::head, Owner<V>::tile;
  using Rules = ScoreRules<V, true>;

  int first_key_tile;
  TileReach::Bounds own_bounds;

  __forceinline__ explicit OverKeys(const AttentionParams& job) : Owner<V>(job, true) {}

  /// Returns the number of steps.
  __forceinline__ int plan() {
    int first = job.keys, end = 0;
#pragma unroll
    for (int group = 0; group < V::kBlock.groups; ++group) {
      const AttentionRange any = bounds_of<V>(job, head, this->first_tile + group).any;
      if (any.end > 0) first = min(first, any.first), end = max(end, any.end);
    }
    own_bounds = bounds_of<V>(job, head, tile);
    first_key_tile = V::kLimited ? u32(first) / kTileSide : 0;
    return tiles_of(end) - first_key_tile;
  }

  Step step(int index) const { return {head, tile, first_key_tile + index}; }
  Rules rules(const Step& step) const { return {job, step, own_bounds}; }
  Step after(const Step& /*last*/, int index) const { return step(index); }

  template <class Copier>
  __forceinline__ void fetch_streamed(const Step& step, typename V::Tile* to, QueryStats& /*stats*/,
                                      const Copier& copy) const {
    this->fetch(to, {job.k, head, step.key_tile}, copy);
    this->fetch(to + V::kPanels, {job.v, head, step.key_tile}, copy);
  }

  int query(int which) const { return tile * kTileSide + Square::row(which); }
  f32* log_sum(int which, int term) const { return job.log_sum.template at<f32>(head, query(which), term); }
};

}  // namespace ferry::device
