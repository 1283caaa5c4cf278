// Blocks are numbered as a trace first meets them, so two traces of the same work have the same numbers.
#include "engine/compile/trace/check.h"

#include <ferry/autograd.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace ferry::compiler {
namespace {

/// What differs, in words, if anything does.
using Difference = std::optional<std::string>;

bool same_view(const View& a, const View& b) {
  return a.block == b.block && a.dtype == b.dtype && a.layout.shape == b.layout.shape &&
         a.layout.offset == b.layout.offset && a.layout.same_strides(b.layout);
}

bool same_views(const std::vector<View>& a, const std::vector<View>& b) { return std::ranges::equal(a, b, same_view); }

bool same_slot(const Slot& a, const Slot& b) {
  return a.device == b.device && a.layout.shape == b.layout.shape && a.distribution == b.distribution &&
         same_views(a.pieces, b.pieces);
}

bool same_optional_slot(const std::optional<Slot>& a, const std::optional<Slot>& b) {
  return a && b ? same_slot(*a, *b) : a.has_value() == b.has_value();
}

bool same_input(const std::optional<Input>& a, const std::optional<Input>& b) {
  if (!a || !b) return a.has_value() == b.has_value();
  return same_optional_slot(a->after, b->after) && same_slot(a->gradient, b->gradient) &&
         a->loses_history == b->loses_history;
}

bool same_leaf_use(const LeafUse* a, const LeafUse* b) {
  return a->node.lock() == b->node.lock() && same_input(a->gradient, b->gradient) &&
         same_optional_slot(a->replacement, b->replacement);
}

std::vector<const LeafUse*> gradients_used(const GuardsAndEffects& guards_and_effects) {
  std::vector<const LeafUse*> used;
  for (const LeafUse& leaf : guards_and_effects.leaves) {
    if (leaf.gradient || leaf.replacement) used.push_back(&leaf);
  }
  return used;
}

std::map<const bool*, bool> flags_left(const GuardsAndEffects& guards_and_effects) {
  std::map<const bool*, bool> left;
  for (const Flag& use : guards_and_effects.flags) {
    if (use.left) left.emplace(use.flag.lock().get(), *use.left);
  }
  return left;
}

/// Null for the blocks that are the step's own.
std::vector<const Capture*> captures_by_block(const Program& program, const GuardsAndEffects& guards_and_effects) {
  std::vector<const Capture*> captures(program.blocks.size());
  for (const auto& [address, capture] : guards_and_effects.captures) captures[capture.block] = &capture;
  return captures;
}

class Comparison {
 public:
  Comparison(const Original& original, const Recording& again)
      : original_(original),
        again_(again),
        then_(captures_by_block(original.program, original.guards_and_effects)),
        now_(captures_by_block(again.program, again.guards_and_effects)) {
    for (const std::shared_ptr<Storage>& storage : again.leaked) {
      const auto capture = again.guards_and_effects.captures.find(storage.get());
      if (capture != again.guards_and_effects.captures.end()) now_[capture->second.block] = nullptr;
    }
  }

  Difference first() const {
    if (Difference found = in_ops()) return found;
    if (Difference found = in_results()) return found;
    return in_effects();
  }

 private:
  Difference in_ops() const {
    const std::vector<Instruction>&then = original_.program.instructions, &now = again_.program.instructions;
    for (std::size_t i = 0; i < std::max(then.size(), now.size()); ++i) {
      const Difference found = i >= then.size() ? "is new" : i >= now.size() ? "is gone" : in_op(then[i], now[i]);
      if (!found) continue;
      const auto line = [i](const Program& program) {
        return i < program.instructions.size() ? describe(program, program.instructions[i]) : "the end of the step";
      };
      return concat("op ", i, ' ', *found, "\n  traced: ", line(original_.program),
                    "\n  now:    ", line(again_.program));
    }
    return std::nullopt;
  }

  Difference in_op(const Instruction& then, const Instruction& now) const {
    if (*then.op != *now.op || then.device != now.device) return "differs";
    if (then.settings[Level::kernel] != now.settings[Level::kernel])
      return "differs in whether it is Deterministic, or under AllowTf32";
    if (!same_views(then.inputs, now.inputs) || !same_views(then.outputs, now.outputs)) return "has other operands";
    if (Difference found = in_memory(now.inputs)) return found;
    return in_memory(now.outputs);
  }

  /// Both traces have these views.
  Difference in_memory(const std::vector<View>& views) const {
    for (const View& view : views) {
      const Capture *then = then_[view.block], *now = now_[view.block];
      if (then == nullptr && now == nullptr) continue;
      const bool both = then != nullptr && now != nullptr;
      if (both && then->storage.lock() == now->storage.lock()) continue;
      if (!both || then->owned == nullptr || now->owned == nullptr || then->owned->bytes() != now->owned->bytes())
        return concat("uses another tensor as @", view.block);
      if (Difference found = in_constant(view, then->owned, now->owned)) return found;
    }
    return std::nullopt;
  }

  /// Each trace uploads its own copy of the values that the step makes on the host.
  Difference in_constant(const View& view, const std::shared_ptr<Storage>& then,
                         const std::shared_ptr<Storage>& now) const {
    const auto read = [&](const std::shared_ptr<Storage>& storage, DType dtype) {
      const Layout whole = Layout::row_major({static_cast<int64_t>(storage->bytes() / itemsize(dtype))});
      return detail::TensorImpl::make(storage, whole, dtype, again_.program.blocks[view.block].device);
    };
    const auto old_bytes = read(then, u8).to_vector<std::uint8_t>();
    const auto new_bytes = read(now, u8).to_vector<std::uint8_t>();
    const auto changed = std::ranges::mismatch(old_bytes, new_bytes).in1;
    if (changed == old_bytes.end()) return std::nullopt;
    const int64_t element = (changed - old_bytes.begin()) / static_cast<int64_t>(itemsize(view.dtype));
    return concat("uses other values from the host: element ", element, " of @", view.block, " was ",
                  read(then, view.dtype)[element].item<double>(), " and is ",
                  read(now, view.dtype)[element].item<double>());
  }

  Difference in_results() const {
    const std::vector<Slot>&then = original_.guards_and_effects.results, &now = again_.guards_and_effects.results;
    if (then.size() != now.size()) return concat("it returns ", now.size(), " tensors and not ", then.size());
    for (std::size_t i = 0; i < now.size(); ++i) {
      if (!same_slot(then[i], now[i])) return concat("result ", i, " is another tensor");
      if (const Difference found = in_memory(now[i].pieces)) return concat("result ", i, ' ', *found);
    }
    const auto same = [](long double a, long double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    const auto [was, is] = std::ranges::mismatch(original_.numbers, again_.numbers, same);
    if (was == original_.numbers.end() || is == again_.numbers.end()) return std::nullopt;
    return concat("a number among its results was ", *was, " and is ", *is);
  }

  Difference in_effects() const {
    const GuardsAndEffects &then = original_.guards_and_effects, &now = again_.guards_and_effects;
    const auto same_draws = [](const GeneratorUse& a, const GeneratorUse& b) {
      return a.generator == b.generator && a.draws == b.draws;
    };
    if (!again_.leaked.empty()) return "it keeps a tensor that it made in a variable outside it";
    if (again_.seeds) return "it seeds a Generator";
    if (!std::ranges::equal(then.generators, now.generators, same_draws)) return "it draws from Generators differently";
    if (!std::ranges::equal(then.arguments, now.arguments, same_input)) return "it changes its arguments differently";
    if (flags_left(then) != flags_left(now)) return "it calls train(), eval() or requires_grad_() differently";
    const std::vector<const LeafUse*> leaves = gradients_used(now);
    if (!std::ranges::equal(gradients_used(then), leaves, same_leaf_use)) return "it reads or sets other gradients";
    for (const LeafUse* leaf : leaves) {
      if (const Difference found = leaf->replacement ? in_memory(leaf->replacement->pieces) : std::nullopt)
        return "a gradient that it sets " + *found;
    }
    return std::nullopt;
  }

  const Original& original_;
  const Recording& again_;
  std::vector<const Capture*> then_, now_;
};

}  // namespace

std::vector<Rewritten> check_trace(const detail::StepCache::Step& step, const std::vector<Tensor>& arguments,
                                   const Original& original) {
  Recording again = record_again(step, arguments, original);
  Difference found = Comparison(original, again).first();
  if (!found && !original.guards_and_effects.admits(arguments))
    found = "it ends or changes something that its trace depends on";
  const std::shared_ptr<const Peers>& peers = original.guards_and_effects.peers;
  if (peers != nullptr && peers->any("the check of a compiled step", found.has_value()) && !found)
    found = "another process found a difference, and its error says where";
  if (!found) return std::move(again.rewritten);
  fail("compile", "the step no longer does what it did when it was traced: ", *found,
       "\nA replay repeats the host values that the trace read. Pass what changes as an argument, or keep it in a "
       "tensor and write that in place");
}

}  // namespace ferry::compiler
