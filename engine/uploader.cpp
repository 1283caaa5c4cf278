#include "engine/uploader.h"

#include "engine/tape.h"

namespace ferry {
namespace {

struct Upload final : Op {
  Upload(kernels::PinnedRing& ring, const Device& target) : ring(ring), target(target) {}
  kernels::PinnedRing& ring;  // only `run` uses it, so the tape may outlive it
  Device target;

  std::string_view name() const override { return "to"; }
  OpClass op_class() const override { return OpClass::transfer; }
  Specs infer(Inputs in) const override { return {{impl(in[0]).layout.packed(), in[0].dtype(), target}}; }
  Tensors backward(const Backward& pass) const override { return {pass.grad().to(pass.input_port().device)}; }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    auto& side = static_cast<kernels::CudaStream&>(stream.backend().communication());
    run_fenced(side, {}, out, [&] {
      if constexpr (kernels::kCudaBuilt) {
        kernels::upload(side, ring, buffer_of(out[0]).data, buffer_of(in[0]).data, impl(out[0]).storage->bytes());
      }
    });
  }
};

}  // namespace

Tensor Uploader::send(const Tensor& x, const Device& device) {
  if (!x.device().is_cpu() || !device.is_cuda() || x.device().is_group() || device.is_group()) return x.to(device);
  return apply(Upload(ring_, device), {is_dense(x) ? x : x.clone()});
}

}  // namespace ferry
