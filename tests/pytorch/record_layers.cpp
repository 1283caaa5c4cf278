// Each layer's initial state, and its outputs, gradients and later state in training and in evaluation.
#include <memory>

#include "tests/pytorch/record.h"

namespace ferry::testing {
namespace {

using namespace nn;

struct Instance {
  std::shared_ptr<Module> module;
  std::function<List(const List&)> call;
};

struct LayerRow {
  std::function<Instance()> make;
  std::string torch;  // makes the same layer
  Sample sample;
  std::string torch_call = "layer(a)";
  bool trains_at_random = false;
};

/// `call` is an expression in `layer` and the inputs `x[0]`, `x[1]`, ...
#define CALLED(made, call)                                                             \
  [] {                                                                                 \
    const auto owned = std::make_shared<std::decay_t<decltype(made)>>(made);           \
    return Instance{owned, [&layer = *owned](const List& x) { return listed(call); }}; \
  }
#define LAYER(...) CALLED((__VA_ARGS__), layer(x[0]))

List listed(const Tensor& result) { return {result}; }
List listed(const LSTMResult& result) { return {result.output, result.state.h, result.state.c}; }
List listed(const GRUResult& result) { return {result.output, result.state}; }

const Sample kRows{real({4, 6})}, kLines{real({3, 4, 9})}, kImages{real({2, 4, 7, 6})};
const Input kLengths = labels({3}, {2, 5, 1});

/// PyTorch takes lengths as a packed sequence.
const std::string kPacked =
    "[(nn.utils.rnn.pad_packed_sequence(y)[0], state) for y, state in "
    "[layer(nn.utils.rnn.pack_padded_sequence(a, b, enforce_sorted=False))]]";

const std::vector<LayerRow> kLayers{
    {LAYER(Linear(6, 5)), "nn.Linear(6, 5)", kRows},
    {LAYER(Linear(9, 2, {.bias = false})), "nn.Linear(9, 2, bias=False)", kLines},
    {LAYER(ReLU()), "nn.ReLU()", kRows},
    {LAYER(Sequential(Linear(6, 3), ReLU(), Sequential(Linear(3, 2)))),
     "nn.Sequential(nn.Linear(6, 3), nn.ReLU(), nn.Sequential(nn.Linear(3, 2)))", kRows},
    {LAYER(Identity()), "nn.Identity()", kRows},
    {LAYER(LeakyReLU()), "nn.LeakyReLU()", kRows},
    {LAYER(GELU()), "nn.GELU()", kRows},
    {LAYER(GELU(Approximate::tanh)), "nn.GELU('tanh')", kRows},
    {LAYER(SiLU()), "nn.SiLU()", kRows},
    {LAYER(Tanh()), "nn.Tanh()", kRows},
    {LAYER(Sigmoid()), "nn.Sigmoid()", kRows},
    {LAYER(Flatten()), "nn.Flatten()", kImages},
    {LAYER(Flatten(0, 2)), "nn.Flatten(0, 2)", kImages},
    {LAYER(Dropout()), "nn.Dropout()", kRows, "layer(a)", true},
    {LAYER(Dropout(1)), "nn.Dropout(1)", kRows},
    {LAYER(Embedding(5, 3)), "nn.Embedding(5, 3)", {indices({2, 6}, 5)}},
    {LAYER(Embedding(4, 3, {.padding_idx = -2})), "nn.Embedding(4, 3, -2)", {labels({5}, {2, 0, 3, 2, 0})}},

    {LAYER(BatchNorm1d(6)), "nn.BatchNorm1d(6)", kRows},
    {LAYER(BatchNorm1d(4, {.momentum = std::nullopt})), "nn.BatchNorm1d(4, momentum=None)", kLines},
    {LAYER(BatchNorm2d(4)), "nn.BatchNorm2d(4)", kImages},
    {LAYER(BatchNorm2d(4, {.eps = 0.1, .momentum = 0.3, .affine = false})), "nn.BatchNorm2d(4, 0.1, 0.3, False)",
     kImages},
    {LAYER(BatchNorm2d(4, {.track_running_stats = false})), "nn.BatchNorm2d(4, track_running_stats=False)", kImages},
    {LAYER(LayerNorm(9)), "nn.LayerNorm(9)", kLines},
    {LAYER(LayerNorm({7, 6}, {.eps = 0.1, .bias = false})), "nn.LayerNorm((7, 6), 0.1, bias=False)", kImages},
    {LAYER(LayerNorm(6, {.elementwise_affine = false})), "nn.LayerNorm(6, elementwise_affine=False)", kRows},
    {LAYER(RMSNorm(9)), "nn.RMSNorm(9)", kLines},
    {LAYER(RMSNorm({7, 6}, {.eps = 0.1, .elementwise_affine = false})), "nn.RMSNorm((7, 6), 0.1, False)", kImages},
    {LAYER(GroupNorm(2, 4)), "nn.GroupNorm(2, 4)", kImages},
    {LAYER(GroupNorm(4, 4, {.eps = 0.1, .affine = false})), "nn.GroupNorm(4, 4, 0.1, False)", kLines},
    {LAYER(MaxPool1d(3, {.stride = 2})), "nn.MaxPool1d(3, 2)", kLines},
    {LAYER(AvgPool1d(2)), "nn.AvgPool1d(2)", kLines},
    {LAYER(AdaptiveMaxPool1d(4)), "nn.AdaptiveMaxPool1d(4)", kLines},
    {LAYER(AdaptiveAvgPool1d(4)), "nn.AdaptiveAvgPool1d(4)", kLines},
    {LAYER(MaxPool2d(2)), "nn.MaxPool2d(2)", kImages},
    {LAYER(MaxPool2d({3, 2}, {.stride = 2, .padding = 1, .dilation = {1, 2}, .ceil_mode = true})),
     "nn.MaxPool2d((3, 2), 2, 1, (1, 2), ceil_mode=True)", kImages},
    {LAYER(AvgPool2d(2)), "nn.AvgPool2d(2)", kImages},
    {LAYER(AvgPool2d(3, {.stride = 2, .padding = 1, .ceil_mode = true, .count_include_pad = false})),
     "nn.AvgPool2d(3, 2, 1, True, False)", kImages},
    {LAYER(AdaptiveMaxPool2d(PlaneSize(3, 4))), "nn.AdaptiveMaxPool2d((3, 4))", kImages},
    {LAYER(AdaptiveAvgPool2d(1)), "nn.AdaptiveAvgPool2d(1)", kImages},
    {LAYER(AdaptiveAvgPool2d(PlaneSize(3, 8))), "nn.AdaptiveAvgPool2d((3, 8))", kImages},
    {LAYER(Upsample({.scale_factor = 2})), "nn.Upsample(scale_factor=2)", kImages},
    {LAYER(Upsample({.size = {5, 9}, .mode = Interpolation::bilinear})), "nn.Upsample((5, 9), mode='bilinear')",
     kImages},
    {LAYER(Conv1d(4, 3, 3)), "nn.Conv1d(4, 3, 3)", kLines},
    {LAYER(Conv1d(4, 6, 2, {.stride = 2, .padding = 1, .dilation = 3, .groups = 2, .bias = false})),
     "nn.Conv1d(4, 6, 2, 2, 1, 3, 2, False)", kLines},
    {LAYER(Conv2d(4, 3, 3)), "nn.Conv2d(4, 3, 3)", kImages},
    {LAYER(Conv2d(4, 6, {3, 2}, {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2})),
     "nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2)", kImages},
    {LAYER(ConvTranspose2d(4, 3, 2, {.bias = false})), "nn.ConvTranspose2d(4, 3, 2, bias=False)", kImages},
    {LAYER(ConvTranspose2d(4, 6, {3, 2}, {.stride = 2, .padding = 1, .output_padding = {1, 0}, .groups = 2})),
     "nn.ConvTranspose2d(4, 6, (3, 2), 2, 1, (1, 0), 2)", kImages},

    {LAYER(LSTM(9, 3)), "nn.LSTM(9, 3)", kLines},
    {LAYER(LSTM(6, 3, {.bias = false})), "nn.LSTM(6, 3, bias=False)", kRows},
    {LAYER(LSTM(6, 3, {.num_layers = 2, .dropout = 0.5})), "nn.LSTM(6, 3, 2, dropout=0.5)", kRows, "layer(a)", true},
    {CALLED((LSTM(2, 3, {.num_layers = 2, .batch_first = true, .bidirectional = true})), layer(x[0], {x[1], x[2]})),
     "nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True)",
     {real({2, 5, 2}), real({4, 2, 3}), real({4, 2, 3})},
     "layer(a, (b, c))"},
    {CALLED((LSTM(2, 3, {.num_layers = 2, .bidirectional = true})), layer(x[0], {}, x[1])),
     "nn.LSTM(2, 3, 2, bidirectional=True)",
     {real({5, 3, 2}), kLengths},
     kPacked},
    {LAYER(GRU(9, 3)), "nn.GRU(9, 3)", kLines},
    {CALLED((GRU(2, 3, {.num_layers = 2, .bias = false, .batch_first = true})), layer(x[0], x[1])),
     "nn.GRU(2, 3, 2, False, True)",
     {real({2, 5, 2}), real({2, 2, 3})},
     "layer(a, b)"},
    {CALLED((GRU(2, 3, {.num_layers = 2, .bidirectional = true})), layer(x[0], {}, x[1])),
     "nn.GRU(2, 3, 2, bidirectional=True)",
     {real({5, 3, 2}), kLengths},
     kPacked},
    {CALLED((MultiheadAttention(6, 2)), layer(x[0], x[0], x[0])), "nn.MultiheadAttention(6, 2)", kRows,
     "layer(a, a, a)[0]"},
    {CALLED((MultiheadAttention(9, 3, {.bias = false, .batch_first = true})),
            layer(x[0], x[0], x[0], {.is_causal = true})),
     "nn.MultiheadAttention(9, 3, bias=False, batch_first=True)", kLines,
     "layer(a, a, a, attn_mask=torch.ones(4, 4).triu(1).bool())[0]"},
    {CALLED((MultiheadAttention(4, 2, {.kdim = 3, .vdim = 5})),
            layer(x[0], x[1], x[2], {.key_padding_mask = x[3], .attn_mask = x[4]})),
     "nn.MultiheadAttention(4, 2, kdim=3, vdim=5)",
     {real({2, 2, 4}), real({3, 2, 3}), real({3, 2, 5}), {{2, 3}, 0, 0, boolean, {0, 0, 1, 1, 0, 0}}, real({4, 2, 3})},
     "layer(a, b, c, key_padding_mask=d, attn_mask=e)[0]"},
};

/// Many new layers' states, stacked: enough to tell their distribution.
void record_initial(const LayerRow& row) {
  constexpr int kDraws = 400;
  Record{{{"name", row.torch}, {"case", "initial"}, {"layer", row.torch}, {"draws", std::to_string(kDraws)}}}.write(
      [&](Record& record) {
        std::map<std::string, List> draws;
        for (int i = 0; i < kDraws; ++i) {
          for (const auto& [key, tensor] : row.make().module->state_dict()) draws[key].push_back(tensor);
        }
        for (const auto& [key, tensors] : draws) record.add("initial", StateDict{{key, stack(tensors)}});
      });
}

void record_pass(Record& record, const LayerRow& row, const Instance& layer, DType dtype, const Device& device) {
  record.add("before", layer.module->state_dict());
  const List inputs = make_inputs(row.sample, dtype);
  const auto named = layer.module->named_parameters();
  const Outcome outcome =
      run_row({row.torch, layer.call, {}, {}}, row.sample, inputs, dtype, device, false, layer.module->parameters());
  record.add(row.sample, inputs, dtype, outcome);
  auto gradient = outcome.gradients.end() - std::ssize(named);
  for (const auto& entry : named) record.add("parameter gradient", StateDict{{entry.first, *gradient++}});
  record.add("after", layer.module->state_dict());
}

void record_passes(const LayerRow& row, DType dtype, const Device& device) {
  const Instance layer = row.make();
  for (const Tensor& parameter : layer.module->parameters()) {
    parameter.detach() += 0.2 * randn_like(parameter);  // ones and zeros would hide a weight that is not used
  }
  layer.module->to(device).to(dtype);
  for (const std::string pass : {"training", "training again", "evaluation"}) {
    if (layer.module->train(pass != "evaluation").training() && row.trains_at_random) continue;
    Record{{{"name", row.torch},
            {"case", pass},
            {"dtype", std::string(to_string(dtype))},
            {"layer", row.torch},
            {"call", row.torch_call}}}
        .write([&](Record& record) { record_pass(record, row, layer, dtype, device); });
  }
}

}  // namespace

TEST_CASE("record layers", "[.]") {
  const Device device = record_device();
  for (const LayerRow& row : kLayers) {
    manual_seed(3);
    record_initial(row);
    for (const DType dtype : {f64, f32}) record_passes(row, dtype, device);
  }
}

}  // namespace ferry::testing
