// The kernels that keep awkward sizes quick. The values are small whole numbers, so every sum is exact.
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

TEST_CASE("batches of matmuls with unaligned rows are right in every layout", "[odd-sizes][gpu]") {
  const Device device = gpu_devices().back();
  const auto factor = [&](std::int64_t batch, std::int64_t rows, std::int64_t columns, bool transposed) {
    // A view, whose rows have a gap and whose start is odd.
    const Shape stored = transposed ? Shape{batch, columns, rows + 2} : Shape{batch, rows, columns + 2};
    const Tensor x =
        narrow(randint(-1, 2, stored, {.device = device}).to(transposed ? f16 : bf16), 2, 1, stored[2] - 2);
    return transposed ? transpose(x, 1, 2) : x;
  };
  for (const Shape& size : {Shape{70, 197, 64, 197}, Shape{70, 197, 197, 64}, Shape{600, 49, 9, 33}}) {
    for (const int layout : {0, 1, 2, 3}) {
      CAPTURE(size, layout);
      const Tensor a = factor(size[0], size[1], size[2], layout % 2 == 1);
      const Tensor b = factor(size[0], size[2], size[3], layout / 2 == 1).to(a.dtype());
      CHECK(all(matmul(a, b).to(f32) == matmul(a.to(f32), b.to(f32))).item<bool>());
    }
  }
}

TEST_CASE("a long matmul adds the terms that split-K leaves over", "[odd-sizes][gpu]") {
  const Options half{bf16, gpu_devices().back()};
  const auto gram = [](const Tensor& x) { return matmul(transpose(x, 0, 1), x); };
  const auto step = compile(gram);
  for (const std::int64_t width : {64, 512}) {
    for (const std::int64_t terms : {6081, 8577, 11528}) {
      CAPTURE(width, terms);
      const Tensor x = cat({zeros({terms - 1, width}, half), ones({1, width}, half)}, 0);
      CHECK(all(gram(x) == 1).item<bool>());
      CHECK(all(step(x) == 1).item<bool>());
    }
  }
}

TEST_CASE("convolutions of channels that do not divide by 8 are right in all three maps", "[odd-sizes][gpu]") {
  const Device device = gpu_devices().back();
  for (const auto& [in, out, stride] : {std::tuple(67, 131, 1), {16, 9, 2}, {58, 64, 1}}) {
    CAPTURE(in, out, stride);
    const Tensor x = randint(-1, 2, {3, in, 81, 79}), w = randint(-1, 2, {out, in, 3, 3});
    const auto results_in = [&](DType dtype, int64_t step) {
      const auto leaf = [&](const Tensor& t) { return t.to(device).to(dtype).to(channels_last).requires_grad_(); };
      const List leaves{leaf(x), leaf(w)};
      const Tensor y = conv2d(leaves[0], leaves[1], {}, {.stride = step, .padding = 1});
      List all = grad({y}, leaves, {.grad_outputs = {sign(y.detach())}});
      all.push_back(y);
      return all;
    };
    const List got = results_in(f16, stride), wanted = results_in(f32, stride);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(all(got[i] == round(wanted[i]).to(f16)).item<bool>());
  }
}

TEST_CASE("an embedding's gradient is right whether its ids are ranked or sorted", "[odd-sizes][gpu]") {
  const Device device = gpu_devices().back();
  // Words, width and ids: a table of odd bytes, one of packs, the most ids that are ranked, and a vast vocabulary.
  for (const Shape& size :
       {Shape{7, 3, 1}, Shape{301, 36, 1001}, Shape{5000, 4, 16384}, Shape{5000, 4, 16385}, Shape{500000, 4, 9000}}) {
    CAPTURE(size);
    const Tensor any = randint(0, size[0], {size[2]}), ids = where(remainder(any, 3) == 0, size[0] - 1, any);
    const Tensor incoming = randint(-3, 4, {size[2], size[1]}).to(f32);
    const auto gradient_on = [&](const Device& place) {
      const Tensor table = zeros({size[0], size[1]}, {f32, place, true});
      (void)full(table.shape(), 5, {f32, place});  // so that freed memory is not zero by chance
      return grad(embedding(ids.to(place), table), table, {.grad_outputs = {incoming.to(place)}}).to(cpu());
    };
    CHECK(all(gradient_on(device) == gradient_on(cpu())).item<bool>());
  }
}
