// Stochastic rounding of half weights and of moments.
#include <cmath>

#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// AdamW with bf16 state on a weight of its own, whose gradient is the weight itself.
struct RoundedRun {
  explicit RoundedRun(const Tensor& start) : weight(start.detach().requires_grad_()) {}

  void step() {
    weight.set_grad(weight.detach().clone());
    adamw.step();
  }

  Tensor weight;
  optim::AdamW adamw{{weight}, {.lr = 1e-3, .bf16_state = true}};
};

Tensor rounded_start(const Device& device) {
  Generator generator{.seed = 4};
  return randn({7, 12}, {bf16, device}, generator);
}

}  // namespace

DEVICE_TEST("stochastic rounding takes one of two neighbours, and is right on average", "[optim]") {
  struct Case {
    DType dtype;
    double start, gap;  // to the neighbour
  };
  const std::vector<Case> cases{{bf16, 1, 0x1p-7},   {bf16, 1, -0x1p-8}, {bf16, 2 - 0x1p-7, 0x1p-7},
                                {bf16, -3, -0x1p-6}, {f16, 1, -0x1p-11}, {f16, 0x1p-20, 0x1p-24}};
  for (const auto& [dtype, start, gap] : cases) {
    for (const double share : {0.0, 0.125, 0.75}) {
      CAPTURE(dtype, start, gap, share);
      const Tensor w = full({4096}, start, {dtype, device, true});
      w.set_grad(full_like(w, gap > 0 ? -1 : 1));
      optim::SGD({w}, {.lr = share * std::abs(gap), .stochastic_rounding = true}).step();
      const Tensor moved = (w.detach().to(cpu()).to(f64) - start) / gap;
      CHECK(holds(sum(moved * (1 - moved)), {0}, 0));
      CHECK(holds(mean(moved), {share}, share == 0 ? 0 : 0.02));
    }
  }
}

DEVICE_TEST("bf16 state follows f32 state, with updates that the nearest value would drop", "[optim]") {
  const auto train = [&](DType dtype, bool bf16_state) {
    const Tensor w = ones({4096}, {dtype, device, true}), twin = ones({4096}, {dtype, device, true});
    optim::AdamW adamw({w, twin}, {.lr = 1e-3, .bf16_state = bf16_state});
    for (int step = 0; step < 40; ++step) {
      for (const Tensor& each : {w, twin}) each.set_grad(full_like(w, step == 0 ? 1 : 0.03125));
      adamw.step();
    }
    const Tensor power = adamw.state_dict().at("state.0.exp_avg_sq");
    CHECK(power.dtype() == (bf16_state ? bf16 : f32));
    CHECK(bool(matches(w, twin, 0)) == !bf16_state);  // each parameter has numbers of its own
    return stack({mean(w.detach().to(cpu()).to(f64)), 1e3 * mean(power.to(cpu()).to(f64))});
  };
  const Tensor exact = train(f32, false);
  CHECK(exact[0].item() < 0.99);
  CHECK(holds(train(bf16, false)[0], {1}, 0));
  for (const DType dtype : {bf16, f32}) CHECK(matches(train(dtype, true), exact, 1e-3));
}

DEVICE_TEST("stochastic rounding goes on from a saved state, and a skipped step changes no value", "[optim]") {
  RoundedRun whole(rounded_start(device));
  for (int i = 0; i < 2; ++i) whole.step();
  RoundedRun resumed(whole.weight.detach().clone());
  StateDict state = whole.adamw.state_dict();
  resumed.adamw.load_state_dict(state);
  for (RoundedRun* run : {&whole, &resumed}) run->step();
  CHECK(matches(resumed.weight, whole.weight, 0));

  resumed.weight.set_grad(full_like(resumed.weight, kNan));
  resumed.adamw.step_unless(ones({}, {.dtype = boolean}));
  CHECK(matches(resumed.weight, whole.weight, 0));
  CHECK(matches(resumed.adamw.state_dict().at("state.0.exp_avg"), state.at("state.0.exp_avg"), 0));

  state["rounding.draws"] = full({}, -1);
  CHECK_ERROR(resumed.adamw.load_state_dict(state), "rounding.draws is -1");
}

GROUP_TEST("stochastic rounding does not depend on sharding, layout or compile", "[optim]") {
  const Device device = group.devices().front();
  const Tensor start = rounded_start(device);
  RoundedRun plain(start.clone()), by_columns(transpose(transpose(start, 0, 1).contiguous(), 0, 1));
  RoundedRun split(comm::shard(start.to(group), group)), compiled(comm::shard(start.to(group), group, 1));
  const auto fast_step = compile([&] { compiled.step(); });
  for (int i = 0; i < 4; ++i) {
    for (RoundedRun* run : {&plain, &by_columns, &split}) run->step();
    fast_step();
  }
  CHECK(!matches(plain.weight, start, 0));
  for (const RoundedRun* run : {&by_columns, &split, &compiled}) CHECK(matches(run->weight, plain.weight, 0));
  CHECK(fast_step.traces() == 1);
}
