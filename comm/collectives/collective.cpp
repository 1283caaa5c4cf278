#include "comm/collectives/collective.h"

#include <ferry/create.h>
#include <ferry/ops.h>

#include <algorithm>

#include "comm/groups/agreement.h"
#include "comm/transports/transport.h"
#include "engine/autograd/tape.h"
#include "engine/dispatch/logical_rank.h"

namespace ferry::comm {
namespace {

Tensor reduce_pieces(const std::vector<Tensor>& pieces, ReduceOp reduce) {
  const Tensor layers = stack(pieces);
  if (reduce == ReduceOp::sum) return sum(layers.to(kernels::wide(layers.dtype())), 0);  // rounded after any mean
  return reduce == ReduceOp::min ? min(layers, 0) : max(layers, 0);
}

Attributes attributes_of(const Pattern& pattern) {
  Attributes all{{"sources", Shape{pattern.sources.first, pattern.sources.count}},
                 {"targets", Shape{pattern.targets.first, pattern.targets.count}},
                 {"shape", pattern.shape},
                 {"dtype", pattern.dtype}};
  if (pattern.rounded) all.emplace_back("rounded", *pattern.rounded);
  if (pattern.presummed) all.emplace_back("presummed", true);
  for (const auto& [name, division] : {std::pair{"cut", &pattern.cut}, std::pair{"join", &pattern.join}}) {
    if (!*division) continue;
    all.emplace_back(name, (*division)->dim);
    for (const Shape& lengths : (*division)->rows) all.emplace_back("lengths", lengths);
  }
  return all +
         Attributes{{"op", kernels::name_of(pattern.reduce)}, {"divisor", pattern.divisor}, {"exact", pattern.exact}};
}

}  // namespace

Attributes Collective::attributes() const {
  Attributes all;
  for (const Pattern& pattern : patterns_) all = all + attributes_of(pattern);
  return all;
}

std::size_t count_owned(const GroupState& group, Ranks ranks) {
  return std::count_if(group.ranks.begin(), group.ranks.end(), [&](int rank) { return ranks.has(rank); });
}

bool is_recorded(Inputs inputs) {
  return is_grad_enabled() &&
         std::any_of(inputs.begin(), inputs.end(), [](const Tensor& x) { return x.requires_grad(); });
}

Specs Collective::infer(Inputs inputs) const {
  const GroupState& group = GroupState::of(group_);
  const bool keeps_order = group.transport->writes_any_layout() && !pattern_.cut && !pattern_.join;
  Specs specs;
  for (const Pattern& pattern : patterns_) {
    for (const int rank : group.ranks) {
      const auto is_there = [&](const Spec& spec) { return spec.device == group.members[rank].device; };
      if (!pattern.targets.has(rank) || (pattern.shares_results && std::ranges::any_of(specs, is_there))) continue;
      specs.push_back({keeps_order ? impl(inputs[0]).layout.packed()
                                   : Layout::row_major(pattern.result_shape(rank - pattern.targets.first)),
                       pattern.result_dtype(), group.members[rank].device});
    }
  }
  if (specs.empty()) specs.push_back({Layout::row_major({}), pattern_.dtype, group.devices.front()});
  return specs;
}

void Collective::run(kernels::Stream& stream, Inputs inputs, Outputs outputs) const {
  const GroupState& group = GroupState::of(group_);
  const std::size_t results = count_owned(group, pattern_.targets) == 0 ? 0 : outputs.size();
  const bool is_recorder = &stream != &stream.backend().compute();
  const Scoped recording(Transport::recorder, is_recorder ? &stream : nullptr);
  if (patterns_.size() > 1) return group.transport->run_together(patterns_, inputs, outputs);
  if (results == 0) {
    if (!is_recorder) impl(outputs[0]).storage->await(stream, Use::write);
    kernels::fill(stream, kernels::Source::of(0), buffer_of(outputs[0]));
  }
  group.transport->run(pattern_, inputs.first(count_owned(group, pattern_.sources)), outputs.first(results));
}

bool Collective::can_be_recorded() const { return GroupState::of(group_).transport->can_be_recorded(); }

void Collective::note_graph(const std::shared_ptr<CollectiveGraph>& graph) const {
  GroupState::of(group_).transport->note_graph(graph);
}

Tensors Collective::backward(const Backward& pass) const {
  const GroupState& group = GroupState::of(group_);
  Tensors gradients;
  for (std::size_t i = 0, n = count_owned(group, pattern_.targets); i < n; ++i) {
    gradients.push_back(pass.grad_or_zeros(i));
  }
  Pattern transposed = pattern_.transposed();
  bool recorded = is_recorded(gradients);
  transposed.exact = transposed.exact || is_deterministic();
  if (group.job != nullptr) {
    const CallRecord own{.call = concat("backward of ", name(), is_grad_enabled() ? " with create_graph" : ""),
                         .facts = {recorded, is_deterministic()}};
    for (const CallRecord& record : agree("backward", group, own)) {
      recorded = recorded || record.facts[0] != 0;
      transposed.exact = transposed.exact || record.facts[1] != 0;
    }
  }
  const std::vector<Tensor> results = apply_collective(group_, std::move(transposed), gradients, recorded);
  return {results.data(), results.data() + count_owned(group, pattern_.sources)};
}

bool Collective::kernel_accepts(Inputs /*inputs*/) const { return has_transport(group_); }

std::optional<Tensors> Collective::decompose(Inputs inputs) const {
  const GroupState& group = GroupState::of(group_);
  if (group.job != nullptr || pattern_.presummed || patterns_.size() > 1) return std::nullopt;
  const auto& cut = pattern_.cut;
  std::vector<std::vector<Tensor>> offered;
  for (int source = 0; source < pattern_.sources.count; ++source) {
    offered.push_back(cut ? split(inputs[source], cut->lengths(source), static_cast<int64_t>(cut->dim))
                          : std::vector{inputs[source]});
  }
  Tensors results;
  for (int target = 0; target < pattern_.targets.count; ++target) {
    const Device& device = group.members[pattern_.targets.first + target].device;
    std::vector<Tensor> pieces;
    pieces.reserve(offered.size());
    for (const std::vector<Tensor>& offer : offered) pieces.push_back(offer[cut ? target : 0].to(device));
    const Tensor result = pattern_.join                  ? cat(pieces, static_cast<int64_t>(pattern_.join->dim))
                          : pattern_.reduces()           ? reduce_pieces(pieces, pattern_.reduce)
                          : inputs[0].device() == device ? pieces[0].clone()
                                                         : pieces[0];
    results.push_back((pattern_.divisor == 1 ? result : result / pattern_.divisor).to(pattern_.result_dtype()));
  }
  return results;
}

bool has_transport(const Group& group) { return GroupState::of(group).transport->is_usable(); }

Tensors apply_together(const Group& group, std::vector<Pattern> patterns, Inputs inputs) {
  for (Pattern& pattern : patterns) pattern.shares_results = false;
  return apply_all(std::make_shared<const Collective>(group, std::move(patterns)), inputs);
}

std::vector<Tensor> apply_collective(const Group& group, Pattern pattern, Inputs inputs, bool recorded) {
  GroupState& state = GroupState::of(group);
  const bool shares_results = pattern.shares_results = pattern.shares_results && state.is_logical() && !pattern.cut;
  const auto op = std::make_shared<const Collective>(group, std::vector{std::move(pattern)});
  const Scoped whose(running_rank, LogicalRank{state.is_logical() ? &state : nullptr});
  Tensors anchored;
  if (recorded && !is_recorded(inputs)) {
    anchored = {inputs.begin(), inputs.end()};
    anchored.push_back(empty({0}, {.device = state.devices.front(), .requires_grad = true}));
    inputs = anchored;
  }
  Tensors outputs = apply_all(op, inputs);
  if (recorded && state.job != nullptr) share_node(state, outputs[0]);
  if (!shares_results) return {std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end())};
  std::vector<Tensor> results;
  results.reserve(state.devices.size());
  for (const Device& device : state.devices) results.push_back(*std::ranges::find(outputs, device, &Tensor::device));
  return results;
}

}  // namespace ferry::comm
