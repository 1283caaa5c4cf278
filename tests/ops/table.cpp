#include "tests/ops/table.h"

#include <numeric>

namespace ferry::testing {
namespace {

Tensor with_strides(const Tensor& x) {
  if (x.dim() == 0) return x;
  Shape reversed(x.shape().size());
  std::iota(std::make_reverse_iterator(reversed.end()), std::make_reverse_iterator(reversed.begin()), 0);
  Shape padded = permute(x, reversed).shape();
  padded.back() += 1;
  const Tensor view = permute(slice(zeros(padded, {x.dtype(), x.device()}), -1, 1), reversed);
  return view.copy_(x).detach();
}

}  // namespace

List make_inputs(const Sample& sample, DType dtype) {
  Generator generator{.seed = 7};
  List inputs;
  for (const Input& input : sample) {
    const DType held = input.dtype.value_or(dtype);
    Tensor values = input.values.empty() ? rand(input.shape, {f64}, generator) * (input.high - input.low) + input.low
                                         : tensor(input.values, input.shape, {f64});
    if (!is_floating(held)) values = input.dtype ? floor(values) : ceil(values * 3);
    inputs.push_back(values.to(held).to(input.dtype.value_or(is_floating(held) ? f64 : i64)));
  }
  return inputs;
}

Outcome run_row(const Row& row, const Sample& sample, const List& inputs, DType dtype, const Device& device,
                bool strided, const List& parameters) {
  List placed, leaves;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Tensor input = inputs[i].to(sample[i].dtype.value_or(dtype)).to(device).clone();
    placed.push_back(strided ? with_strides(input) : input);
    if (is_floating(input.dtype()) && !sample[i].constant) leaves.push_back(placed.back().requires_grad_());
  }
  leaves.insert(leaves.end(), parameters.begin(), parameters.end());
  manual_seed(11);
  Outcome outcome{row.run(placed), {}, {}};

  Generator generator{.seed = 13};
  List recorded, weights;
  for (const Tensor& output : outcome.outputs) {
    // Eighths are exact in every floating dtype.
    outcome.weights.push_back(randint(-8, 9, output.shape(), {f64}, generator) / 8);
    if (!output.requires_grad()) continue;
    recorded.push_back(output);
    weights.push_back(outcome.weights.back().to(output.dtype()).to(output.device()));
  }
  const List found =
      recorded.empty() ? List(leaves.size()) : grad(recorded, leaves, {.grad_outputs = weights, .allow_unused = true});
  for (std::size_t i = 0; i < leaves.size(); ++i)
    outcome.gradients.push_back(found[i].defined() ? found[i] : zeros_like(leaves[i]));
  return outcome;
}

}  // namespace ferry::testing
