// What happens to a tile of scores between its matmuls, in every pass and on every GPU: the bias and the masks.
//
// Whether a key is hidden is found for runs of 16 keys of one query, a bit for each. Shuffles then hand each thread the
// bits of its own scores, whichever way round the tile lies.
#pragma once

#include "kernels/cuda/device/ops/attention_dropout.cuh"

namespace ferry::device {

/// Everything that a kernel is compiled for. No length is among it.
///
/// `Bias` is an element type, or void. `Limited` says that more than causality hides keys, so there is a table of their
/// reach (attention_reach.cuh).
template <class CoresType, int Panels, class BiasType, bool Limited, Kept Dropout, int Groups, int Stages, int Resident>
struct Variant {
  using Cores = CoresType;
  using T = typename Cores::Element;
  using Tile = typename Cores::Tile;
  using Bias = BiasType;
  static constexpr int kPanels = Panels;
  static constexpr bool kLimited = Limited;
  static constexpr Kept kKept = Dropout;
  static constexpr AttentionBlock kBlock{Groups, Stages, Resident};

  /// Whether log_sum has two terms. Scores are then scaled as soon as they are made, and otherwise inside exp2.
  static constexpr bool kTwoTerms = !kHalf<T> || !kSame<Bias, void>;

  static f32 scale_in_exp2(const AttentionParams& job) { return kTwoTerms ? kLog2E : job.scale * kLog2E; }
};

/// The lowest level of a row. It is finite, so that it can be taken from a score of -inf.
constexpr f32 kLowestLevel = -0x1.FFFFFEp127F;

template <class V>
__forceinline__ TileReach::Bounds bounds_of(const AttentionParams& job, AttentionHead head, int query_tile) {
  const int first = query_tile * kTileSide;
  if (first >= job.queries) return {};
  if constexpr (V::kLimited) {
    const int4 words = __ldg(reinterpret_cast<const int4*>(&job.reach.at(head, query_tile)->bounds));
    return {{words.x, words.y}, {words.z, words.w}};
  } else {
    const int ahead = job.causal ? first : job.keys;
    return {{0, min(ahead + kTileSide, job.keys)}, {0, min(ahead + 1, job.keys)}};
  }
}

/// Writes zeros over the rows of a tile of keys, and of the values after it, that lie beyond the keys' length: they may
/// hold anything, and 0 * NaN is NaN. Each warp writes them all, so that none waits for another.
template <class V>
__forceinline__ void clear_unfilled(const AttentionParams& job, AttentionHead head, int key_tile,
                                    typename V::Tile* keys_and_values) {
  if constexpr (V::kLimited) {
    if (!job.has_key_lengths) return;
    constexpr int kPieces = sizeof(typename V::Tile) / 16;
    const int filled = __ldg(&job.reach.at(head, 0)->filled) - key_tile * kTileSide;
    if (filled <= 0 || filled >= kTileSide) return;
#pragma unroll 1
    for (int piece = filled * (kPieces / kTileSide) + threadIdx.x % 32; piece < kPieces; piece += 32) {
#pragma unroll
      for (int i = 0; i < 2 * V::kPanels; ++i) reinterpret_cast<int4*>(keys_and_values + i)[piece] = {};
    }
    V::Cores::publish();
    __syncwarp();
  }
}

/// The rules for one step's scores, whose rows are queries or else keys.
template <class V, bool RowsAreQueries>
class ScoreRules {
 public:
  using Dropout = KeptWeights<V::kKept, RowsAreQueries>;
  using KeptBits = typename Dropout::Bits;

  /// A bit for each of this thread's scores.
  struct Bits {
    u32 word;

    bool operator[](int i) const {
      const int eighth = i / 4, which = Square::which_row(i);
      const int byte = RowsAreQueries ? 2 * which + eighth % 2 : eighth / 4 * 2 + which;
      return (word & 1U << (8 * byte + 2 * (RowsAreQueries ? eighth / 2 : eighth % 4) + i % 2)) != 0;
    }
  };

  __forceinline__ ScoreRules(const AttentionParams& job, const Step& step, const TileReach::Bounds& bounds)
      : job_(job), step_(step), bounds_(bounds) {}

  bool hides_all() const {
    if constexpr (V::kLimited) return first_key() >= bounds_.any.end || first_key() + kTileSide <= bounds_.any.first;
    return (job_.causal && step_.key_tile > step_.query_tile) || (!RowsAreQueries && first_key() >= job_.keys);
  }

  bool hides_any() const {
    if constexpr (V::kLimited) return first_key() < bounds_.all.first || first_key() + kTileSide > bounds_.all.end;
    return (job_.causal && step_.key_tile >= step_.query_tile) || first_key() + kTileSide > job_.keys;
  }

  /// Adds the bias, and makes the hidden scores -inf.
  __forceinline__ void apply(Square& scores) const {
    if constexpr (!kSame<typename V::Bias, void>) {
      const auto* bias = job_.bias.at<const typename V::Bias>(step_.head, first_query(), first_key());
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) {
        scores.at[i] = fmaf(scores.at[i], job_.scale, convert<f32>(read_only(bias + offset_in_tile(job_.bias.by, i))));
      }
    } else if constexpr (V::kTwoTerms) {
#pragma unroll
      for (f32& score : scores.at) score = __fmul_rn(score, job_.scale);
    }
    if (!hides_any()) return;
    const Bits seen = spread(seen_run(0), seen_run(1));
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) scores.at[i] = seen[i] ? scores.at[i] : -infinity<f32>();
  }

  /// For backward: takes the first of log_sum's two terms off the scores.
  __forceinline__ void take_off_first_term(Square& scores) const {
    if constexpr (V::kTwoTerms) {
      const f32* terms = job_.log_sum.at<const f32>(step_.head, first_query());
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) {
        scores.at[i] -= fmaxf(__ldg(terms + offset_in_tile({.row = job_.log_sum.by.row}, i)), kLowestLevel);
      }
    }
  }

 private:
  int first_query() const { return step_.query_tile * kTileSide; }
  int first_key() const { return step_.key_tile * kTileSide; }

  /// Of element i. Places beyond the last query or key stand for that one, so that nothing is read out of bounds.
  int offset_in_tile(const AttentionStrides& by, int i) const {
    const int row = Square::row(Square::which_row(i)), column = Square::column(i);
    return min(RowsAreQueries ? row : column, job_.queries - 1 - first_query()) * int(by.row) +
           min(RowsAreQueries ? column : row, job_.keys - 1 - first_key()) * int(by.column);
  }

  // A thread finds the same run of two queries, so that its warp has all that it needs.
  static int run() { return RowsAreQueries ? threadIdx.x % kQuad : threadIdx.x / 32 % 4; }
  static int run_place(int which) { return RowsAreQueries ? Square::row(which) : threadIdx.x % 32 + 32 * which; }
  int run_query(int which) const { return min(first_query() + run_place(which), job_.queries - 1); }

  __forceinline__ u32 seen_run(int which) const {
    const int first = first_key() + 16 * run();
    const auto before = [&](int end) { return (1U << max(0, min(end - first, 16))) - 1; };
    if constexpr (V::kLimited) {
      const auto& [any, all] = bounds_;  // which are equal if the queries all see the same keys, as under padding
      if (any.first == all.first && any.end == all.end) return before(all.end) & ~before(all.first);
      const TileReach* reach = job_.reach.at(step_.head, step_.query_tile);
      const int2 range = __ldg(reinterpret_cast<const int2*>(reach->of + run_place(which)));
      u32 seen = before(range.y) & ~before(range.x);
      if (reach->has_holes) {
        const u8* allowed = job_.mask.at<const u8>(step_.head, run_query(which));
#pragma unroll 8
        for (int i = 0; i < 16; ++i) {
          seen &= ~(u32(__ldg(allowed + min(first + i, job_.keys - 1) * job_.mask.by.column) == 0) << i);
        }
      }
      return seen;
    } else {
      return before(job_.causal ? min(run_query(which) + 1, job_.keys) : job_.keys);
    }
  }

  __forceinline__ static Bits spread(u32 first_run, u32 second_run) {
    const u32 both = first_run | second_run << 16, lane = threadIdx.x % 32;
    u32 word = 0;
    if constexpr (RowsAreQueries) {
#pragma unroll
      for (int n = 0; n < 4; ++n) word += (__shfl_sync(~0U, both, n, kQuad) >> lane % kQuad * 2 & 0x03030303U) << 2 * n;
    } else {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        word += (__shfl_sync(~0U, both, Square::column(n / 2 * 4 + n % 2)) >> lane / kQuad & 0x01010101U) << n;
      }
    }
    return {word};
  }

  const AttentionParams& job_;
  Step step_;
  TileReach::Bounds bounds_;
};

}  // namespace ferry::device
