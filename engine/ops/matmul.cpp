// matmul and linear. Both reshape their operands for one primitive, a batched matmul with an optional bias.
#include "kernels/ops/matmul.h"

#include "engine/autograd/tape.h"
#include "engine/dispatch/axes.h"
#include "engine/formula/formula.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

/// a b + bias, of two matrices or two equal batches of them. Either may be taken transposed, so that neither a linear
/// layer nor a gradient needs a view.
struct MatmulOp final : Op {
  MatmulOp(const char* call, bool transpose_a, bool transpose_b)
      : call(call), transpose_a(transpose_a), transpose_b(transpose_b) {}
  const char* call;
  bool transpose_a, transpose_b;
  bool tf32 = is_tf32_allowed();

  std::string_view kind() const override { return "matmul"; }
  std::string_view name() const override { return call; }
  Attributes attributes() const override {
    Attributes all{{"transpose_a", transpose_a}, {"transpose_b", transpose_b}};
    if (tf32) all.emplace_back("tf32", true);
    return all;
  }
  OpClass op_class() const override { return OpClass::matmul; }
  Precision precision() const override { return Precision::reduced; }

  Specs infer(Inputs in) const override {
    check_dtypes(in);
    Shape shape = in[0].shape();
    shape[shape.size() - 2] = in[0].size(transpose_a ? -1 : -2);
    shape.back() = in[1].size(transpose_b ? -2 : -1);
    checked_numel(call, shape);
    return {{Layout::row_major(shape), in[0].dtype()}};
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    kernels::Matmul problem{batch_of(in[0], transpose_a), batch_of(in[1], transpose_b), batch_of(out[0], false),
                            in.size() == 3 ? buffer_of(in[2]).data : nullptr, !is_deterministic()};
    problem.tf32 = tf32;
    kernels::dispatch(stream, [&](auto& on) { matmul(on, problem); });
  }

  Axes axes(Inputs in, Outputs /*out*/) const override {
    enum : int64_t { kBatch, kRows, kInner, kColumns };
    const auto matrices = [&](int64_t rows, int64_t columns, bool transposed) {
      if (transposed) std::swap(rows, columns);
      return in[0].dim() == 3 ? Shape{kBatch, rows, columns} : Shape{rows, columns};
    };
    return {.inputs = {matrices(kRows, kInner, transpose_a), matrices(kInner, kColumns, transpose_b), {kColumns}},
            .outputs = {matrices(kRows, kColumns, false)},
            .addend = 2};
  }

  bool kernel_accepts(Inputs in) const override {
    return is_floating(in[0].dtype()) && in[0].numel() > 0 && in[1].numel() > 0;
  }

  std::optional<Tensors> decompose(Inputs in) const override {
    check_dtypes(in);
    return Tensors{multiply_and_sum(in, in[0].dtype())};
  }

  /// A tiny matmul costs only its launch. As a multiply and a sum, it can fuse with its neighbours.
  bool lower(Inputs in, Outputs out) const override {
    constexpr int64_t kMostTerms = 4096;
    if (out[0].numel() * in[0].size(transpose_a ? -2 : -1) > kMostTerms) return false;
    out[0].copy_(multiply_and_sum(in, out[0].dtype()));
    return true;
  }

  double multiply_adds(Inputs in, Outputs out) const override {
    return static_cast<double>(out[0].numel()) * static_cast<double>(in[0].size(transpose_a ? -2 : -1));
  }

  std::optional<MatmulForm> as_matmul() const override {
    return MatmulForm{0, 1, transpose_a ? 2U : 1U, transpose_b ? 1U : 2U, 1};
  }

  OperandSet takes_spaced_rows(const Device& device) const override {
    return {.inputs = 0b11, .outputs = device.is_cuda() ? 1U : 0U};
  }

  Saves saves(const Needs& needs) const override {
    return {.inputs = (needs[0] ? 0b10U : 0U) | (needs[1] ? 0b01U : 0U)};
  }

  Tensors backward(const Backward& pass) const override {
    const AllowTf32 as_in_forward(tf32);
    const Tensor& g = pass.grad();
    Tensors grads(pass.input_count());
    if (pass.needs(0)) {
      grads[0] = transpose_a ? apply(MatmulOp(call, transpose_b, true), {pass.input(1), g})
                             : apply(MatmulOp(call, false, !transpose_b), {g, pass.input(1)});
    }
    if (pass.needs(1)) {
      grads[1] = transpose_b ? apply(MatmulOp(call, true, transpose_a), {g, pass.input(0)})
                             : apply(MatmulOp(call, !transpose_a, false), {pass.input(0), g});
    }
    if (grads.size() == 3 && pass.needs(2)) grads[2] = sum_to(g, pass.input_port(2).shape);
    return grads;
  }

 private:
  Tensor multiply_and_sum(Inputs in, DType dtype) const {
    static const Formula terms("matmul", Result::promoted, [](Expr a, Expr b) { return a * b; });
    const Tensor a = unsqueeze(transpose_a ? transpose(in[0], -1, -2) : in[0], -1);
    const Tensor b = unsqueeze(transpose_b ? transpose(in[1], -1, -2) : in[1], -3);
    Call all_terms = terms.with(a, b);
    const Tensor total = all_terms.as(wide(a.dtype())).sum(ReducedDims(call, all_terms.shape(), -2, false)).run();
    return (in.size() == 3 ? total + in[2] : total).to(dtype);
  }

  void check_dtypes(Inputs in) const {
    for (const Tensor& other : in) {
      if (other.dtype() == in[0].dtype()) continue;
      fail(call, "one side is ", in[0].dtype(), " and another ", other.dtype(), "; convert one with .to(",
           promote_types(in[0].dtype(), other.dtype()), ')');
    }
  }

  static kernels::Buffer batch_of(const Tensor& tensor, bool transposed) {
    kernels::Buffer buffer = tensor.dim() == 2 ? batched_buffer_of(tensor) : buffer_of(tensor);
    if (transposed) {
      std::swap(buffer.shape[1], buffer.shape[2]);
      std::swap(buffer.strides[1], buffer.strides[2]);
    }
    return buffer;
  }
};

Shape leading(const Tensor& x, std::size_t but_last) { return {x.shape().begin(), x.shape().end() - but_last}; }

/// [..., k] times one matrix is a single matmul, with the leading dims flattened into rows.
Tensor rows_times(const MatmulOp& op, const Tensor& x, const Tensor& matrix, const Tensor& bias) {
  if (x.dim() == 2) return bias.defined() ? apply(op, {x, matrix, bias.contiguous()}) : apply(op, {x, matrix});
  Shape shape = leading(x, 1);
  const Tensor result = rows_times(op, reshape(x, {kernels::numel(shape), x.size(-1)}), matrix, bias);
  shape.push_back(result.size(1));
  return reshape(result, shape);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  check_same_device("matmul", {a, b});
  if (a.dim() == 0 || b.dim() == 0) {
    fail("matmul", "the shapes are ", a.shape(), " and ", b.shape(),
         ", and each needs a dim; scale by a 0-d tensor with *");
  }
  const int64_t inner = b.size(b.dim() == 1 ? 0 : -2);
  if (a.size(-1) != inner) {
    fail("matmul", a.shape(), " times ", b.shape(), " needs equal inner sizes, not ", a.size(-1), " and ", inner,
         "; transpose or reshape one side");
  }
  const MatmulOp op("matmul", false, false);
  if (b.dim() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (b.dim() == 2) return rows_times(op, a, b, {});
  if (a.dim() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);

  const Shape batch = broadcast_shapes("matmul", leading(a, 2), leading(b, 2));
  const auto with_batch = [&](int64_t rows, int64_t columns) {
    Shape shape = batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return shape;
  };
  const auto stacked = [&](const Tensor& x) {
    return reshape(expand(x, with_batch(x.size(-2), x.size(-1))), {kernels::numel(batch), x.size(-2), x.size(-1)});
  };
  return reshape(apply(op, {stacked(a), stacked(b)}), with_batch(a.size(-2), b.size(-1)));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check_same_device("linear", {x, weight});
  if (weight.dim() != 2 || x.dim() == 0 || x.size(-1) != weight.size(1)) {
    fail("linear", "the input has shape ", x.shape(), " and the weight ", weight.shape(),
         "; they must be [..., in_features] and [out_features, in_features]");
  }
  if (bias.defined() && bias.shape() != Shape{weight.size(0)}) {
    fail("linear", "the bias has shape ", bias.shape(), "; for a weight of ", weight.shape(), " it must be [",
         weight.size(0), ']');
  }
  // A weight that is stored as [in, out], as GPT-2's are, then gets a gradient that needs no transposing copy.
  if (weight.strides()[0] == 1 && !weight.is_contiguous())
    return rows_times(MatmulOp("linear", false, false), x, transpose(weight, 0, 1), bias);
  return rows_times(MatmulOp("linear", false, true), x, weight, bias);
}

}  // namespace ferry
