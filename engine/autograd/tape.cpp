#include "engine/autograd/tape.h"
#include "engine/autograd/leaf_gradients.h"

#include <ferry/create.h>
#include <ferry/ops.h>

#include <algorithm>
#include <atomic>
#include <queue>

#include "engine/autograd/history.h"
#include "engine/autograd/remade_output.h"
#include "engine/dispatch/stages/trace.h"
#include "engine/tensor/sharded.h"

namespace ferry {
namespace {

std::atomic<std::uint64_t> next_sequence{0};

/// Nodes released by ~Node. The outermost destructor frees them in a loop, so a long tape does not overflow the stack.
thread_local std::vector<std::shared_ptr<const void>>* orphans = nullptr;

Port port_of(const Tensor& tensor, bool saved) {
  const detail::TensorImpl& of = impl(tensor);
  return {of.layout.shape, of.dtype, of.device, saved ? without_history(tensor) : Tensor(), of.storage->version()};
}

void check_unchanged(const Node& node, const Port& port, const char* role, std::size_t index) {
  if (!is_overwritten(port)) return;
  fail("backward", role, ' ', index, " of ", node.name(), " (", port.dtype, port.shape, " on ", port.device,
       ") was changed in place after it was saved for the gradient; write to a clone(), or after backward");
}

/// Under create_graph, a saved tensor needs its history back.
Tensor restore(const Port& port, const Edge& edge) {
  if (!is_grad_enabled() || edge.node == nullptr) return port.saved;
  Tensor tensor = without_history(port.saved);
  impl(tensor).edge = edge;
  return tensor;
}

}  // namespace

bool is_overwritten(const Port& port) {
  return port.saved.defined() && impl(port.saved).storage->version() != port.version;
}

Node::Node() : sequence(next_sequence.fetch_add(1, std::memory_order_relaxed)) {}

Node::~Node() {
  std::vector<std::shared_ptr<const void>> pending;
  const bool outermost = orphans == nullptr;
  if (outermost) orphans = &pending;
  for (Edge& edge : edges) {
    if (edge.node != nullptr) orphans->push_back(std::move(edge.node));
  }
  op.reset();  // a user's function or hook may hold tensors, which hold nodes
  hooks.clear();
  if (!outermost) return;
  while (!pending.empty()) {
    const std::shared_ptr<const void> last = std::move(pending.back());
    pending.pop_back();
  }
  orphans = nullptr;
}

void Node::release() {
  const auto drop = [this](Port& port) {
    spent = spent || port.saved.defined();
    port.saved = Tensor();
  };
  std::for_each(inputs.begin(), inputs.end(), drop);
  std::for_each(outputs.begin(), outputs.end(), drop);
}

void record(const OpPointer& op, Inputs inputs, Outputs outputs) {
  if (Trace* trace = Trace::active()) trace->consults(inputs);
  // Asking a view for its edge may record a node, which must be older than this one.
  Needs needs;
  for (const Tensor& input : inputs) needs.push_back(input.requires_grad());
  const auto floating = [](const Tensor& output) { return is_floating(output.dtype()); };
  if (std::ranges::count(needs, true) == 0 || std::none_of(outputs.begin(), outputs.end(), floating)) return;

  const auto node = std::make_shared<Node>();
  node->op = op;
  for (std::size_t i = 0; i < inputs.size(); ++i) node->edges.push_back(needs[i] ? edge_of(inputs[i]) : Edge());
  const Saves saves = op->saves(needs);
  for (std::size_t i = 0; i < inputs.size(); ++i) node->inputs.push_back(port_of(inputs[i], saves.has_input(i)));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    node->outputs.push_back(port_of(outputs[i], saves.has_output(i)));
    if (const detail::TensorImpl& made = impl(outputs[i]); made.rewrites > 0 && made.base.defined())
      node->outputs.back().view = std::make_shared<const Layout>(made.layout);
    if (floating(outputs[i]) && op->is_differentiable(i)) impl(outputs[i]).edge = {node, i};
    if (mesh_of(outputs[i]) != nullptr && op->op_class() != OpClass::view && !is_reduced_at_leaf(outputs[i])) {
      node->distributions.push_back(distribution_of(outputs[i]));
    }
  }
}

Tensor Backward::grad_or_zeros(std::size_t output) const {
  const Port& port = output_port(output);
  return grad(output).defined() ? grad(output) : expand(zeros({}, {port.dtype, port.device}), port.shape);
}

Tensor Backward::input(std::size_t index) const {
  check_unchanged(*node_, input_port(index), "input", index);
  return restore(input_port(index), node_->edges[index]);
}

Tensor Backward::output(std::size_t index) const {
  const Port& port = output_port(index);
  check_unchanged(*node_, port, "output", index);
  if (!is_floating(port.dtype) || !node_->op->is_differentiable(index)) return port.saved;
  return restore(port, {node_, index});
}

void check_saved(const Node& node) {
  for (std::size_t i = 0; i < node.inputs.size(); ++i) check_unchanged(node, node.inputs[i], "input", i);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (i == 0 && is_overwritten(node.outputs[0]) && dynamic_cast<const RemakesOutput*>(node.op.get()) != nullptr)
      continue;
    check_unchanged(node, node.outputs[i], "output", i);
  }
}

// A node's sequence is higher than those of its inputs. So by the time it is at the top of the queue, every edge to it
// has been queued, and its duplicates come out consecutively.
std::vector<std::shared_ptr<Node>> reachable(std::span<const Edge> roots, std::uint64_t oldest) {
  using Entry = std::pair<std::uint64_t, const std::shared_ptr<Node>*>;
  constexpr std::size_t kUsual = 16;  // spares a small tape the vectors' first doublings
  std::vector<Entry> room;
  room.reserve(kUsual);
  std::priority_queue queue(std::less<>(), std::move(room));
  const auto push = [&](std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      if (edge.node != nullptr && edge.node->sequence >= oldest) queue.emplace(edge.node->sequence, &edge.node);
    }
  };
  std::vector<std::shared_ptr<Node>> nodes;
  nodes.reserve(kUsual);
  for (push(roots); !queue.empty();) {
    const std::shared_ptr<Node>& node = *queue.top().second;
    queue.pop();
    if (!nodes.empty() && nodes.back() == node) continue;
    nodes.push_back(node);
    push(node->edges);
  }
  return nodes;
}

}  // namespace ferry
