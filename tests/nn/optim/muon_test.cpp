// Muon against PyTorch's weights, on one device and on groups.
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// The weight after three steps from ones, with the gradients sin(step i^2 + 1).
Tensor after_muon(const Tensor& ones, const optim::MuonOptions& options, bool compiled = false) {
  const Tensor& w = ones.requires_grad_();
  optim::Muon muon({w}, options);
  const auto step = [&](const Tensor& gradient) {
    const Autocast ignored(f16);
    muon.zero_grad();
    sum(w * gradient).backward();
    muon.step();
  };
  const auto fast_step = compile(step);
  for (int i = 1; i <= 3; ++i) {
    const Tensor gradient = reshape(sin(square(arange(w.numel(), {.dtype = f32})) * i + 1), w.shape()).to(w.device());
    compiled ? fast_step(gradient) : step(gradient);
  }
  return w;
}

constexpr double kMuonTolerance = 0.01;  // the iterations amplify the roundings of bf16, which PyTorch makes elsewhere

}  // namespace

DEVICE_TEST("Muon gives PyTorch's weights", "[optim]") {
  const Options on{.device = device};
  CHECK(holds(after_muon(ones({2, 3}, on), {.lr = 0.1}), {0.7224, 0.9467, 1.0001, 0.9571, 1.0413, 0.7952},
              kMuonTolerance));
  for (const bool compiled : {false, true}) {
    CHECK(holds(after_muon(ones({3, 2}, on), {.lr = 0.1}, compiled), {0.6891, 0.8846, 1.0234, 1.0047, 1.0731, 0.6881},
                kMuonTolerance));
  }
  const optim::MuonOptions other{.lr = 0.1,
                                 .weight_decay = 0,
                                 .momentum = 0.5,
                                 .nesterov = false,
                                 .ns_steps = 2,
                                 .adjust_lr_fn = optim::AdjustLR::match_rms_adamw};
  CHECK(holds(after_muon(ones({3, 2}, on), other), {0.9279, 0.9798, 1.0057, 1.0046, 1.0257, 0.9214}, 1e-3));
}

TEST_CASE("Muon's step does not depend on the gradient's size, and it refuses what it cannot train", "[optim]") {
  const auto moved = [](double size, DType dtype) {
    const Tensor w = zeros({2, 2}, {.dtype = dtype, .requires_grad = true});
    w.set_grad((tensor({1, 0, 0, -2}, {2, 2}, {.dtype = f32}) * size).to(dtype));
    optim::Muon({w}, {.lr = 1, .bf16_state = dtype == bf16}).step();
    return w;
  };
  CHECK(matches(moved(0x1p120, f32), moved(1, f32), 0));
  CHECK(matches(moved(1, bf16), moved(1, f32), 0.01));
  CHECK(holds(moved(0, f32), {0, 0, 0, 0}, 0));

  const Tensor w = ones({2, 2}, {.requires_grad = true});
  CHECK_ERROR(optim::Muon({w, ones({2})}), "parameter 1", "matrix", "AdamW");
  CHECK_ERROR(optim::Muon({w}, {.ns_coefficients = {1, kNan, 1}}), "ns_coefficients");
  CHECK_ERROR(optim::Muon({w}, {.ns_steps = 100}), "ns_steps is 100");
}

GROUP_TEST("Muon orthogonalizes the whole of a split matrix", "[optim]") {
  const Tensor wanted = after_muon(ones({7, 4}), {.lr = 0.1});
  for (const int64_t dim : {0, 1}) {
    const Tensor split = comm::shard(ones({7, 4}, {.device = group}), group, dim);
    CHECK(matches(after_muon(split, {.lr = 0.1}, dim == 1), wanted, kMuonTolerance));
  }
}
