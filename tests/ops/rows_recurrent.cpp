// The layers take their weights from the sample: they are its last inputs, in the order of the state dict.
#include "tests/ops/table.h"

namespace ferry::testing {
namespace {

constexpr std::int64_t kInput = 3, kHidden = 2;
constexpr nn::RecurrentOptions kDeep{.num_layers = 2, .bias = false, .batch_first = true, .bidirectional = true};

template <class Layer>
Layer layer_from(const List& x, const nn::RecurrentOptions& options) {
  Layer layer(kInput, kHidden, options);
  auto next = x.end() - static_cast<std::ptrdiff_t>(layer.parameters().size());
  for (nn::Recurrent::Weights& weights : layer.weights) {
    for (Tensor* tensor : {&weights.weight_ih, &weights.weight_hh, &weights.bias_ih, &weights.bias_hh}) {
      if (tensor->defined()) *tensor = *next++;
    }
  }
  return layer;
}

/// Adds the weights of one plain layer.
Sample plain(std::int64_t gates, Sample sample) {
  const std::int64_t rows = gates * kHidden;
  for (const Shape& shape : {Shape{rows, kInput}, {rows, kHidden}, {rows}, {rows}})
    sample.push_back(real(shape, -1, 1));
  return sample;
}

/// Adds those of kDeep.
Sample deep(std::int64_t gates, Sample sample) {
  for (const std::int64_t features : {kInput, kInput, 2 * kHidden, 2 * kHidden}) {
    sample.insert(sample.end(), {real({gates * kHidden, features}, -1, 1), real({gates * kHidden, kHidden}, -1, 1)});
  }
  return sample;
}

List all_of(const nn::LSTMResult& result) { return {result.output, result.state.h, result.state.c}; }
List all_of(const nn::GRUResult& result) { return {result.output, result.state}; }

/// PyTorch's packed form of `function`, for a batch-first input `a` with lengths `b` and a zero initial state.
std::string packed(const std::string& function, const std::string& initial) {
  return "(lambda U: (lambda P: (lambda R: [U.pad_packed_sequence(P._replace(data=R[0]), True, total_length=3)[0]]"
         " + [s[:, P.unsorted_indices] for s in R[1:]])(torch." +
         function + "(P.data, P.batch_sizes, " + initial +
         ", [c, d, e, f, g, h, i, j], False, 2, 0.0, True, True)))"
         "(U.pack_padded_sequence(a, b.cpu(), True, False)))(torch.nn.utils.rnn)";
}

const AddRows kRecurrentRows({
    {"LSTM",
     OP(all_of(layer_from<nn::LSTM>(x, {})(x[0], {x[1], x[2]}))),
     "list(torch.lstm(a, (b, c), [d, e, f, g], True, 1, 0.0, True, False, False))",
     {plain(4, {real({3, 2, kInput}), real({1, 2, kHidden}), real({1, 2, kHidden})})}},
    {"GRU",
     OP(all_of(layer_from<nn::GRU>(x, {})(x[0], x[1]))),
     "list(torch.gru(a, b, [c, d, e, f], True, 1, 0.0, True, False, False))",
     {plain(3, {real({3, 2, kInput}), real({1, 2, kHidden})})}},
    {"LSTM deep, both ways, with lengths",
     OP(all_of(layer_from<nn::LSTM>(x, kDeep)(x[0], {}, x[1]))),
     packed("lstm", "[a.new_zeros(4, 2, 2)] * 2"),
     {deep(4, {real({2, 3, kInput}), labels({2}, {2, 3})})}},
    {"GRU deep, both ways, with lengths",
     OP(all_of(layer_from<nn::GRU>(x, kDeep)(x[0], {}, x[1]))),
     packed("gru", "a.new_zeros(4, 2, 2)"),
     {deep(3, {real({2, 3, kInput}), labels({2}, {1, 2})})}},
});

}  // namespace
}  // namespace ferry::testing
