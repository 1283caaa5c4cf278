#include "engine/compile/passes/row_chain.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "engine/compile/ir/primitives.h"

namespace ferry::compiler {
namespace {

/// Every chunk repeats the chain. A loss and its backward take a few dozen instructions at most.
constexpr std::size_t kLongestChain = 64;

constexpr int kNoRows = RowChain::kNoRows;

/// The dim that cuts the view's block into equal stretches, with one entry in each.
int outermost_dim(const Program& program, const View& view) {
  const Layout& layout = view.layout;
  for (int dim = 0; dim < std::ssize(layout.shape); ++dim) {
    const int64_t size = layout.shape[dim], stride = layout.strides[dim];
    if (size > 1 && size * stride * itemsize(view.dtype) == program.blocks[view.block].bytes &&
        layout.offset + layout.extent() <= size * stride) {
      return dim;
    }
  }
  return kNoRows;
}

/// Whether a range of the dim has no more gaps than the view itself.
bool narrows_densely(const View& view, int dim) {
  return view.layout.extent() <= view.layout.shape[dim] * view.layout.strides[dim];
}

/// Calls `visit(view, dim, use)` for each operand of a link.
template <class Visit>
void for_each_operand(const Instruction& instruction, const RowChain::Link& link, const Visit& visit) {
  for (std::size_t i = 0; i < link.inputs.size(); ++i) visit(instruction.inputs[i], link.inputs[i], Use::read);
  for (std::size_t i = 0; i < link.outputs.size(); ++i) visit(instruction.outputs[i], link.outputs[i], Use::write);
}

/// The instruction as a link whose rows are those of one of the `blocks`.
std::optional<RowChain::Link> link_of(const Program& program, const Instruction& instruction,
                                      const std::set<int>& blocks) {
  if (instruction.op == nullptr || instruction.crosses_devices()) return std::nullopt;
  const Axes axes = axes_of(instruction);
  if (axes.jobs != 1 || axes.outputs.empty()) return std::nullopt;
  RowChain::Link link{Axes::kWhole};
  const auto find_label = [&](const std::vector<View>& views, const std::vector<Shape>& labels) {
    for (std::size_t i = 0; i < views.size(); ++i) {
      const int dim = blocks.contains(views[i].block) ? outermost_dim(program, views[i]) : kNoRows;
      if (dim != kNoRows) link = {labels[i][dim], views[i].layout.shape[dim]};
    }
  };
  find_label(instruction.inputs, axes.inputs);
  find_label(instruction.outputs, axes.outputs);
  if (link.label == Axes::kWhole) return std::nullopt;

  const auto dim_in = [&](const Shape& labels) {
    const auto found = std::ranges::find(labels, link.label);
    return found == labels.end() ? kNoRows : static_cast<int>(found - labels.begin());
  };
  for (std::size_t i = 0; i < instruction.inputs.size(); ++i) link.inputs.push_back(dim_in(axes.inputs[i]));
  for (std::size_t i = 0; i < instruction.outputs.size(); ++i) link.outputs.push_back(dim_in(axes.outputs[i]));
  const bool sums = axes.reduce == scalar::ReduceOp::sum && !(axes.addend && *axes.addend < instruction.inputs.size());
  bool fits = true;
  for_each_operand(instruction, link, [&](const View& view, int dim, Use use) {
    if (dim != kNoRows) {
      fits = fits && (axes.strided || narrows_densely(view, dim));
    } else if (use == Use::write) {
      fits = fits && sums && is_floating(view.dtype) && view.layout.is_dense();
    }
  });
  return fits ? std::optional(link) : std::nullopt;
}

/// For each position from the first link's to the last one's, whether a path leads there from a link, or with a
/// `direction` of -1 from there to a link.
std::vector<bool> connected(const Uses& uses, const RowChain& chain, int direction) {
  const int first = chain.first(), count = chain.last() - first + 1;
  std::vector<bool> reached(count);
  std::unordered_set<int> read, written;
  for (int i = direction > 0 ? 0 : count - 1; i >= 0 && i < count; i += direction) {
    const Touches& touches = uses.of_instruction[first + i];
    const auto is_written = [&](int block) { return written.contains(block); };
    const auto is_used = [&](int block) { return written.contains(block) || read.contains(block); };
    reached[i] = chain.links.contains(first + i) || std::ranges::any_of(touches.reads, is_written) ||
                 std::ranges::any_of(touches.writes, is_used);
    if (!reached[i]) continue;
    read.insert(touches.reads.begin(), touches.reads.end());
    written.insert(touches.writes.begin(), touches.writes.end());
  }
  return reached;
}

class ChainFinder {
 public:
  ChainFinder(const Program& program, const Uses& uses, int source)
      : program_(program), uses_(uses), source_(program.instructions[source]) {}

  std::optional<RowChain> find() && {
    const bool found = add_users_of_huge_blocks() && add_what_comes_between() && keeps_rows_apart();
    return found ? std::optional(std::move(chain_)) : std::nullopt;
  }

 private:
  bool add(int position) {
    const Instruction& instruction = program_.instructions[position];
    const bool is_beside = instruction.device == source_.device && instruction.rank == source_.rank;
    const std::optional<RowChain::Link> link = is_beside ? link_of(program_, instruction, by_rows_) : std::nullopt;
    if (!link || chain_.links.size() == kLongestChain) return false;
    chain_.links.emplace(position, *link);
    for_each_operand(instruction, *link, [&](const View& view, int dim, Use use) {
      if (dim == kNoRows) return;
      const Block& block = program_.blocks[view.block];
      const bool is_huge =
          block.is_temporary() && std::cmp_greater_equal(2 * block.bytes / itemsize(view.dtype),
                                                         kernels::numel(source_.outputs[0].layout.shape));
      if ((is_huge || use == Use::write) && by_rows_.insert(view.block).second && is_huge) huge_.push_back(view.block);
    });
    return true;
  }

  bool add_users_of_huge_blocks() {
    huge_ = {source_.outputs[0].block};
    by_rows_ = {huge_[0]};
    for (std::size_t next = 0; next < huge_.size();) {
      for (const int user : uses_.users[huge_[next++]]) {
        if (!chain_.links.contains(user) && !add(user)) return false;
      }
    }
    return true;
  }

  bool add_what_comes_between() {
    chain_.follows = connected(uses_, chain_, 1);
    const std::vector<bool> leads = connected(uses_, chain_, -1);
    for (int i = 0; i < std::ssize(leads); ++i) {
      const int position = chain_.first() + i;
      if (chain_.follows[i] && leads[i] && !chain_.links.contains(position) && !add(position)) return false;
    }
    return true;
  }

  /// Whether no link's rows depend on other rows of another link.
  bool keeps_rows_apart() const {
    const auto is_link = [&](int position) { return chain_.links.contains(position); };
    bool apart = true;
    for (const auto& [position, link] : chain_.links) {
      for_each_operand(program_.instructions[position], link, [&](const View& view, int dim, Use use) {
        if (std::ranges::none_of(uses_.writers[view.block], is_link)) return;
        const bool is_final_sum = use == Use::write && std::ranges::count_if(uses_.users[view.block], is_link) == 1 &&
                                  std::ranges::none_of(uses_.readers[view.block], is_link);
        apart = apart && (dim == kNoRows ? is_final_sum : dim == outermost_dim(program_, view));
      });
    }
    return apart;
  }

  const Program& program_;
  const Uses& uses_;
  const Instruction& source_;
  RowChain chain_;
  std::vector<int> huge_;  // blocks
  std::set<int> by_rows_;  // those, and the others that links write by rows
};

}  // namespace

std::optional<RowChain> row_chain_from(const Program& program, const Uses& uses, int source) {
  return ChainFinder(program, uses, source).find();
}

}  // namespace ferry::compiler
