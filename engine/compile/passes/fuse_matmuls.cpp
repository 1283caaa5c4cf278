// A matmul is bound by the tensor cores and a fusion by memory, so in one kernel the two run at once.
#include <algorithm>

#include "engine/compile/passes/matmul_operands.h"
#include "engine/compile/passes/passes.h"
#include "engine/compile/passes/peak_memory.h"

namespace ferry::compiler {
namespace {

/// `fusion`, making the matmul's result where it loaded it. It stores that too, in case others read it.
std::optional<Fusion> with_matmul(Fusion fusion, const MatmulOf& matmul) {
  const StridedAccess& result = matmul.result;
  const int64_t columns = matmul.columns;
  if (matmul.rows == 1 || columns == 1) return std::nullopt;
  fusion.matmul = matmul.operands;

  const auto is_other_part = [&](const auto& use) { return use.access.block == result.block && use.access != result; };
  if ((fusion.columns != 0 && fusion.columns != columns) || std::ranges::any_of(fusion.values, is_other_part) ||
      std::ranges::any_of(fusion.stores, is_other_part)) {
    return std::nullopt;
  }
  const auto load = std::ranges::find(fusion.values, result, &Fusion::Value::access);
  if (load == fusion.values.end()) return std::nullopt;
  *load = {.kind = Fusion::Value::Kind::matmul};
  fusion.columns = columns;
  if (std::ranges::find(fusion.stores, result, &Fusion::Store::access) == fusion.stores.end()) {
    fusion.stores.push_back({result, static_cast<int>(load - fusion.values.begin())});
  }
  return fusion;
}

/// The instructions whose results instruction `position` is the first to use, and whose inputs are still the same after
/// it. The nearest comes first.
std::vector<int> movable_producers(const Uses& uses, int position) {
  std::vector<int> producers;
  for (const int block : uses.of_instruction[position].reads) {
    const auto& users = uses.users[block];
    if (users.size() < 2 || users[1] != position || !uses.is_written(block, users[0], users[0])) continue;
    const auto is_changed = [&](int input) { return uses.is_written(input, users[0], position); };
    if (std::ranges::none_of(uses.of_instruction[users[0]].reads, is_changed)) producers.push_back(users[0]);
  }
  std::ranges::sort(producers, std::greater());
  return producers;
}

/// A matmul that runs later holds its operands longer. That must not raise the peak, as it would if every weight's
/// gradient waited for the optimizer.
class MemoryBudget {
 public:
  MemoryBudget(const Program& program, const Uses& uses) : program_(program), uses_(uses), memory_(program, uses) {
    for (const auto& users : uses.users) last_use_.push_back(users.empty() ? 0 : users.back());
  }

  /// Books the move of a matmul, unless the instructions that it passes have no room for it. A replica moves only if it
  /// needs none, since all ranks must choose alike.
  bool take_move(int from, int to) {
    const auto bytes = [&](int block) { return static_cast<int64_t>(program_.blocks[block].bytes); };
    const Touches& matmul = uses_.of_instruction[from];
    std::vector<PeakMemory::Hold> holds{{-bytes(matmul.writes[0]), from + 1, to - 1}};
    for (const int block : matmul.reads) {
      if (!program_.blocks[block].captured && !program_.blocks[block].kept)
        holds.push_back({bytes(block), last_use_[block] + 1, to - 1});
    }
    const auto needs_room = [](const PeakMemory::Hold& hold) { return hold.bytes > 0 && hold.first <= hold.last; };
    if (program_.instructions[from].is_replica && std::ranges::any_of(holds, needs_room)) return false;
    if (!memory_.try_to_hold(holds)) return false;
    for (const int block : matmul.reads) last_use_[block] = std::max(last_use_[block], to);
    return true;
  }

 private:
  const Program& program_;
  const Uses& uses_;
  PeakMemory memory_;
  std::vector<int> last_use_;  // of each block
};

}  // namespace

void fuse_matmuls(Program& program) {
  if (!program.uses_gpu()) return;
  const Uses uses(program);
  MemoryBudget memory(program, uses);
  for (int position = 0; position < std::ssize(program.instructions); ++position) {
    Instruction& instruction = program.instructions[position];
    program.prefetch(position);
    if (instruction.fusion() == nullptr) continue;
    for (const int producer : movable_producers(uses, position)) {
      Instruction& matmul = program.instructions[producer];
      const std::optional<MatmulOf> form = matmul_of(matmul);
      std::optional<Fusion> joined = form ? with_matmul(*instruction.fusion(), *form) : std::nullopt;
      const auto gains = [&](auto& on) { return gains_by_fusing_matmul(on, *joined); };
      if (!joined || !kernels::dispatch(backend_of(instruction.device).compute(), gains)) continue;
      if (!memory.take_move(producer, position)) continue;
      instruction.name = concat(matmul.name, '+', instruction.name);
      *instruction.fusion() = std::move(*joined);
      matmul = {matmul.name, matmul.device};
      break;
    }
  }
  eliminate_dead_code(program);
}

}  // namespace ferry::compiler
