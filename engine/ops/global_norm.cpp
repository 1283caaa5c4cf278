#include "engine/ops/global_norm.h"

#include <cmath>
#include <vector>

#include "engine/formula/formula.h"
#include "engine/ops/internal.h"
#include "kernels/ops/global_norm.h"

namespace ferry {
namespace {

struct GlobalNormPower final : Op {
  explicit GlobalNormPower(double p) : p(p) {}
  double p;

  std::string_view kind() const override { return "global_norm"; }
  std::string_view name() const override { return "norm"; }
  Attributes attributes() const override { return {{"p", p}}; }
  OpClass op_class() const override { return OpClass::reduction; }
  Specs infer(Inputs in) const override { return {{Layout{}, global_norm_power_dtype(in[0].dtype(), p)}}; }
  bool is_differentiable(std::size_t /*output*/) const override { return false; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }

  /// The kernel only saves launches, which cost little on a CPU.
  bool kernel_accepts(Inputs in) const override { return in[0].device().is_cuda() && (p == 2 || std::isinf(p)); }
  ReduceOp reduce() const { return std::isinf(p) ? ReduceOp::max : ReduceOp::sum; }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    std::vector<kernels::Buffer> buffers;
    for (const Tensor& x : in) buffers.push_back(buffer_of(x));
    kernels::dispatch_cuda(stream, [&](auto& on) { global_norm_power(on, buffers, reduce(), buffer_of(out[0])); });
  }

  std::optional<Tensors> decompose(Inputs in) const override {
    static const Formula squares("norm", Result::floating, [](Expr x) { return x * x; });
    static const Formula sizes("norm", Result::floating, [](Expr x) { return abs(x); });
    const DType dtype = global_norm_power_dtype(in[0].dtype(), p);
    std::vector<Tensor> parts;
    for (const Tensor& input : in) {
      const Tensor x = input.detach();
      Call terms = (p == 2 ? squares : sizes).with(x);
      parts.push_back(
          terms.computed_in(dtype).as(dtype).reduce(reduce(), ReducedDims(name(), x.shape(), {}, false)).run());
    }
    return Tensors{std::isinf(p) ? max(stack(parts)) : sum(stack(parts))};
  }
};

/// A row's norm is at most 32 times its largest element, and is stored at this share of its size.
constexpr double kRowNormScale = 0x1p-6;

/// A length that cuts `x` into rows which a few warps reduce, or 0 if it is too small to gain by that.
int64_t norm_row_length(const Tensor& x) {
  if (x.numel() < 1 << 16 || !x.is_contiguous() || x.dtype() == f64) return 0;
  for (int64_t length = 1024; length >= 128; length -= 8) {
    if (x.numel() % length == 0) return length;
  }
  return 0;
}

/// In f32, whose squares may overflow or vanish. So they are summed at three scales, of which one is right (Blue, "A
/// Portable Fortran Program to Find the Euclidean Norm of a Vector", 1978).
Tensor scaled_row_norms(const Tensor& rows) {
  static const Formula squares("norm", Result::floating, [](Expr x) {
    return Exprs{square(x * 0x1p88), square(x), square(x * 0x1p-80)};
  });
  static const Formula root("norm", Result::floating, [](Expr of_small, Expr plain, Expr of_large) {
    const Expr is_small = plain < 0x1p-60, is_large = plain == kInfinity;
    return sqrt(where(is_small, of_small, where(is_large, of_large, plain))) *
           (where(is_small, 0x1p-88, where(is_large, 0x1p80, 1)) * kRowNormScale);
  });
  const Tensors sums = squares.with(rows).as(f32).sum(ReducedDims("norm", rows.shape(), 1, false)).run_all();
  return root(sums[0], sums[1], sums[2]);
}

}  // namespace

DType global_norm_power_dtype(DType dtype, double p) { return std::isinf(p) ? wide(dtype) : f64; }

Tensor global_norm_power(Inputs tensors, double p) {
  return apply_all(std::make_shared<const GlobalNormPower>(p), tensors)[0];
}

Tensor sum_of_squares_by_rows(Inputs tensors) {
  Tensors whole, norms;
  for (const Tensor& x : tensors) {
    const int64_t length = norm_row_length(x);
    length == 0 ? whole.push_back(x) : norms.push_back(scaled_row_norms(reshape(x.detach(), {-1, length})));
  }
  if (norms.empty()) return global_norm_power(whole, 2);
  const Tensor of_rows = global_norm_power(norms, 2) / (kRowNormScale * kRowNormScale);
  return whole.empty() ? of_rows : of_rows + global_norm_power(whole, 2);
}

}  // namespace ferry
