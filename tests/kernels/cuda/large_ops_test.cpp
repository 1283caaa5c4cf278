// The op table's samples are tiny. These are large enough to reach the paths that a GPU's kernels have for long lines
// and many tiles, and are checked against the CPU.
#include <sstream>

#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

/// Runs `op` on both devices, and compares its results and the gradients of its first for the floating inputs.
void check_like_cpu(const std::function<List(const List&)>& op, const List& inputs, double tolerance = 0,
                    bool gradients = false) {
  const auto on = [&](const Device& device) {
    List moved, leaves;
    for (const Tensor& x : inputs) {
      moved.push_back(x.to(device).detach());
      if (gradients && is_floating(x.dtype())) leaves.push_back(moved.back().requires_grad_());
    }
    List results = op(moved);
    if (!gradients) return results;
    Generator generator{.seed = 3};
    const Tensor incoming = randn(results[0].shape(), {results[0].dtype()}, generator).to(device);
    for (const Tensor& gradient : grad({results[0]}, leaves, {.grad_outputs = {incoming}})) results.push_back(gradient);
    return results;
  };
  const List got = on(gpu_devices()[0]), wanted = on(cpu());
  for (std::size_t result = 0; result < got.size(); ++result) {
    CAPTURE(result);
    CHECK(matches(got[result], wanted[result], tolerance));
  }
}

}  // namespace

TEST_CASE("scans by threads, warps, blocks and chunks", "[large][gpu]") {
  manual_seed(1);
  for (const auto& [shape, dim] :
       {std::pair{Shape{37, 8200}, 0}, {{9, 300}, 1}, {{3, 5000}, 1}, {{2, 40001}, 1}, {{9000, 3}, 0}}) {
    CAPTURE(shape, dim);
    const auto extremes = [dim = dim](const List& x) {
      const Sorted found = cummax(x[0], dim);
      return List{found.values, found.indices, cumsum(x[0], dim)};
    };
    check_like_cpu(extremes, {randint(-50, 50, shape) + remainder(reshape(arange(shape[0] * shape[1]), shape), 777)});
    check_like_cpu([dim = dim](const List& x) { return List{cumprod(x[0], dim) + logcumsumexp(x[0], dim)}; },
                   {1 + 1e-3 * randn(shape, {f64})}, 1e-9, true);
  }
}

TEST_CASE("a mask is compacted in tiles and chunks, wherever it starts", "[large][gpu]") {
  manual_seed(11);
  const auto lists = [](const List& x) {
    const Tensor shifted = slice(x[0], 0, 1), numbers = arange(x[0].numel(), {i64, x[0].device()});
    return List{nonzero(x[0]), nonzero_static(shifted, 5000), nonzero(unflatten(shifted, 0, {2, -1, 5})),
                masked_scatter(-numbers, x[0], numbers)};
  };
  for (const auto& [size, share] : {std::pair{301, 0.2}, {8201, 1.0}, {70001, 0.01}, {4300001, 0.1}})
    check_like_cpu(lists, {rand({size}) < share});
}

TEST_CASE("sorts by tiles, by ranks and by pairs are stable", "[large][gpu]") {
  manual_seed(2);
  for (const Shape& shape : {Shape{700, 5}, {5, 600}, {3, 40000}, {2, 70001}, {70, 2049}}) {
    CAPTURE(shape);
    const auto orders = [k = shape[1] / 3](const List& x) {
      return List{argsort(x[0]), argsort(x[1], -1, true), topk(x[0], k).indices, topk(x[0], 2).indices};
    };
    const Tensor wholes = randint(-999, 999, shape);
    check_like_cpu(orders, {where(wholes == 5, kNan, wholes * -0.5), wholes});
  }
  check_like_cpu([](const List& x) { return List{topk(x[0], 3000).indices}; }, {randn({12, 30001})});
}

TEST_CASE("a sort by digits is stable, whichever digits the keys of a row share", "[large][gpu]") {
  manual_seed(12);
  const auto orders = [](const List& x) { return List{argsort(x[0]), topk(x[0], x[0].size(-1) - 9).indices}; };
  const Tensor reals = randn({4, 33001}), wholes = randint(0, 300, {140001});
  check_like_cpu(orders,
                 {stack({where(reals[0] > 3, kNan, reals[0]), round(reals[1]), abs(reals[2]), zeros({33001})})});
  check_like_cpu(orders, {reals.to(bf16)});
  check_like_cpu(orders, {stack({wholes, bitwise_left_shift(wholes, 44), wholes - 7})});
}

TEST_CASE("unique sorts values of every dtype without their indices", "[large][gpu]") {
  manual_seed(13);
  const auto distinct = [](const List& x) {
    const UniqueResult found = unique(x[0], {.return_counts = true});
    return List{found.values, found.counts};
  };
  const Tensor reals = randn({140001}), wholes = randint(-100, 100, {140001});
  check_like_cpu(distinct, {reals}, 0, /*gradients=*/true);
  for (const DType dtype : {f16, bf16, f32, f64})
    check_like_cpu(distinct, {where(reals > 3.5, kNan, where(reals < -3.5, 1 / (reals * 0), reals)).to(dtype)});
  for (const DType dtype : {boolean, u8, DType::i8, DType::i16, i32, i64}) check_like_cpu(distinct, {wholes.to(dtype)});
  check_like_cpu(distinct, {bitwise_left_shift(abs(wholes), 25).to(DType::u32)});
  check_like_cpu(distinct, {full({9}, -7)});
}

TEST_CASE("histograms, searches and gathers of many elements", "[large][gpu]") {
  manual_seed(3);
  const Tensor bins = randint(0, 37, {30001});
  check_like_cpu([](const List& x) { return List{bincount(x[0]), bincount(x[0], x[0].to(f32))}; }, {bins});
  check_like_cpu(
      [](const List& x) {
        return List{searchsorted(x[0], x[1]), searchsorted(x[0], x[1], {.right = true})};
      },
      {sort(randint(0, 37, {3, 50})).values, randint(-1, 39, {3, 400})});
  check_like_cpu(
      [](const List& x) {
        return List{pad(x[0], {2, 1, 1, 3}, PadMode::reflect)};
      },
      {randn({5, 3, 300, 301})});
}

TEST_CASE("the last of equal indices wins among many, and sums lose none", "[large][gpu]") {
  manual_seed(10);
  const auto writes = [](const List& x) {
    const Tensor line = x[1][0], few = narrow(x[1], 1, 0, 20);
    return List{scatter(x[0], 1, x[1], x[2]), scatter(x[0], 1, few, x[2]), scatter_add(x[0], 1, x[1], x[2]),
                index_copy(transpose(x[0], 0, 1).contiguous(), 0, line, transpose(x[2], 0, 1).contiguous())};
  };
  const auto whole = [](const Shape& shape) { return randint(-3, 4, shape).to(f32); };
  check_like_cpu(writes, {whole({1000, 700}), randint(0, 700, {999, 601}), whole({1000, 601})});
  check_like_cpu([](const List& x) { return List{scatter(x[0], 1, x[1], x[2])}; },
                 {whole({23, 70001}), randint(0, 70001, {23, 40003}), whole({23, 40003})});
}

TEST_CASE("one kernel follows several indices, from either end", "[large][gpu]") {
  manual_seed(13);
  const auto reads = [](const List& x) {
    return List{x[0].index({indexing::Slice(), x[1], x[2]}), transpose(x[0], 0, 3).index({x[2], x[1], x[2], x[2]})};
  };
  check_like_cpu(reads, {randn({3, 7, 4, 5}, {f64}), randint(-7, 7, {90, 1}), randint(-3, 3, {11})}, 1e-11, true);
}

TEST_CASE("a thread resamples or pools several planes", "[large][gpu]") {
  manual_seed(4);
  const auto resized = [](const List& x) {
    return List{interpolate(x[0], {.size = {170, 150}, .mode = Interpolation::bicubic, .antialias = true})};
  };
  check_like_cpu(resized, {randn({1, 11, 210, 140}, {f64})}, 1e-11, true);
  const auto pooled = [](const List& x) {
    const auto [values, indices] = max_pool2d_with_indices(x[0], 3, {.stride = 2, .padding = 1});
    return List{values + max_pool2d(x[0], 2), indices};
  };
  check_like_cpu(pooled, {randn({1, 11, 320, 302})}, 1e-6, true);
}

TEST_CASE("grids and bags of many channels", "[large][gpu]") {
  manual_seed(5);
  const List warp{randn({2, 19, 9, 11}, {f64}), randn({2, 13, 17, 2}, {f64})};
  const auto warped = [](const List& x) { return List{grid_sample(x[0], x[1])}; };
  const auto slopes = [](const List& x) {
    const std::vector<Tensor> found =
        grad({sum(square(grid_sample(x[0], x[1] * mean(x[0]))))}, x, {.create_graph = true});
    return List{sum(square(found[0])) + sum(square(found[1]))};
  };
  check_like_cpu(warped, warp, 1e-11, true);
  check_like_cpu(slopes, warp, 1e-9, true);
  const List bagged{randint(0, 20, {90}), randint(-2, 3, {20, 24}).to(f32), tensor({0, 0, 1, 6, 50}).to(i64)};
  for (const auto mode : {EmbeddingBagMode::mean, EmbeddingBagMode::max}) {
    const auto bags = [mode](const List& x) {
      return List{embedding_bag(x[0], x[1], x[2], {}, {.mode = mode, .padding_idx = 3})};
    };
    check_like_cpu(bags, bagged, 1e-5, true);
  }
  const Deterministic in_order;
  check_like_cpu(warped, warp, 1e-11, true);
}

TEST_CASE("on logical ranks, grid_sample adds an image's gradient in a fixed order", "[large][same-bits][gpu]") {
  manual_seed(14);
  const comm::Group group({gpu_devices()[0]}, {.logical_ranks = 2});
  const Tensor image = comm::shard(randn({2, 3, 4, 4}), group).requires_grad_();
  const Tensor grid = comm::shard(randn({2, 60, 60, 2}), group), incoming = comm::shard(randn({2, 3, 60, 60}), group);
  const auto gradient = [&](bool deterministic) {
    const Deterministic mode(deterministic);
    return grad(grid_sample(image, grid), image, {.grad_outputs = {incoming}}).to(cpu());
  };
  CHECK(matches(gradient(false), gradient(true), 0));
}

TEST_CASE("CTC has more states than a block has threads", "[large][gpu]") {
  manual_seed(6);
  const auto loss = [](const List& x) {
    return List{ctc_loss(x[0], x[1], x[2], x[3], {.reduction = Reduction::none})};
  };
  check_like_cpu(loss,
                 {log_softmax(randn({420, 2, 9}, {f64}), 2), randint(1, 9, {2, 270}), tensor({420, 90}).to(i64),
                  tensor({270, 31}).to(i64)},
                 1e-9, true);
}

TEST_CASE("a grouped matmul keeps each group to its own rows and terms", "[large][gpu]") {
  manual_seed(7);
  // Small whole numbers make every sum exact. The 35 groups include empty ones, and the last rows are in none.
  const Tensor ends = cumsum(cat({tensor({0, 2200, 0, 64, 129}).to(i64), randint(0, 9, {30})}), 0);
  const auto small = [](const Shape& shape) { return randint(-1, 2, shape).to(f16); };
  for (const bool by_columns : {false, true}) {
    CAPTURE(by_columns);
    const auto product = [&](const List& x) {
      const Tensor y = grouped_mm(x[0].requires_grad_(),
                                  by_columns ? transpose(x[1].requires_grad_(), 1, 2) : x[1].requires_grad_(), x[2]);
      List results = grad({y}, {x[0], x[1]}, {.grad_outputs = {x[3]}});
      results.push_back(y);
      return results;
    };
    check_like_cpu(product, {small({2700, 328}), by_columns ? small({35, 264, 328}) : small({35, 328, 264}), ends,
                             small({2700, 264})});
  }
}

TEST_CASE("a matmul whose rows are not aligned is padded or cut without a trace", "[large][gpu]") {
  manual_seed(8);
  const Options on{f32, gpu_devices()[0]};
  // Small whole numbers make every sum exact, so f32, which is not padded, must give the same.
  const List inputs{randint(-1, 2, {2047, 1433}, on), randint(-1, 2, {3001, 1433}, on), randint(-1, 2, {3001}, on)};
  const Tensor incoming = randint(-1, 2, {2047, 3001}, on);
  const auto results_in = [&](DType dtype, bool spaced) {
    const auto laid_out = [&](const Tensor& x) {
      return narrow(pad(x.to(dtype), {0, spaced ? 7 : 0}, kNan), -1, 0, x.size(-1)).detach();
    };
    List leaves;
    for (const Tensor& x : inputs) leaves.push_back(laid_out(x).requires_grad_());
    const Tensor y = linear(leaves[0], leaves[1], leaves[2]);
    List results = grad({y}, leaves, {.grad_outputs = {laid_out(incoming)}});
    results.push_back(y);
    return results;
  };
  const List wanted = results_in(f32, false);
  for (const bool spaced : {false, true}) {
    const List got = results_in(f16, spaced);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(all(got[i] == wanted[i]).item<bool>());
  }
}

TEST_CASE("a compiled step spaces out the rows of its logits", "[large][gpu]") {
  manual_seed(9);
  const Options on{f32, gpu_devices()[0], true};
  const Tensor x = randn({3, 700, 512}, on), w = randn({2051, 512}, on), b = randn({2051}, on);
  const Tensor labels = randint(0, 2051, {2100}, {i64, x.device()});
  const auto gradients = [&] {
    const Autocast mixed(bf16);
    return grad({cross_entropy(flatten(linear(x / 32, w, b), 0, 1), labels, {.reduction = Reduction::sum})}, {x, w, b});
  };
  std::ostringstream log;
  const List got = compile(gradients, {.log = &log})(), wanted = gradients();
  CHECK(log.str().find("after align_rows") != std::string::npos);
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(matches(got[i], wanted[i], 2e-2));
}

TEST_CASE("logical ranks space out the rows of their logits", "[large][gpu]") {
  manual_seed(9);
  const comm::Group group({gpu_devices()[0]}, {.logical_ranks = 2});
  const Tensor x = comm::shard(randn({4200, 256}) / 32, group), labels = comm::shard(randint(0, 257, {4200}), group);
  const Tensor w = randn({257, 256}).to(group).requires_grad_();
  const auto gradient = [&] {
    const Autocast mixed(bf16);
    return grad(cross_entropy(linear(x, w), labels, {.reduction = Reduction::sum}), w);
  };
  std::ostringstream log;
  CHECK(matches(compile(gradient, {.log = &log})(), gradient(), 2e-2));
  CHECK(log.str().find("bf16[2100, 257] by [264, 1]") != std::string::npos);
}
