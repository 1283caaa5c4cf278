// few_rows.cuh for one matmul and its bias, with the sizes given at run time.
#pragma once

#include "kernels/cuda/device/fused/few_rows.cuh"

namespace ferry::device {

template <class Element, int Rows, int Width, int Stages, bool AlongTerms>
struct PlainFewRows {
  using S = Element;
  static constexpr FewRowsTile kTile{Rows, Width, Stages, 0};
  static constexpr int kMostStrips = 1;
  static constexpr bool kAlongTerms = AlongTerms;  // whether a column's terms are neighbours; if not, columns are
  static constexpr bool kConstantWeights = false;  // whether no earlier kernel of the graph writes them

  /// What the epilogue reads from memory. It is loaded before the sums are made.
  struct Operands {
    S bias;
  };

  int rows() const { return p.rows; }
  int terms() const { return p.terms; }
  int tiles() const { return (p.columns + Width - 1) / Width; }
  int strips(int /*tile*/) const { return 1; }
  const S* left(int row) const { return static_cast<const S*>(p.left.get()) + row * p.left_stride; }

  /// Beyond the last column, it gives one that exists.
  Column<S> weights(int tile, int /*strip*/, int column) const {
    const S* right = p.right;
    const int at = ::min(tile * Width + column, p.columns - (AlongTerms ? 1 : int(16 / sizeof(S))));
    return {right + at * (AlongTerms ? p.right_stride : 1), p.right_stride};
  }

  Operands load(int tile, int /*row*/, int column) const {
    const S* bias = p.bias;
    return {bias != nullptr && tile * Width + column < p.columns ? bias[tile * Width + column] : S{}};
  }

  void finish(int tile, int row, int column, const Operands& in, const f32* sums) const {
    S* out = p.out;
    const int at = tile * Width + column;
    if (at < p.columns) out[i64(row) * p.columns + at] = convert<S>(sums[0] + convert<f32>(in.bias));
  }

  const FewRowsParams& p;
};

template <class S, int Rows, int Width, int Stages, bool AlongTerms>
__global__ void __launch_bounds__(kFewRowsThreads) few_rows_matmul(const __grid_constant__ FewRowsParams p) {
  const PlainFewRows<S, Rows, Width, Stages, AlongTerms> job{p};
  FewRowsBlock(job).run();
}

}  // namespace ferry::device
