#include "engine/compile/replay/rehearsal.h"

#include "engine/dispatch/run_op.h"
#include "kernels/runtime/compile_ahead.h"

namespace ferry::compiler {
namespace {

/// Matmuls and convolutions may be tuned, and the user's own kernels may do anything.
bool can_rehearse(const Instruction& instruction) {
  if (instruction.op == nullptr || instruction.crosses_devices() || !backend_of(instruction.device).is_cuda())
    return false;
  return instruction.op->op_class() != OpClass::matmul && instruction.op->op_class() != OpClass::opaque;
}

void rehearse(const Instruction& instruction, Frame& frame, kernels::Stream& stream) {
  Tensors inputs, outputs;
  for (const View& view : instruction.inputs) inputs.push_back(frame.tensor(view));
  for (const View& view : instruction.outputs) outputs.push_back(frame.tensor(view));
  const SettingsScope as_traced(instruction.settings);
  run_op(*instruction.op, stream, inputs, outputs);
}

}  // namespace

// One GPU is enough: the others of a group launch the same kernels.
std::shared_ptr<const void> compile_primitives_ahead(const Program& program, Frame& frame) {
  std::optional<Device> gpu;
  std::vector<kernels::GraphTask> tasks;
  for (const Instruction& instruction : program.instructions) {
    if (!can_rehearse(instruction) || gpu.value_or(instruction.device) != instruction.device) continue;
    gpu = instruction.device;
    tasks.push_back({[&](kernels::Stream& stream) { rehearse(instruction, frame, stream); }});
  }
  if constexpr (kernels::kCudaBuilt) {
    if (gpu && tasks.size() > 1)
      return compile_ahead(static_cast<kernels::CudaStream&>(backend_of(*gpu).compute()), tasks);
  }
  return nullptr;
}

}  // namespace ferry::compiler
