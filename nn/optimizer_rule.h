// What an optimizer's algorithm gives the machinery that they all share.
#pragma once

#include <ferry/optim.h>

#include <string_view>
#include <vector>

#include "engine/formula.h"

namespace ferry::optim {

struct Slot {
  Tensor parameter, gradient;  // the gradient only during a step
  Tensors moments;             // laid out like the parameter, in its wide dtype
  Tensors counters;            // 0-d and f64
};

class Optimizer::Rule {
 public:
  virtual ~Rule() = default;

  virtual std::string_view name() const = 0;

  /// How many of each a slot has. They start at zero.
  virtual std::size_t moments() const = 0;
  virtual std::size_t counters() const { return 0; }

  /// The slots have one device and dtype. `lr` is 0-d, on that device.
  virtual void update(const std::vector<Slot*>& slots, const Tensor& lr) const = 0;
};

/// Throws unless `low <= value < high`.
void check_range(std::string_view call, std::string_view option, double value, double low, double high);

}  // namespace ferry::optim
