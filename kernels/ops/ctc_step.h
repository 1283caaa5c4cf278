// One step of CTC's forward algorithm. The CPU back end includes this file and NVRTC gets it as a string.
#pragma once

#include "kernels/ir/scalar.h"

namespace ferry::scalar {

/// One sample's paths through its states, from the first to the last or `from_end`. Steps and states count from where
/// the paths start. The sums grow with the steps, and a gradient is the exponential of their difference, so they are
/// f64.
template <class W>
struct CtcPaths {
  const W* emissions;    // [steps, states], with `step_stride` between its steps
  f64* arrivals;         // likewise
  const bool* may_skip;  // for each state, whether the one two before it leads to it
  i64 step_stride, steps, states;
  bool from_end;

  i64 place(i64 step, i64 state) const {
    return from_end ? (steps - 1 - step) * step_stride + states - 1 - state : step * step_stride + state;
  }

  /// The log-probability of the paths that reach `state` at `step`, before its emission. It reads the step before.
  f64 arrival(i64 step, i64 state) const {
    const bool skips = state >= 2 && may_skip[from_end ? states + 1 - state : state];
    const f64 stay = after(step - 1, state, true), move = after(step - 1, state - 1, state >= 1);
    const f64 skip = after(step - 1, state - 2, skips), peak = maximum(stay, maximum(move, skip));
    const auto share = [&](f64 term) { return exp(static_cast<W>(term - peak)); };
    return peak == -infinity<f64>() ? peak : log(share(stay) + share(move) + share(skip)) + peak;
  }

  /// The paths that end in the last label or the last blank are those that would reach the last blank next.
  W total() const { return static_cast<W>(arrival(steps, states - 1)); }

 private:
  /// Before the first step, every path is in the first blank.
  f64 after(i64 step, i64 state, bool exists) const {
    if (step < 0) return exists && state == 0 ? 0 : -infinity<f64>();
    const i64 at = place(step, exists ? state : 0);
    const f64 reached = arrivals[at] + emissions[at];
    return exists ? reached : -infinity<f64>();
  }
};

}  // namespace ferry::scalar
