#include "engine/ops/draw.h"

#include "engine/dispatch/stages/interceptor.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/formula/formula_op.h"

namespace ferry {

Tensor with_next_draw(Generator& generator, const std::function<Tensor(const Draw&)>& use) {
  if (Trace* trace = Trace::active()) trace->draws(generator);
  Generator state = generator;
  const bool repeats = Interceptor::redirects(state);
  Tensor result = use({state.seed, state.counter});
  if (!repeats) ++generator.counter;
  return result;
}

Argument uniform_numbers(const Draw& draw, const Shape& shape) {
  return Argument::generated(kernels::Source::Kind::uniform, shape, draw.seed, draw.counter);
}

void DrawAsTensor::run(kernels::Stream& stream, Inputs /*inputs*/, Outputs outputs) const {
  const kernels::Buffer words = buffer_of(outputs[0]);
  kernels::fill(stream, number_source(static_cast<int64_t>(draw.seed)), words.slice(0, 0, 1));
  kernels::fill(stream, number_source(static_cast<int64_t>(draw.counter)), words.slice(0, 1, 1));
}

}  // namespace ferry
