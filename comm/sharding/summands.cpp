#include "comm/sharding/summands.h"

#include <map>

#include "comm/groups/sum_tree.h"
#include "kernels/ops/combine.h"

namespace ferry::comm {
namespace {

/// It has the transport's kernel, so a sum's bits do not depend on which of the two adds a subtree.
struct AddRanks final : Op {
  explicit AddRanks(std::vector<int> depths) : depths(std::move(depths)) {}
  std::vector<int> depths;

  std::string_view kind() const override { return "add_ranks"; }
  Attributes attributes() const override { return {{"depths", Shape(depths.begin(), depths.end())}}; }
  OpClass op_class() const override { return OpClass::opaque; }
  Specs infer(Inputs /*inputs*/) const override { return {}; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }

  void run(kernels::Stream& stream, Inputs inputs, Outputs outputs) const override {
    const Tensor* next = inputs.data();
    for (const Tensor& output : outputs) {
      Buffers terms;
      while (terms.size() < depths.size()) terms.push_back(buffer_of(*next++));
      const Buffer total = buffer_of(output);
      kernels::combine_tree(stream, terms, depths, {&total, 1}, ReduceOp::sum);
    }
  }
};

/// How the ranks of a line share blocks.
class LineTerms {
 public:
  LineTerms(const GroupMesh& mesh, const GroupState::Line& line, const BlockSum& sum) {
    const GroupState& group = GroupState::of(line.group);
    const auto replica = [&](std::size_t i) { return mesh.first_replica(line.owned[i], sum.varying); };
    const std::optional<SumTree> tree = group.is_logical() ? std::optional(SumTree(group.members)) : std::nullopt;
    is_whole = tree && tree->subtrees.size() == 1;
    are_presummed = tree && tree->subtrees.size() < group.members.size() && (sum.copies || is_whole);
    if (!are_presummed) {
      for (std::size_t i = 0; i < line.owned.size(); ++i) of_ranks.push_back({{replica(i)}, {0}});
      return;
    }
    for (const auto& [first, count, depth] : tree->subtrees) {
      if (!group.owns(first)) continue;
      Summands summands;
      for (int i = 0; i < count; ++i) {
        summands.ranks.push_back(replica(of_ranks.size() + i));
        summands.depths.push_back(tree->depths[first + i] - depth);
      }
      of_ranks.insert(of_ranks.end(), count, summands);
    }
  }

  std::vector<Summands> of_ranks;  // for each that this process owns
  bool are_presummed = false, is_whole = false;
};

}  // namespace

void Summands::add_up(Inputs terms, Outputs targets) const {
  if (!targets.empty()) apply_into(std::make_shared<const AddRanks>(depths), terms, targets);
}

Tensors sum_blocks(const Exchange& all, const BlockSum& sum) {
  std::map<std::pair<Summands, DType>, Tensor> packed;  // lines that are replicas of one another share theirs
  return all.in_each_line(sum.cut ? "reduce_scatter" : "all_reduce", {sum.total}, [&](const GroupState::Line& line) {
    const LineTerms terms(all.mesh, line, sum);
    const bool is_finished = terms.is_whole && !sum.cut;
    const DType dtype = is_finished ? all.received : terms.are_presummed ? kernels::wide(all.sent) : all.sent;
    Tensors blocks;
    for (const Summands& summands : terms.of_ranks) {
      Tensor& block = packed[{summands, dtype}];
      if (!block.defined()) block = sum.pack(summands, dtype);
      blocks.push_back(block);
    }
    if (is_finished) return blocks;
    Pattern pattern = Exchange{all.mesh, all.axes, dtype, all.received}.pattern(blocks[0].shape());
    if (sum.cut) pattern.cut = sum.cut(line.owned[0]);
    pattern.presummed = terms.are_presummed;
    return Tensors(apply_collective(line.group, std::move(pattern), blocks, false));
  });
}

}  // namespace ferry::comm
