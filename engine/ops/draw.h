// Random numbers for a primitive whose own kernel draws them, or for several formulas that share a draw.
#pragma once

#include <ferry/random.h>

#include <cstdint>
#include <functional>

#include "engine/dispatch/op.h"

namespace ferry {

class Argument;

/// One use of a generator. With an element's index it decides that element's random number.
struct Draw {
  std::uint64_t seed = 0, counter = 0;
};

/// Calls `use` with the generator's next draw. The generator advances only if that succeeds.
Tensor with_next_draw(Generator& generator, const std::function<Tensor(const Draw&)>& use);

/// As an argument of a formula: a number in [0, 1) for each element of `shape`.
Argument uniform_numbers(const Draw& draw, const Shape& shape);

/// A draw as the i64 tensor {seed, counter}. A kernel must read it from there, since each replay of a compiled step has
/// another (engine/compile/ir/draws.h).
struct DrawAsTensor final : Op {
  static constexpr std::string_view kKind = "draw";

  DrawAsTensor(const Draw& draw, const Device& device) : draw(draw), device(device) {}
  Draw draw;
  Device device;

  std::string_view kind() const override { return kKind; }
  Attributes attributes() const override { return {{"seed", draw.seed}, {"draw", draw.counter}}; }
  OpClass op_class() const override { return OpClass::movement; }
  Specs infer(Inputs /*inputs*/) const override { return {{Layout::row_major({2}), i64, device}}; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }
  void run(kernels::Stream& stream, Inputs inputs, Outputs outputs) const override;
};

}  // namespace ferry
