// Runs a fused primitive as simpler ops. Those are recorded themselves, so the stages below never see the primitive.
#include <utility>

#include "engine/dispatch/decomposed.h"
#include "engine/dispatch/stages/built_in.h"

namespace ferry {
namespace {

thread_local constinit DecompositionListener* decomposition_listener = nullptr;

std::string take_refusal(Inputs inputs) {
  std::string reason = std::exchange(decomposition_listener->stated_reason, {});
  if (!reason.empty() || inputs.empty()) return reason;
  constexpr std::size_t kMostShown = 3;
  reason = concat("no kernel on ", inputs[0].device(), " takes");
  for (std::size_t i = 0; i < std::min(inputs.size(), kMostShown); ++i) {
    reason += concat(i == 0 ? " " : ", ", inputs[i].dtype(), inputs[i].shape());
    if (!inputs[i].is_contiguous()) reason += concat(" by ", inputs[i].strides());
  }
  return inputs.size() > kMostShown ? reason + ", ..." : reason;
}

/// Formulas and moves take 8-bit floats. Matmuls, softmax and the like do not, whether or not they have a kernel here.
void refuse_float8(const Op& op, Inputs inputs) {
  for (const Tensor& input : inputs) {
    if (!kernels::is_float8(impl(input).dtype)) continue;
    if (op.op_class() == OpClass::per_sample || op.precision() == Precision::reduced)
      fail(op.name(), "it does not take ", input.dtype(), " tensors; convert with .to(bf16)");
  }
}

struct DecompositionStage final : Stage {
  constexpr explicit DecompositionStage(bool always) : always(always) {}
  bool always;

  Tensors apply(const OpPointer& op, Inputs inputs, Next next) override {
    refuse_float8(*op, inputs);
    if (!always && op->kernel_accepts(inputs)) return next.apply(op, inputs);
    const std::string reason = always || decomposition_listener == nullptr ? "" : take_refusal(inputs);
    std::optional<Tensors> outputs = op->decompose(inputs);
    if (!outputs) return next.apply(op, inputs);
    if (!always) note_decomposition(op->name(), reason);
    return std::move(*outputs);
  }
};

}  // namespace

DecompositionListener::DecompositionListener(Callback callback)
    : callback(std::move(callback)), listening_(decomposition_listener, this) {}

bool refuse_kernel(std::string_view reason) {
  if (decomposition_listener != nullptr) decomposition_listener->stated_reason = reason;
  return false;
}

void note_decomposition(std::string_view op, std::string_view reason) {
  if (decomposition_listener != nullptr) decomposition_listener->callback(op, reason);
}

Stage& decomposition_stage(bool always) {
  static DecompositionStage of_all(true), of_refused(false);
  return always ? of_all : of_refused;
}

bool always_decomposes() { return stage_stack()[Level::decomposition] == &decomposition_stage(true); }

}  // namespace ferry
