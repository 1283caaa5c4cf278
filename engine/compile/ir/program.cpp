#include "engine/compile/ir/program.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/tensor/storage.h"
#include "kernels/ir/loop.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry::compiler {
namespace {

bool meet(const SmallVector<int, 8>& a, const SmallVector<int, 8>& b) {
  const int *i = a.begin(), *j = b.begin();
  while (i != a.end() && j != b.end() && *i != *j) ++(*i < *j ? i : j);
  return i != a.end() && j != b.end();
}

void sort_without_repeats(SmallVector<int, 8>& blocks) {
  std::sort(blocks.begin(), blocks.end());
  blocks.resize(std::unique(blocks.begin(), blocks.end()) - blocks.begin());
}

void prefetch_elements(const auto& elements) {
  constexpr std::size_t kCacheLine = 64;
  const auto bytes = std::as_bytes(std::span(elements));
  for (std::size_t at = 0; at < bytes.size(); at += kCacheLine) __builtin_prefetch(&bytes[at]);
  if (!bytes.empty()) __builtin_prefetch(&bytes.back());
}

}  // namespace

StridedAccess View::access() const {
  const kernels::Buffer buffer{nullptr, dtype, layout.shape, layout.strides};
  StridedAccess access{block, dtype, layout.offset};
  for (const int64_t dim : kernels::memory_order(layout.shape, {&buffer})) {
    access.index_map.then(layout.shape[dim], layout.strides[dim]);
  }
  return access;
}

void Touches::add(const Touches& other) {
  for (const auto list : {&Touches::reads, &Touches::writes}) {
    for (const int block : other.*list) (this->*list).push_back(block);
    sort_without_repeats(this->*list);
  }
}

bool Touches::conflicts(const Touches& other) const {
  return meet(writes, other.reads) || meet(writes, other.writes) || meet(reads, other.writes);
}

bool Instruction::crosses_devices() const { return op != nullptr && op->crosses_devices(); }

Touches Instruction::touches() const {
  Touches all;
  const_cast<Instruction*>(this)->for_each_block(
      [&](int block, Use use) { (use == Use::read ? all.reads : all.writes).push_back(block); });
  if (op != nullptr && op->op_class() == OpClass::collective) all.writes.push_back(kOrderOfCollectives);
  sort_without_repeats(all.reads);
  sort_without_repeats(all.writes);
  return all;
}

std::size_t Instruction::bytes() const {
  std::size_t total = 0;
  for (const Fusion& part : fusions) total += part.bytes();
  for (const View& input : inputs) total += input.access().bytes();
  for (const View& output : outputs) total += output.access().bytes();
  return total;
}

int Program::add_block(std::size_t bytes, const Device& device) {
  blocks.push_back({bytes, device});
  return static_cast<int>(blocks.size()) - 1;
}

bool Program::uses_gpu() const {
  return std::ranges::any_of(blocks, [](const Block& block) { return block.device.is_cuda(); });
}

void Program::prefetch(int64_t position, int64_t direction) const {
  // An instruction points to its fusions, and those to their values, so each level is fetched before the next.
  const int64_t near = position + 8 * direction, far = near + 8 * direction, farthest = far + 8 * direction;
  if (farthest < 0 || farthest >= std::ssize(instructions)) return;
  prefetch_elements(std::span(&instructions[farthest], 1));
  prefetch_elements(instructions[far].fusions);
  prefetch_elements(instructions[far].inputs);
  prefetch_elements(instructions[far].outputs);
  __builtin_prefetch(instructions[far].op.get());
  for (const Fusion& part : instructions[near].fusions) {
    prefetch_elements(part.values);
    prefetch_elements(part.stores);
  }
}

bool Program::has_branches() const {
  constexpr std::size_t kFillsSm = 256 << 10, kFillsCpu = 32 << 20;
  return std::none_of(instructions.begin(), instructions.end(), [&](const Instruction& instruction) {
    prefetch(&instruction - instructions.data());
    if (!instruction.device.is_cuda()) return instruction.bytes() >= kFillsCpu;
    return instruction.bytes() >=
           std::bit_floor(kFillsSm * kernels::description_of(backend_of(instruction.device)).sms);
  });
}

bool Program::covers_block(const Fusion::Store& store) const {
  return store.access.bytes() == blocks[store.access.block].bytes;
}

Uses::Uses(const Program& program)
    : readers(program.blocks.size()), writers(program.blocks.size()), users(program.blocks.size()) {
  of_instruction.reserve(program.instructions.size());
  for (const Instruction& instruction : program.instructions) {
    const auto position = static_cast<int>(of_instruction.size());
    program.prefetch(position);
    const Touches& touches = of_instruction.emplace_back(instruction.touches());
    const auto note = [&](SmallVector<int, 4>& of_kind, int block) {
      of_kind.push_back(position);
      if (users[block].empty() || users[block].back() != position) users[block].push_back(position);
    };
    for (const int block : touches.reads) note(readers[block], block);
    for (const int block : touches.writes) note(writers[block], block);
  }
}

bool Uses::is_written(int block, int first, int last) const {
  const auto next = std::lower_bound(writers[block].begin(), writers[block].end(), first);
  return next != writers[block].end() && *next <= last;
}

std::vector<bool> Uses::followers(int instruction, int count) const {
  std::vector<const Touches*> chain{&of_instruction[instruction]};
  std::vector<bool> follows;
  for (int later = instruction + 1; later <= instruction + count && later < std::ssize(of_instruction); ++later) {
    const auto holds_up = [&](const Touches* earlier) { return earlier->conflicts(of_instruction[later]); };
    follows.push_back(std::any_of(chain.begin(), chain.end(), holds_up));
    if (follows.back()) chain.push_back(&of_instruction[later]);
  }
  return follows;
}

std::vector<int64_t> live_bytes(const Program& program, const Uses& uses) {
  std::vector<int64_t> live(program.instructions.size() + 1);
  for (std::size_t block = 0; block < program.blocks.size(); ++block) {
    if (program.blocks[block].captured || uses.users[block].empty()) continue;
    const auto bytes = static_cast<int64_t>(program.blocks[block].bytes);
    live[uses.users[block].front()] += bytes;
    if (!program.blocks[block].kept) live[uses.users[block].back() + 1] -= bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

}  // namespace ferry::compiler
