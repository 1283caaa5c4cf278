// The bottom of the stack: the compute stream waits for other streams' work on the tensors, and the kernel is queued.
#include <array>
#include <utility>

#include "engine/dispatch/run_op.h"
#include "engine/dispatch/stages/built_in.h"

namespace ferry {
namespace {

struct KernelStage final : Stage {
  constexpr explicit KernelStage(KernelChoice choice) : choice(choice) {}
  KernelChoice choice;

  void launch(const Launch& launch, Next /*next*/) override {
    kernels::Stream& stream = impl(launch.outputs.front()).storage->backend().compute();
    if (!launch.op->crosses_devices()) {
      for (const Tensor& input : launch.inputs) impl(input).storage->await(stream, Use::read);
      for (const Tensor& output : launch.outputs) impl(output).storage->await(stream, Use::write);
    }
    run_op(*launch.op, stream, launch.inputs, launch.outputs);
  }
};

KernelChoice current_choice() { return static_cast<const KernelStage*>(stage_stack()[Level::kernel])->choice; }

/// Returns what the field was.
bool set_choice(bool KernelChoice::*field, bool value) {
  KernelChoice choice = current_choice();
  const bool outer = std::exchange(choice.*field, value);
  stage_stack()[Level::kernel] = &kernel_stage(choice);
  return outer;
}

}  // namespace

Stage& kernel_stage(KernelChoice choice) {
  static std::array stages{KernelStage({false, false}), KernelStage({false, true}), KernelStage({true, false}),
                           KernelStage({true, true})};
  return stages[(choice.deterministic ? 2 : 0) + (choice.tf32 ? 1 : 0)];
}

bool is_deterministic() { return current_choice().deterministic; }
Deterministic::Deterministic(bool enabled) : outer_(set_choice(&KernelChoice::deterministic, enabled)) {}
Deterministic::~Deterministic() { set_choice(&KernelChoice::deterministic, outer_); }

bool is_tf32_allowed() { return current_choice().tf32; }
AllowTf32::AllowTf32(bool enabled) : outer_(set_choice(&KernelChoice::tf32, enabled)) {}
AllowTf32::~AllowTf32() { set_choice(&KernelChoice::tf32, outer_); }

}  // namespace ferry
