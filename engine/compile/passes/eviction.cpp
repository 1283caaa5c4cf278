// Recomputes values to stay under a limit of memory. It is Kirisame et al.'s "Dynamic Tensor Rematerialization" (2021),
// run at compile time, where every value's next use is known:
// 1. Walk the program, and keep count of the values that are resident.
// 2. Where an instruction's results would pass the limit, evict the value with the least cost for each byte and each
//    instruction until its next use. Its cost is the time to make it again, with all that is gone by then and is needed
//    for that, plus the costs of the evicted values that are made from it.
// 3. Before an evicted value's next use, repeat the instructions that made it, into new blocks.
// A value is evicted only if what it is made from will still be there, unchanged, or can be made again in turn.
#include <algorithm>
#include <limits>
#include <queue>

#include "engine/compile/ir/primitives.h"
#include "engine/compile/passes/memory_passes.h"
#include "engine/compile/passes/passes.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry::compiler {
namespace {

/// The repeated instructions may take this many times as long as the program.
constexpr double kMostRepeatedWork = 3;

/// An instruction's time, as the bytes that its device moves meanwhile.
double work_of(const Instruction& instruction) {
  double multiply_adds =
      instruction.op != nullptr && !instruction.crosses_devices() ? multiply_adds_of(instruction) : 0;
  for (const Fusion& part : instruction.fusions)
    multiply_adds += part.matmul ? static_cast<double>(part.count) * static_cast<double>(part.matmul->terms) : 0;
  double bytes_each = 0.25;
  if (instruction.device.is_cuda()) {
    const kernels::GpuDescription& gpu = kernels::description_of(backend_of(instruction.device));
    bytes_each = gpu.memory_bytes_per_us / (gpu.sms * gpu.cycles_per_us * gpu.tensor_core_fmas);
  }
  return static_cast<double>(instruction.bytes()) + bytes_each * multiply_adds;
}

class Evictor {
 public:
  Evictor(Program& program, const EvictionAim& aim)
      : program_(program), uses_(program), values_(program.blocks.size()), seen_in_(program.instructions.size()) {
    std::vector<int64_t> changes(program.instructions.size() + 1);
    for (int block = 0; block < std::ssize(values_); ++block) {
      const Block& own = program.blocks[block];
      values_[block].name = block;
      if (own.device != aim.device || own.captured || own.given || uses_.users[block].empty()) continue;
      if (aim.holds_received && program.instructions[uses_.users[block].front()].crosses_devices()) continue;
      values_[block].bytes = static_cast<int64_t>(own.bytes);
      values_[block].last_use = own.kept ? kForEver : uses_.users[block].back();
      changes[uses_.users[block].front()] += values_[block].bytes;
      if (!own.kept) changes[uses_.users[block].back() + 1] -= values_[block].bytes;
    }
    int64_t live = 0, peak = 0;
    for (const int64_t change : changes) peak = std::max(peak, live += change);
    room_ = static_cast<int64_t>(aim.share * static_cast<double>(peak));
    for (Value& value : values_) {
      if (value.bytes <= peak / 4096) value = {.name = value.name};  // so small that it may as well stay
      value.resident = value.bytes == 0;
    }
    for (int position = 0; position < std::ssize(program.instructions); ++position) {
      work_.push_back(program.instructions[position].device == aim.device ? work_of(program.instructions[position])
                                                                          : 0);
      spare_work_ += kMostRepeatedWork * work_.back();
      find_expiry(position);
    }
  }

  bool run() && {
    for (now_ = 0; now_ < std::ssize(program_.instructions) && spare_work_ >= 0; ++now_) {
      const Touches& touches = uses_.of_instruction[now_];
      std::vector<int> recipe = recipe_for(touches.reads, [&](int block) { return values_[block].resident; });
      std::ranges::sort(recipe);
      recipe.push_back(now_);
      for (const int position : recipe) {
        for (const int block : uses_.of_instruction[position].reads) ++values_[block].pins;
      }
      for (const int position : recipe) emit(position);
    }
    program_.instructions = std::move(out_);
    return spare_work_ >= 0;
  }

 private:
  static constexpr int kForEver = std::numeric_limits<int>::max();

  /// What a block holds.
  struct Value {
    int name = 0;       // the block that it lies in now
    int64_t bytes = 0;  // 0 if it does not count, and is always resident
    int last_use = kForEver;
    int expiry = -1;  // the last instruction before which it can be made again
    bool resident = false;
    int pins = 0;       // the instructions that are about to read it
    int offers = 0;     // only its latest entry in the queue counts
    double burden = 0;  // the costs of the evicted values that are made from it
  };

  struct Offer {
    double score;
    int block, number;

    bool operator<(const Offer& other) const { return std::pair(score, block) > std::pair(other.score, other.block); }
  };

  void find_expiry(int position) {
    const Instruction& instruction = program_.instructions[position];
    if (instruction.crosses_devices() || (instruction.op != nullptr && instruction.op->op_class() == OpClass::opaque))
      return;
    int expiry = kForEver;
    for (const int block : uses_.of_instruction[position].reads) {
      const auto* const change = std::ranges::lower_bound(uses_.writers[block], position);
      const int stays = std::min(values_[block].last_use, change == uses_.writers[block].end() ? kForEver : *change);
      expiry = std::min(expiry, std::max(stays, values_[block].expiry));
    }
    for (const int block : uses_.of_instruction[position].writes) {
      if (values_[block].bytes > 0 && program_.blocks[block].is_temporary() && uses_.writers[block].size() == 1)
        values_[block].expiry = expiry;
    }
  }

  /// The instructions that make the `wanted` blocks from those that are at hand.
  template <class IsAtHand>
  std::vector<int> recipe_for(SmallVector<int, 8> wanted, const IsAtHand& is_at_hand) {
    std::vector<int> recipe;
    ++search_;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (values_[wanted[i]].expiry < 0 || is_at_hand(wanted[i])) continue;
      const int maker = uses_.writers[wanted[i]][0];
      if (maker >= now_ || std::exchange(seen_in_[maker], search_) == search_) continue;
      recipe.push_back(maker);
      for (const int block : uses_.of_instruction[maker].reads) wanted.push_back(block);
    }
    return recipe;
  }

  /// Appends the instruction that is due, or a repeat of an earlier one.
  void emit(int position) {
    const Touches& touches = uses_.of_instruction[position];
    const bool repeats = position < now_;
    SmallVector<int, 8> made;
    int64_t bytes = 0;
    for (const int block : touches.writes) {
      const Value& value = values_[block];
      if (value.resident || (repeats && (value.expiry < now_ || (value.pins == 0 && value.last_use < now_)))) continue;
      made.push_back(block);
      bytes += value.bytes;
    }
    while (room_ < bytes && !offers_.empty()) try_best_offer();
    room_ -= bytes;

    Instruction& instruction = out_.emplace_back(program_.instructions[position]);
    instruction.for_each_block([&](int& block, Use use) { block = use == Use::read ? values_[block].name : block; });
    for (const int block : repeats ? touches.writes : SmallVector<int, 8>()) {
      const int fresh = program_.add_block(program_.blocks[block].bytes, instruction.device);
      instruction.for_each_block([&](int& own, Use use) { own = use == Use::write && own == block ? fresh : own; });
      if (std::ranges::count(made, block) > 0) values_[block].name = fresh;
    }
    if (repeats) instruction.name.insert(0, "recompute ");
    spare_work_ -= repeats ? work_[position] : 0;

    for (const int block : made) values_[block].resident = true;
    for (const int block : touches.reads) --values_[block].pins;
    for (const auto* blocks : {&touches.reads, &touches.writes}) {
      for (const int block : *blocks) release(block, repeats ? now_ : now_ + 1);
    }
  }

  /// Frees a value that is not used from instruction `next` on, and otherwise offers it for eviction.
  void release(int block, int next) {
    Value& value = values_[block];
    if (!value.resident || value.bytes == 0 || value.pins > 0) return;
    ++value.offers;
    if (value.last_use < next) {
      value.resident = false;
      room_ += value.bytes;
    } else if (value.expiry >= 0) {
      offers_.push({0, block, value.offers});
    }
  }

  /// Scores mostly rise as the walk goes on. So one is worked out only when it leads, and counts if it then still does.
  void try_best_offer() {
    Offer offer = offers_.top();
    offers_.pop();
    Value& value = values_[offer.block];
    if (offer.number != value.offers || !value.resident || value.pins > 0) return;
    const int next_use = *std::ranges::lower_bound(uses_.users[offer.block], now_);
    if (value.expiry < next_use) return;

    const auto is_there_then = [&](int block) {
      return block != offer.block && values_[block].resident && values_[block].last_use >= next_use;
    };
    const std::vector<int> recipe = recipe_for({offer.block}, is_there_then);
    double cost = 0;
    for (const int position : recipe) cost += work_[position];
    offer.score = (cost + value.burden) / (static_cast<double>(value.bytes) * (next_use - now_ + 1));
    if (!offers_.empty() && offer.score > offers_.top().score) return offers_.push(offer);

    for (const int position : recipe) {
      for (const int block : uses_.of_instruction[position].reads) {
        if (is_there_then(block)) values_[block].burden = std::max(values_[block].burden, cost + value.burden);
      }
    }
    value.resident = false;
    room_ += value.bytes;
  }

  Program& program_;
  const Uses uses_;
  std::vector<Value> values_;
  std::vector<double> work_;  // of each instruction
  std::vector<int> seen_in_;  // the last search that reached it
  std::priority_queue<Offer> offers_;
  std::vector<Instruction> out_;
  int now_ = 0, search_ = 0;
  int64_t room_ = 0;
  double spare_work_ = 0;
};

}  // namespace

std::optional<Program> with_evictions(Program program, const EvictionAim& aim) {
  split_live_ranges(program);
  if (!Evictor(program, aim).run()) return std::nullopt;
  eliminate_dead_code(program);
  reuse_buffers(program);
  return program;
}

}  // namespace ferry::compiler
