// Recurrent layers. Names, defaults, initialisation and state-dict keys are PyTorch's.
#pragma once

#include <ferry/module.h>

#include <cstdint>
#include <tuple>
#include <vector>

namespace FERRY_PUBLIC ferry {

namespace detail {
struct RecurrentCell;
}

namespace nn {

struct RecurrentOptions {
  std::int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;  // of the input and the output; states keep the batch in dim 1
  double dropout = 0;        // on the output of every layer but the last, while training
  bool bidirectional = false;
};

/// What LSTM and GRU share. Their `forward` takes:
/// - `x`: [steps, batch, input], [batch, steps, input] with batch_first, or [steps, input] for one sample;
/// - initial states, each [layers * directions, batch, hidden] (without the batch for one sample), or zeros;
/// - `lengths`: integers [batch] on the input's device, in any order. The steps beyond a sample's length are padding:
///   they give zeros and leave the states alone, and the reverse direction starts at the sample's own end.
///
/// The output is shaped as `x`, with directions * hidden features.
class Recurrent : public Module {
 public:
  /// The gates are stacked along dim 0, in PyTorch's order.
  struct Weights {
    Tensor weight_ih, weight_hh, bias_ih, bias_hh;
  };

  /// One for each layer and direction, in the order of the states.
  std::vector<Weights> weights;

  void list_members(Members& members) override;

 protected:
  Recurrent(const detail::RecurrentCell& cell, std::int64_t input_size, std::int64_t hidden_size,
            const RecurrentOptions& options);

  /// The output, then the final states.
  std::vector<Tensor> run(const Tensor& x, const std::vector<Tensor>& initial, const Tensor& lengths) const;

 private:
  void check(const Tensor& x, const std::vector<Tensor>& initial, const Tensor& lengths) const;
  std::size_t directions() const { return options_.bidirectional ? 2 : 1; }

  const detail::RecurrentCell* cell_;
  std::int64_t input_size_, hidden_size_;
  RecurrentOptions options_;
};

struct LSTMState {
  Tensor h = {}, c = {};

  auto tie() { return std::tie(h, c); }
};

struct LSTMResult {
  Tensor output;
  LSTMState state;

  auto tie() { return std::tie(output, state); }
};

struct LSTM : Recurrent {
  LSTM(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options = {});

  LSTMResult forward(const Tensor& x, const LSTMState& initial = {}, const Tensor& lengths = {}) const;
  LSTMResult operator()(const Tensor& x, const LSTMState& initial = {}, const Tensor& lengths = {}) const {
    return forward(x, initial, lengths);
  }
};

struct GRUResult {
  Tensor output, state;

  auto tie() { return std::tie(output, state); }
};

struct GRU : Recurrent {
  GRU(std::int64_t input_size, std::int64_t hidden_size, const RecurrentOptions& options = {});

  GRUResult forward(const Tensor& x, const Tensor& initial = {}, const Tensor& lengths = {}) const;
  GRUResult operator()(const Tensor& x, const Tensor& initial = {}, const Tensor& lengths = {}) const {
    return forward(x, initial, lengths);
  }
};

}  // namespace nn
}  // namespace ferry
