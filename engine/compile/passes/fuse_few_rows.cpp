// A matmul of a few rows takes about as long as a launch. So one kernel runs all the matmuls that share a left operand,
// with the norm that makes it, the pointwise math on their results, and the writes of those into a cache.
#include <algorithm>

#include "engine/compile/passes/few_rows_kernel.h"
#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

/// Instructions that become one, by their positions in rising order.
struct Members {
  FewRowsKernel kernel;
  std::vector<int> positions;
};

void add_touches(Touches& all, const Touches& more) {
  for (const auto list : {&Touches::reads, &Touches::writes}) {
    for (const int block : more.*list) (all.*list).insert(std::ranges::upper_bound(all.*list, block), block);
  }
}

class FewRowsSweep {
 public:
  explicit FewRowsSweep(Program& program) : program_(program), instructions_(program.instructions) {
    const Uses uses(program);
    touches_ = uses.of_instruction;
    for (std::size_t block = 0; block < program.blocks.size(); ++block) {
      readers_.push_back(std::ssize(uses.readers[block]));
      is_constant_.push_back(program.blocks[block].captured && uses.writers[block].empty());
    }
  }

  void run() {
    for (int position = 0; position < std::ssize(instructions_); ++position) {
      // Another instruction may move into the place.
      while (std::optional<FewRowsKernel> kernel = FewRowsKernel::of(instructions_[position]))
        contract(gather({std::move(*kernel), {position}}));
    }
  }

 private:
  Members gather(Members members) const {
    const int first = members.positions[0];
    const auto try_adding = [&](int position, bool (FewRowsKernel::*add)(const Instruction&), bool reads_its_work) {
      const Instruction& instruction = instructions_[position];
      if (instruction.sealed || instruction.device != instructions_[first].device || !reads_its_work ||
          std::ranges::binary_search(members.positions, position)) {
        return;
      }
      Members more = members;
      more.positions.insert(std::ranges::upper_bound(more.positions, position), position);
      if ((more.kernel.*add)(instruction) && waiting_for(more.positions)) members = std::move(more);
    };
    const int end = std::min<int>(first + kNear, std::ssize(instructions_)), left = members.kernel.left_block();
    const auto has = [](const auto& blocks, int block) { return std::ranges::binary_search(blocks, block); };
    for (int at = first + 1; at < end; ++at) try_adding(at, &FewRowsKernel::add_matmul, has(touches_[at].reads, left));
    for (int at = first + 1; at < end; ++at) {
      const auto is_stored = [&](int block) { return members.kernel.stores(block); };
      try_adding(at, &FewRowsKernel::add_reader, std::ranges::any_of(touches_[at].reads, is_stored));
    }
    for (int at = first - 1; at >= std::max(0, first - kNear); --at) {
      if (!has(touches_[at].writes, left)) continue;
      try_adding(at, &FewRowsKernel::add_prologue, true);
      break;
    }
    return members;
  }

  /// The instructions among the members that must run after them, or nothing if a member in turn waits for one.
  std::optional<std::vector<int>> waiting_for(const std::vector<int>& members) const {
    Touches of_members, of_waiting;
    std::vector<int> waiting;
    for (int at = members.front(); at <= members.back(); ++at) {
      const bool follows_waiting = touches_[at].conflicts(of_waiting);
      if (std::ranges::binary_search(members, at)) {
        if (follows_waiting) return std::nullopt;
        add_touches(of_members, touches_[at]);
      } else if (follows_waiting || touches_[at].conflicts(of_members)) {
        add_touches(of_waiting, touches_[at]);
        waiting.push_back(at);
      }
    }
    return waiting;
  }

  /// Leaves empty instructions for all members but one, so that those around them keep their positions.
  void contract(Members members) {
    const std::vector<int>& positions = members.positions;
    const std::vector<int> waiting = waiting_for(positions).value();
    std::string name;
    for (const int at : positions) {
      name += (name.empty() ? "" : "+") + instructions_[at].name;
      for (const int block : touches_[at].reads) --readers_[block];
    }
    Instruction joined =
        std::move(members.kernel)
            .finish(
                program_, [&](int block) { return program_.blocks[block].is_temporary() && readers_[block] == 0; },
                [&](int block) { return is_constant_[block]; });
    const Instruction& last = instructions_[positions.back()];
    joined.name = std::move(name);
    joined.device = last.device;
    joined.rank = last.rank;
    for (const int block : joined.touches().reads) ++readers_[block];

    std::vector<Instruction> order;
    for (int at = positions.front(); at <= positions.back(); ++at) {
      if (std::ranges::binary_search(positions, at)) instructions_[at] = {{}, joined.device};
      if (at < positions.back() && !std::ranges::binary_search(waiting, at))
        order.push_back(std::move(instructions_[at]));
    }
    order.push_back(std::move(joined));
    for (const int at : waiting) order.push_back(std::move(instructions_[at]));
    for (int at = positions.front(); Instruction & instruction : order) {
      touches_[at] = instruction.touches();
      instructions_[at++] = std::move(instruction);
    }
  }

  Program& program_;
  std::vector<Instruction>& instructions_;
  std::vector<Touches> touches_;   // of each instruction
  std::vector<int64_t> readers_;   // how many each block has
  std::vector<bool> is_constant_;  // of each block
};

}  // namespace

void fuse_few_rows(Program& program) {
  if (program.is_shared || !multiplies_few_rows(program)) return;  // its kernels have their sizes built in
  FewRowsSweep(program).run();
  eliminate_dead_code(program);
}

}  // namespace ferry::compiler
