// Every op goes down the calling thread's stack of stages. A stage does one job, and hands the op to whichever stage
// comes next without knowing it. Scopes such as NoGrad, Autocast and a trace put a stage in, or take one out.
#pragma once

#include <array>
#include <cstdint>

#include "engine/dispatch/op.h"

namespace ferry {

/// The places in the stack, from the top. Each has a file of its name in stages/.
enum class Level : std::uint8_t {
  devices,        // checks that the tensors are on one device
  autocast,       // lowers the inputs' precision
  transforms,     // runs an op inside `jvp` or `vmap` as ops on tangents or on whole batches
  decomposition,  // replaces a fused primitive with simpler ops
  autograd,       // records on the tape
  outputs,        // runs the shape rule and makes the outputs; from here down an op is a `Launch`
  interceptor,    // lets `checkpoint` see and redirect memory
  versions,       // counts writes in place
  sharding,       // runs an op on a group as ops on its ranks' shards
  deferral,       // records for `nn::deferred`, and runs what it cannot record
  trace,          // records for `compile`, and runs nothing
  anomaly,        // looks for new NaNs
  kernel,         // queues the kernel
};

/// Whether a launch's outputs were made for it, or existed before.
enum class Writes { fresh, in_place };

/// An op with the tensors that it reads and writes.
struct Launch {
  const OpPointer& op;
  Inputs inputs;
  Outputs outputs;
  Writes writes;
};

class Stage;

/// The part of the stack below a stage.
class Next {
 public:
  explicit Next(Stage* const* top) : top_(top) {}

  Tensors apply(const OpPointer& op, Inputs inputs) const;
  void launch(const Launch& launch) const;

 private:
  Stage* const* first_stage() const {
    Stage* const* stage = top_;
    while (*stage == nullptr) ++stage;
    return stage;
  }

  Stage* const* top_;
};

/// The ops that a stage itself calls start at the top again.
class Stage {
 public:
  /// An op whose outputs do not exist yet.
  virtual Tensors apply(const OpPointer& op, Inputs inputs, Next next) { return next.apply(op, inputs); }

  virtual void launch(const Launch& launch, Next next) { next.launch(launch); }

 protected:
  ~Stage() = default;  // trivial, so the built-in stages still work while the process exits
};

inline Tensors Next::apply(const OpPointer& op, Inputs inputs) const {
  Stage* const* stage = first_stage();
  return (*stage)->apply(op, inputs, Next(stage + 1));
}

inline void Next::launch(const Launch& launch) const {
  Stage* const* stage = first_stage();
  (*stage)->launch(launch, Next(stage + 1));
}

/// A stage or null for each level. The levels `outputs` and `kernel` are never empty.
struct StageStack {
  std::array<Stage*, static_cast<std::size_t>(Level::kernel) + 1> stages = {};

  Stage*& operator[](Level level) { return stages[static_cast<std::size_t>(level)]; }
  Stage* operator[](Level level) const { return stages[static_cast<std::size_t>(level)]; }
};

/// The calling thread's.
StageStack& stage_stack();

/// Puts `stage`, or nothing, at a level until the end of the scope.
class StageScope : Scoped<Stage*> {
 public:
  StageScope(Level level, Stage* stage) : Scoped(stage_stack()[level], stage) {}
};

/// The calling thread's stack without the stages that belong to one call: transforms, interceptors and the trace. The
/// others are immutable and never destroyed, so the result can be kept, compared, and used later or on another thread.
StageStack current_settings();

/// The default settings under NoGrad, except that the choice of kernels follows the calling thread's.
StageStack plain_settings();

/// Uses other settings until the end of the scope.
class SettingsScope : Scoped<StageStack> {
 public:
  explicit SettingsScope(const StageStack& settings);
};

}  // namespace ferry
