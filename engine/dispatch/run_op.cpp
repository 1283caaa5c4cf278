#include "engine/dispatch/run_op.h"

#include <algorithm>

#include "kernels/ops/matmul.h"
#include "kernels/runtime/modelled_device.h"

namespace ferry {

void model_op(const Op& op, kernels::Stream& stream, Inputs inputs, Outputs outputs) {
  if (op.crosses_devices()) return op.run(stream, inputs, outputs);
  kernels::KernelWork work{.multiply_adds = op.multiply_adds(inputs, outputs),
                           .dtype = (inputs.empty() ? outputs : inputs).front().dtype(),
                           .is_attention = op.op_class() == OpClass::per_sample,
                           .allows_tf32 = std::ranges::count(op.attributes(), "tf32", &Attribute::name) > 0};
  const auto add_bytes = [&](const Tensor& x, int64_t most) {
    work.bytes += std::min({x.numel(), impl(x).layout.extent(), most}) * itemsize(x.dtype());
  };
  const bool picks = op.op_class() == OpClass::movement && outputs.size() == 1;  // as an embedding does from its table
  for (const Tensor& x : inputs) add_bytes(x, picks ? outputs[0].numel() : x.numel());
  for (const Tensor& x : outputs) add_bytes(x, x.numel());
  const bool calls_library = op.op_class() == OpClass::matmul && outputs[0].device().is_cuda();
  const kernels::Scratch workspace(stream, calls_library ? kernels::kMatmulWorkspace : 0);  // cuDNN may take more
  static_cast<kernels::ModelledDevice&>(stream.backend()).run_kernel(op.name(), work);
}

}  // namespace ferry
