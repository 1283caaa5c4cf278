// A profile names the ops that ran as their decompositions.
#include <sstream>

#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

DEVICE_TEST("a profile lists each op that ran as its decomposition, with the reason", "[compile]") {
  const auto step = compile([](const Tensor& x) { return matmul(matmul(x, x), x); });
  CHECK(step.profile(ones({2, 2}, {f32, device})).decompositions.empty());

  const Tensor integers = ones({2, 2}, {i64, device});
  step(integers);
  const Profile replayed = step.profile(integers);
  REQUIRE(replayed.decompositions.size() == 1);
  CHECK(replayed.decompositions[0].op == "matmul");
  CHECK(replayed.decompositions[0].calls == 2);
  CHECK(replayed.decompositions[0].reason.ends_with("takes i64[2, 2], i64[2, 2]"));
  std::ostringstream table;
  table << replayed;
  CHECK(table.str().find("decomposed: matmul, 2 calls: no kernel on ") != std::string::npos);
}

DEVICE_TEST("attention states why it ran as its decomposition", "[compile][attention]") {
  const Tensor x = randn({4, 8}, {f32, device, true});
  const auto step = compile([&](bool create_graph) {
    return grad(sum(scaled_dot_product_attention(x, x, x)), x, {.create_graph = create_graph});
  });
  CHECK(step.profile(false).decompositions.empty() == device.is_cpu());
  const Profile profile = step.profile(true);
  REQUIRE(profile.decompositions.size() == 1);
  CHECK(profile.decompositions[0].op.starts_with("scaled_dot_product_attention"));
  CHECK(profile.decompositions[0].reason.ends_with(device.is_cpu() ? "no second derivative" : "128 queries and keys"));
}
