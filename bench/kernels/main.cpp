// Memory-bound kernels on a GPU, on 16384 x 8192 elements.
#include <ferry/ferry.h>

#include "bench/common/timing.h"

using namespace ferry;

namespace {

/// `passes` is how many tensors of that size the op must read or write.
void add(const std::string& name, DType dtype, int passes,
         const std::function<Tensor(const Tensor&, const Tensor&)>& op) {
  bench::add(name + '_' + std::string(to_string(dtype)), cuda(), 10, [=]() -> bench::Case {
    const Tensor a = randn({16384, 8192}, {dtype, cuda()}), b = randn_like(a);
    return {[=] { op(a, b); }, static_cast<double>(passes * a.numel() * itemsize(dtype))};
  });
}

}  // namespace

int main(int argc, char** argv) {
  using Input = const Tensor&;
  add("copy", f32, 2, [](Input a, Input b) { return b.copy_(a); });
  add("add", f32, 3, [](Input a, Input b) { return a + b; });
  add("add_row", f32, 2, [](Input a, Input b) { return a + b[0]; });
  add("transpose", f32, 2, [](Input a, Input /*b*/) { return transpose(a, 0, 1).contiguous(); });
  add("sum_all", f32, 1, [](Input a, Input /*b*/) { return sum(a); });
  add("sum_dim0", f32, 1, [](Input a, Input /*b*/) { return sum(a, 0); });
  add("sum_dim1", f32, 1, [](Input a, Input /*b*/) { return sum(a, 1); });
  add("gelu", bf16, 2, [](Input a, Input /*b*/) { return gelu(a, Approximate::tanh); });
  add("softmax", bf16, 2, [](Input a, Input /*b*/) { return softmax(a, 1); });
  return bench::run(argc, argv);
}
