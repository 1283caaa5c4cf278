// A host program with CUDA code of its own. Its kernel becomes an op that passes gradcheck and runs in a compiled step,
// and ferry works on a buffer that the host allocated, between two pieces of work on the host's stream.
#include <ferry/ferry.h>

#include <iostream>
#include <stdexcept>

#include "snake.h"

using namespace ferry;
using List = std::vector<Tensor>;

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("it is not so that " + what);
  std::cout << what << '\n';
}

void snake_on_gpu(const CustomKernel::Launch& launch) {
  const CustomKernel::Array &x = launch.inputs[0], &y = launch.outputs[0];
  if (x.dtype != f64) throw Error("snake: the kernel takes f64; convert the tensor with .to(f64)");
  std::int64_t count = 1;
  for (const std::int64_t size : x.shape) count *= size;
  check(launch_snake(static_cast<const double*>(x.data), static_cast<double*>(y.data), count, launch.stream));
}

/// The derivative is made of ordinary ops, so it has derivatives in turn.
Tensor snake(const Tensor& x) {
  static const Function function{.name = "snake",
                                 .forward = CustomKernel{.name = "snake", .cuda = snake_on_gpu},
                                 .backward = [](const List& in, const List& /*out*/, const List& grads) {
                                   return List{grads[0] * (1 + sin(2 * in[0]))};
                                 }};
  return function({x})[0];
}

Tensor snake_in_ops(const Tensor& x) { return x + square(sin(x)); }

void add_an_op() {
  const Tensor w = randn({2, 3}, {f64, cuda(), true});
  const GradcheckReport report = gradcheck([](const List& in) { return snake(in[0]); }, {w});
  std::cout << report << '\n';
  expect(report.ok, "the op passes gradcheck");

  const auto step = compile([&](const Tensor& x) { return grad(sum(square(snake(w * x))), w); });
  bool agrees = true;
  for (int call = 0; call < 4; ++call) {  // from the second on, the kernel is a node of a CUDA graph
    const Tensor x = randn({2, 3}, {f64, cuda()});
    agrees = allclose(step(x), grad(sum(square(snake_in_ops(w * x))), w)) && agrees;
  }
  expect(agrees && step.traces() == 1, "a compiled step replays it");
}

void share_a_buffer() {
  constexpr std::int64_t kCount = 1 << 20;
  constexpr std::size_t kBytes = kCount * sizeof(double);
  std::vector<double> values(kCount, 1);
  cudaStream_t stream = nullptr;
  double* buffer = nullptr;
  bool freed = false;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMalloc(reinterpret_cast<void**>(&buffer), kBytes));
  {
    const auto deleter = [&freed](void* data) { freed = cudaFree(data) == cudaSuccess; };
    const Tensor x = from_blob(buffer, f64, {kCount}, {.device = cuda(), .deleter = deleter});
    check(cudaMemcpyAsync(buffer, values.data(), kBytes, cudaMemcpyHostToDevice, stream));
    check(launch_snake(buffer, buffer, kCount, stream));
    take_from_stream(x, stream);
    x *= 2;
    hand_to_stream(x, stream);
    check(launch_snake(buffer, buffer, kCount, stream));
    check(cudaMemcpyAsync(values.data(), buffer, kBytes, cudaMemcpyDeviceToHost, stream));
    take_from_stream(x, stream);  // so that the deleter waits for the copy
  }
  synchronize(cuda());
  check(cudaStreamDestroy(stream));
  const Tensor wanted = snake_in_ops(2 * snake_in_ops(ones({kCount}, {.dtype = f64})));
  expect(allclose(from_blob(values.data(), f64, {kCount}), wanted), "the host and ferry take turns on one buffer");
  expect(freed, "the buffer is freed after its last use");
}

}  // namespace

int main() try {
  if (cuda_device_count() == 0) {
    std::cout << "skipped: there is no GPU\n";
    return 77;
  }
  add_an_op();
  share_a_buffer();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
