// Backward reads attention's result, and the caller may still write that in place.
#include "engine/ops/flash_attention.h"
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

using AttentionOfOne = std::function<Tensor(const Tensor&)>;

/// The gradient of `attend(x) * 2 + x`.
Tensor gradient_through_residual(const AttentionOfOne& attend, const Tensor& given, bool in_place) {
  const Tensor x = given.detach().requires_grad_();
  Tensor y = attend(x);
  if (in_place) {
    y *= 2;
    y += x;
  } else {
    y = y * 2 + x;
  }
  return grad({y}, {x}, {.grad_outputs = {given}})[0];
}

void check_result_may_be_written(const AttentionOfOne& attend, const Tensor& x, double tolerance) {
  const auto in_place = [&](const Tensor& given) { return gradient_through_residual(attend, given, true); };
  manual_seed(1);
  const Tensor wanted = gradient_through_residual(attend, x, false);
  manual_seed(1);
  CHECK(matches(in_place(x), wanted, tolerance));
  manual_seed(1);
  CHECK(matches(compile(in_place)(x), wanted, tolerance));
}

}  // namespace

TEST_CASE("flash attention computes an overwritten result again for backward", "[attention]") {
  const Tensor x = randn({2, 2, 5, 8}, {f64}), mask = rand({2, 1, 5, 5}) < 0.7;
  const auto attend = [&](const Tensor& of) {
    return with_next_draw(default_generator(), [&](const Draw& draw) {
      return flash_attention({.q = of, .k = of, .v = of, .mask = mask}, {.dropout = 0.25, .draw = draw});
    });
  };
  check_result_may_be_written(attend, x, 1e-12);

  const Tensor values = x.clone(), y = flash_attention({x.clone().requires_grad_(), values, values}, {});
  values.fill_(0);
  CHECK_ERROR(sum(y).backward(), "input 1", "changed in place");
}

DEVICE_TEST("the result of masked attention in a half type may be written in place", "[attention]") {
  const Tensor x = randn({2, 2, 70, 16}).to(bf16).to(device), mask = (rand({2, 1, 1, 70}) < 0.7).to(device);
  const auto attend = [&](const Tensor& of) {
    return scaled_dot_product_attention(of, of, of, {.mask = mask, .dropout_p = 0.25});
  };
  check_result_may_be_written(attend, x, 3e-2);
}
