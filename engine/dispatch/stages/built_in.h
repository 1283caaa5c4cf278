// The stages that every thread starts with, and those of their settings that have no public scope.
#pragma once

#include <string_view>

#include "engine/dispatch/stage.h"

namespace ferry {

Stage& devices_stage();
Stage& autograd_stage();
Stage& outputs_stage();
Stage& versions_stage();

/// An op is decomposed when its kernel refuses the inputs, or `always`, which gives tests a reference for the kernels.
Stage& decomposition_stage(bool always = false);
bool always_decomposes();

/// If it `defers`, backward leaves the gradients of replicated leaves as partial sums.
Stage& sharding_stage(bool defers = false);
bool defers_reduction();

/// Which kernels ops may use: only those whose results repeat to the bit, and also those that round f32 to TF32.
struct KernelChoice {
  bool deterministic = false, tf32 = false;
};

Stage& kernel_stage(KernelChoice choice = {});

/// GradMode without a scope.
void set_grad_enabled(bool enabled);

/// The op whose derivative this thread is running, for DetectAnomaly's message. Empty outside backward.
std::string_view& running_derivative();

}  // namespace ferry
