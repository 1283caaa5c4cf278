// A fold of n buffers is a pointwise program with n inputs, so the map kernels run it: they issue all of an element's
// loads before the first add. It moves n + 1 buffers, where copying and adding in turn moves 5 (n - 1).
#include "kernels/combine.h"

#include <map>
#include <mutex>
#include <tuple>

#include "kernels/dispatch.h"
#include "kernels/immortal.h"

namespace ferry::kernels {
namespace {

Function function_of(Fold fold) {
  if (fold == Fold::min) return Function::minimum;
  if (fold == Fold::max) return Function::maximum;
  return fold == Fold::sum ? Function::add : Function::mul;
}

Program make_program(int inputs, int outputs, Fold fold, int divisor) {
  std::vector<Instruction> code;
  const auto emit = [&](const Instruction& instruction) {
    code.push_back(instruction);
    return inputs + static_cast<int>(code.size()) - 1;
  };
  int total = 0;
  for (int input = 1; input < inputs; ++input) total = emit({function_of(fold), {total, input}});
  if (divisor != 1) total = emit({Function::div, {total, emit({.constant = static_cast<double>(divisor)})}});
  return {inputs, std::move(code), std::vector<int>(outputs, total)};
}

const Program& program_for(int inputs, int outputs, Fold fold, int divisor) {
  static auto& mutex = immortal<std::mutex>();
  static auto& programs = immortal<std::map<std::tuple<int, int, Fold, int>, Program>>();
  const std::tuple key(inputs, outputs, inputs == 1 ? Fold::sum : fold, divisor);
  const std::lock_guard lock(mutex);
  if (const auto found = programs.find(key); found != programs.end()) return found->second;
  return programs.emplace(key, std::apply(make_program, key)).first->second;
}

}  // namespace

void combine(Stream& stream, std::span<const Buffer> inputs, std::span<const Buffer> outputs, Fold fold, int divisor) {
  const Buffer& first = outputs.front();
  if (numel(first.shape) == 0) return;
  Mapping mapping{
      .program = &program_for(static_cast<int>(inputs.size()), static_cast<int>(outputs.size()), fold, divisor),
      .compute = wide(first.dtype),
      .shape = first.shape};
  for (const Buffer& input : inputs) mapping.inputs.push_back({.buffer = input});
  for (const Buffer& output : outputs) mapping.outputs.push_back(output);
  dispatch(stream, [&](auto& on) { map(on, mapping); });
}

}  // namespace ferry::kernels
