// The forward pass of device/ops/attention.cuh. Each row keeps a level, which is about its greatest score so far, and
// the sums of exp(score - level) and of the values weighted so. When the level rises, both sums are scaled down.
#pragma once

#include "kernels/cuda/device/ops/attention_passes.cuh"

namespace ferry::device {

template <class V>
struct Attend : OverKeys<V> {
  using Base = OverKeys<V>;
  using Base::Base, Base::job, Base::head, Base::tile, Base::kPanels;
  using T = typename V::T;
  using Tile = typename V::Tile;
  static constexpr AttentionFootprint kFootprint = kAttendFootprint;

  Square mixed[kPanels];
  f32 level[2], total[2];  // of each row; `total` is this thread's part

  template <class Copier>
  __forceinline__ void fetch_own(int group, Tile* to, const Copier& copy) const {
    this->fetch(to, {job.q, head, this->first_tile + group}, copy);
  }

  __forceinline__ void prepare() {
#pragma unroll
    for (Square& panel : mixed) panel = {};
    level[0] = level[1] = kLowestLevel;
    total[0] = total[1] = 0;
  }

  void start(Tile* /*own*/) {}

  __forceinline__ void take(const Step& step, const typename Base::Rules& rules, Tile* own, Tile* streamed,
                            const QueryStats& /*stats*/) {
    clear_unfilled<V>(job, head, step.key_tile, streamed);
    Square scores;
    // q stays in shared memory. If it is held in registers across the loop, CUDA 13.0 reuses those after the first
    // wgmma.
    V::Cores::run([&] { this->times_transposed(scores, own, streamed); });
    scores.pin();
    rules.apply(scores);
    weigh(scores);
    const auto kept = rules.kept();
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) scores.at[i] = kept[i] ? scores.at[i] : 0;
    const auto weights = Fragment<T>::rounded(scores.at);
    pin(mixed);
    V::Cores::run([&] { this->add_product(mixed, weights, streamed + kPanels); });
    pin(mixed);
  }

  // The quick way leaves a row's level as it is, and scales a score and takes the level off in one instruction. It will
  // do for halves unless a weight would pass 2^8, or the level is so large that its rounding would show.
  __forceinline__ void weigh(Square& scores) {
    const f32 scale = V::scale_in_exp2(job);
    f32 peak[2] = {scores.at[0], scores.at[2]}, shift[2] = {level[0] * scale, level[1] * scale};
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      peak[Square::which_row(i)] = fmaxf(peak[Square::which_row(i)], scores.at[i]);
    }
    const auto is_quick = [&](int row) { return (peak[row] * scale < shift[row] + 8) & (fabsf(shift[row]) < 4096); };
    if (!kHalf<T> || !__all_sync(~0U, is_quick(0) & is_quick(1))) {
      f32 fading[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const f32 raised = fmaxf(level[row], reduce_in_warp(ReduceOp::max, peak[row], kQuad));
        fading[row] = power_of_two((level[row] - raised) * scale);
        level[row] = raised;
        total[row] *= fading[row];
        shift[row] = 0;
      }
      scale_rows(mixed, fading[0], fading[1]);
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) scores.at[i] -= level[Square::which_row(i)];
    }
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      scores.at[i] = power_of_two(fmaf(scores.at[i], scale, -shift[Square::which_row(i)]));
      total[Square::which_row(i)] += scores.at[i];
    }
  }

  __forceinline__ void finish(Tile* own) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      total[row] = reduce_in_warp(ReduceOp::sum, total[row], kQuad);
      if (threadIdx.x % kQuad == 0 && this->query(row) < job.queries) {
        if constexpr (V::kTwoTerms) {
          *this->log_sum(row, 0) = level[row];
          *this->log_sum(row, 1) = logf(total[row]);
        } else {
          *this->log_sum(row, 0) = level[row] * job.scale + __logf(total[row]);
        }
      }
      total[row] = total[row] == 0 ? 0 : __fdividef(job.dropout.factor, total[row]);  // a row of -inf gives zeros
    }
    scale_rows(mixed, total[0], total[1]);
    V::Cores::write(mixed, own, {job.out, head, tile}, 0);
  }
};

}  // namespace ferry::device
