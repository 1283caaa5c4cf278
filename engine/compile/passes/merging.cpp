// Joining two instructions contracts them in the graph of dependencies. That is allowed unless a path through a third
// leads from one to the other. The searches follow the graph's edges, so their cost does not depend on how many
// unrelated instructions stand between the two.
#include "engine/compile/passes/merging.h"

#include <algorithm>
#include <queue>

#include "engine/compile/ir/schedule.h"
#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

/// Moving an instruction that touches no more than this changes nobody's memory much.
constexpr std::size_t kSlight = std::size_t{1} << 20;

/// No instruction waits long if that holds this much more memory meanwhile.
constexpr std::size_t kMostHeldBack = std::size_t{16} << 20;

/// Enough for the gradient of a residual stream with those of q, k and v.
constexpr std::size_t kMostWaitingTerms = 4;

/// A primitive is not put off for the sake of an instruction that moves this many times fewer bytes.
constexpr std::size_t kMostPutOff = 8;

/// "a+b" and "b+c" make "a+b+c".
std::string joined_names(std::string names, std::string_view more) {
  while (!more.empty()) {
    const std::string_view name = more.substr(0, more.find('+'));
    if (concat('+', names, '+').find(concat('+', name, '+')) == std::string::npos) names.append("+").append(name);
    more.remove_prefix(std::min(name.size() + 1, more.size()));
  }
  return names;
}

bool may_join(const Instruction& instruction) {
  return !instruction.fusions.empty() && !instruction.fusions[0].matmul && !instruction.sealed;
}

bool only_adds(const Instruction& instruction) {
  using kernels::Function;
  const Fusion* fusion = instruction.fusion();
  return fusion != nullptr && std::ranges::all_of(fusion->values, [](const Fusion::Value& value) {
           const Function function = value.instruction.function;
           return value.kind == Fusion::Value::Kind::load ||
                  (value.kind == Fusion::Value::Kind::call &&
                   (function == Function::add || function == Function::as_bf16 || function == Function::as_f16));
         });
}

/// One sweep. Instructions are known by where they stood at its start; two that have joined, by the later one.
class Sweep {
 public:
  Sweep(Program& program, const Join& join)
      : program_(program),
        instructions_(program.instructions),
        join_(join),
        order_(static_cast<int>(instructions_.size())),
        vertices_(instructions_.size()),
        blocks_(program.blocks.size()) {}

  bool run() {
    for (int instruction = 0; instruction < std::ssize(instructions_); ++instruction) {
      program_.prefetch(instruction);
      const Touches own = instructions_[instruction].touches();
      add_vertex(instruction, own);
      while (may_join(instructions_[instruction]) && !instructions_[instruction].stays_late && merge_one(instruction)) {
      }
      for (const int block : own.reads) blocks_[block].readers.push_back(instruction);
      for (const int block : own.writes) blocks_[block] = {instruction};
    }
    if (std::ranges::all_of(vertices_, [](const Vertex& vertex) { return vertex.joined_to < 0; })) return false;
    std::vector<Instruction> old = std::exchange(instructions_, {});
    instructions_.reserve(old.size());
    for (int at = order_.next(order_.end()); at != order_.end(); at = order_.next(at))
      instructions_.push_back(std::move(old[at]));
    return true;
  }

 private:
  /// Edges may repeat, and may name instructions that have since been joined.
  struct Vertex {
    SmallVector<int, 6> predecessors, successors;
    Touches touches;
    std::optional<std::size_t> bytes;  // kept, since one with many operands is also asked about often
    int joined_to = -1;
    int seen_in = 0, awaited_in = 0;  // the last search that reached it, and the last whose goal waits for it directly
    int reached_from = -1;            // in that search
    int shortcut = -1;                // a far instruction that is known to wait for it
  };

  struct LastUses {
    int writer = -1;
    SmallVector<int, 4> readers = {};  // since then
  };

  void add_vertex(int instruction, const Touches& touches) {
    vertices_[instruction].touches = touches;
    const auto wait_for = [&](int earlier) {
      if (earlier < 0) return;
      vertices_[instruction].predecessors.push_back(earlier);
      vertices_[survivor(earlier)].successors.push_back(instruction);
    };
    for (const int block : touches.reads) wait_for(blocks_[block].writer);
    for (const int block : touches.writes) {
      wait_for(blocks_[block].writer);
      for (const int reader : blocks_[block].readers) wait_for(reader);
    }
  }

  int survivor(int instruction) {
    int root = instruction;
    while (vertices_[root].joined_to >= 0) root = vertices_[root].joined_to;
    while (instruction != root) instruction = std::exchange(vertices_[instruction].joined_to, root);
    return root;
  }

  std::size_t bytes_of(int instruction) {
    std::optional<std::size_t>& bytes = vertices_[instruction].bytes;
    if (!bytes) bytes = instructions_[instruction].bytes();
    return *bytes;
  }

  bool is_slight(int instruction) { return bytes_of(instruction) <= kSlight; }

  auto by_order() const {
    return [this](int a, int b) { return order_.is_before(a, b); };
  }

  /// The nearest first.
  std::vector<int> partners(int instruction) {
    std::vector<int> found;
    found.reserve(kNear);
    for (int at = order_.previous(instruction); at != order_.end() && std::ssize(found) < kNear;
         at = order_.previous(at))
      found.push_back(at);
    if (found.empty()) return found;
    const int farthest = found.back();
    const auto near = std::ssize(found);
    instructions_[instruction].for_each_block([&](int block, Use /*use*/) {
      const int writer = blocks_[block].writer;
      if (writer >= 0 && order_.is_before(survivor(writer), farthest)) found.push_back(survivor(writer));
    });
    std::sort(found.rbegin(), found.rend() - near, by_order());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  bool merge_one(int later) {
    for (const int earlier : partners(later)) {
      Instruction &first = instructions_[earlier], &second = instructions_[later];
      if (!may_join(first) || first.device != second.device) continue;
      const bool conflict = vertices_[earlier].touches.conflicts(vertices_[later].touches);
      std::optional<kernels::Bundle> joined = join_(first, second, conflict);
      // The joined instruction runs early, so that an update follows its gradient and frees it. But if that would
      // pull real work ahead of all that runs beside it, it is the earlier one that waits.
      if (!joined || !(hoist(earlier, later) || (may_wait(earlier, later) && sink(earlier, later)))) continue;
      second.name = joined_names(first.name, second.name);
      second.fusions = std::move(*joined);
      first.fusions.clear();
      vertices_[later].touches = second.touches();
      contract(earlier, later);
      return true;
    }
    return false;
  }

  /// Moves `later` to just after `earlier`, behind what it waits for, if that is little and does not need `earlier`.
  bool hoist(int earlier, int later) {
    vertices_[later].seen_in = ++search_;
    std::vector<int> moved{later};
    for (std::size_t i = 0; i < moved.size(); ++i) {
      for (const int edge : vertices_[moved[i]].predecessors) {
        const int needed = survivor(edge);
        if (needed == earlier && i > 0) return false;
        if (!order_.is_before(earlier, needed) || std::exchange(vertices_[needed].seen_in, search_) == search_)
          continue;
        if (std::ssize(moved) > kOverlap || !is_slight(needed)) return false;
        moved.push_back(needed);
      }
    }
    move_after(earlier, std::move(moved));
    return true;
  }

  /// While it waits, its operands are held in place of its result. If each micro-batch's add waited for the next one,
  /// all their gradients would be. Every weight has such a sum, so a sum waits only briefly, and with few terms.
  bool may_wait(int earlier, int later) const {
    const bool is_near = later - earlier <= kNear, is_sum = only_adds(instructions_[earlier]);
    if (is_near && (!is_sum || vertices_[earlier].touches.reads.size() <= kMostWaitingTerms)) return true;
    std::size_t operands = 0, result = 0;  // the largest, since stores that have lost their readers are still there
    for (const int block : vertices_[earlier].touches.reads)
      operands += program_.blocks[block].captured ? 0 : program_.blocks[block].bytes;
    for (const int block : vertices_[earlier].touches.writes) result = std::max(result, program_.blocks[block].bytes);
    return operands < result + (is_sum ? kSlight : kMostHeldBack);
  }

  /// Moves `later` to just after the last instruction that it waits for, and behind it all up to there that waits for
  /// `earlier`. False if `later` waits for one of those. The search goes on from the latest that it has reached, which
  /// finds such a path soonest.
  bool sink(int earlier, int later) {
    ++search_;
    int anchor = earlier;
    for (const int edge : vertices_[later].predecessors) {
      const int needed = survivor(edge);
      vertices_[needed].awaited_in = search_;
      if (needed != later && order_.is_before(anchor, needed)) anchor = needed;
    }
    std::vector<int> moved;
    std::priority_queue open(by_order(), std::vector{earlier});
    vertices_[earlier].seen_in = search_;
    const auto closes_path = [&](int from, int edge) {
      const int follower = survivor(edge);
      Vertex& vertex = vertices_[follower];
      if (order_.is_before(anchor, follower) || std::exchange(vertex.seen_in, search_) == search_) return false;
      vertex.reached_from = from;
      moved.push_back(follower);
      open.push(follower);
      if (vertex.awaited_in != search_) return false;
      // Many searches take the same path, as from each gradient through a global norm to its update.
      for (int at = from; at != earlier; at = vertices_[at].reached_from) vertices_[at].shortcut = follower;
      return true;
    };
    while (!open.empty()) {
      const int from = open.top();
      open.pop();
      const Vertex& vertex = vertices_[from];
      if ((vertex.shortcut >= 0 && closes_path(from, vertex.shortcut)) ||
          std::ranges::any_of(vertex.successors, [&](int edge) { return closes_path(from, edge); })) {
        return false;
      }
    }
    // A small saving must not put off far larger work: each chunk's backward would wait for all the chunks' losses.
    const std::size_t most = std::max(kSlight, kMostPutOff * bytes_of(earlier));
    if (std::ranges::any_of(moved,
                            [&](int follower) { return instructions_[follower].op && bytes_of(follower) > most; }))
      return false;
    order_.move_after(anchor, later);
    move_after(later, std::move(moved));
    return true;
  }

  /// They keep their order.
  void move_after(int anchor, std::vector<int> moved) {
    std::ranges::sort(moved, by_order());
    for (const int instruction : moved) order_.move_after(std::exchange(anchor, instruction), instruction);
  }

  void contract(int earlier, int later) {
    order_.remove(earlier);
    vertices_[earlier].joined_to = later;
    for (const auto edges : {&Vertex::predecessors, &Vertex::successors}) {
      auto& kept = vertices_[later].*edges;
      auto added = std::move(vertices_[earlier].*edges);
      if (kept.size() < added.size()) std::swap(kept, added);
      for (const int edge : added) kept.push_back(edge);
    }
  }

  const Program& program_;
  std::vector<Instruction>& instructions_;
  const Join& join_;
  Schedule order_;
  std::vector<Vertex> vertices_;
  std::vector<LastUses> blocks_;
  int search_ = 0;
};

}  // namespace

void merge_instructions(Program& program, const Join& join) {
  while (Sweep(program, join).run()) eliminate_dead_code(program);
}

}  // namespace ferry::compiler
