// Casts the floating inputs of matmuls, convolutions and attention to a half type, and hands large matmuls to FP8.
#include <ferry/precision.h>

#include "engine/dispatch/stage.h"
#include "engine/ops/fp8.h"

namespace ferry {
namespace {

struct AutocastStage final : Stage {
  constexpr explicit AutocastStage(DType dtype, AutocastOptions options = {}) : dtype(dtype), options(options) {}
  DType dtype;
  AutocastOptions options;

  Tensors apply(const OpPointer& op, Inputs inputs, Next next) override {
    if (op->precision() != Precision::reduced) return next.apply(op, inputs);
    if (options.fp8 && runs_in_fp8(*op, inputs)) return {fp8_matmul(*op, inputs)};
    Tensors cast;
    for (const Tensor& input : inputs) {
      cast.push_back(is_floating(input.dtype()) && input.dtype() != f64 ? input.to(dtype) : input);
    }
    const StageScope done(Level::autocast, nullptr);  // a decomposition chooses its own dtypes
    return next.apply(op, cast);
  }
};

const AutocastStage* active_autocast() { return static_cast<const AutocastStage*>(stage_stack()[Level::autocast]); }

void set_autocast(std::optional<DType> dtype, const AutocastOptions& options) {
  static AutocastStage to_bf16(bf16), to_f16(f16), to_fp8(bf16, {.fp8 = true});
  stage_stack()[Level::autocast] = !dtype ? nullptr : options.fp8 ? &to_fp8 : *dtype == bf16 ? &to_bf16 : &to_f16;
}

}  // namespace

Autocast::Autocast(std::optional<DType> dtype) : Autocast(dtype, {}) {}

Autocast::Autocast(std::optional<DType> dtype, const AutocastOptions& options)
    : outer_(autocast_dtype()), outer_options_(outer_ ? active_autocast()->options : AutocastOptions()) {
  if (dtype && *dtype != bf16 && *dtype != f16) {
    fail("Autocast", "the dtype is ", *dtype, "; use bf16 or f16, ",
         kernels::is_float8(*dtype) ? "or Autocast(bf16, {.fp8 = true}) for FP8" : "or std::nullopt to switch it off");
  }
  if (options.fp8 && dtype != bf16) fail("Autocast", "FP8 goes with bf16 alone; write Autocast(bf16, {.fp8 = true})");
  set_autocast(dtype, options);
}

Autocast::~Autocast() { set_autocast(outer_, outer_options_); }

std::optional<DType> autocast_dtype() {
  return active_autocast() == nullptr ? std::nullopt : std::optional(active_autocast()->dtype);
}

}  // namespace ferry
