// A traced step: instructions in order, over numbered blocks of memory. Views are layouts, so they need no instruction,
// and a block may be written more than once, as a tensor may.
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "engine/dispatch/logical_rank.h"
#include "engine/dispatch/stage.h"
#include "kernels/ir/binding.h"
#include "kernels/ir/fusion.h"

namespace ferry::compiler {

using kernels::Fusion;
using kernels::IndexMap;
using kernels::StridedAccess;

struct ScaledBlock;

struct Block {
  std::size_t bytes = 0;
  Device device = {};
  bool captured = false;                   // it is the memory of a tensor that lives outside the step
  bool given = false;                      // it is filled before the first instruction
  bool kept = false;                       // it is read after the last
  bool direct = false;                     // it is the memory of each call's own argument or result, which saves a copy
  std::optional<std::size_t> offset = {};  // in its device's arena, once it is placed; none if nothing uses it

  bool is_only_gradient = false;                     // it is kept as one leaf's gradient, and as nothing else
  std::shared_ptr<const ScaledBlock> deferred = {};  // its values, if the step leaves them to be made on demand

  bool is_temporary() const { return !captured && !given && !kept; }
  bool is_in_arena() const { return !captured && !direct; }
};

/// Every collective writes this empty block, so no pass drops one or changes their order.
inline constexpr int kOrderOfCollectives = 0;

struct View {
  int block = 0;
  DType dtype = f32;
  Layout layout = {};

  StridedAccess access() const;
};

/// All of a block, in f32, times each of some 0-d factors in turn.
struct ScaledBlock {
  View term;
  std::vector<View> factors;
};

/// The blocks that an instruction uses, each once in each list, in rising order.
struct Touches {
  SmallVector<int, 8> reads, writes;

  /// Makes them those of both instructions.
  void add(const Touches& other);

  /// Whether the order of the two instructions matters.
  bool conflicts(const Touches& other) const;
};

/// One launch: a fused kernel, or else a primitive.
struct Instruction {
  std::string name;
  Device device;
  kernels::Bundle fusions = {};
  bool stays_late = false;  // it is there to save memory, so it must not join an earlier instruction

  OpPointer op = {};
  std::vector<View> inputs = {}, outputs = {};
  StageStack settings = {};  // as they were when it was traced
  int scratch = -1;          // the block that it works in, if it has one

  LogicalRank rank = running_rank;    // for which it was traced
  bool is_replica = running_replica;  // other ranks may do the same work, and should get the same bits
  bool sealed = false;                // its arithmetic is settled: a pass may only move it, or drop it whole
  int origin = -1;                    // in a shared plan, its position in the trace

  /// Null unless it is exactly one fusion that is not sealed.
  Fusion* fusion() { return fusions.size() == 1 && !sealed ? fusions.data() : nullptr; }
  const Fusion* fusion() const { return const_cast<Instruction*>(this)->fusion(); }

  /// Whether a pass has taken its work away, and is yet to erase it.
  bool is_empty() const { return op == nullptr && fusions.empty(); }

  bool crosses_devices() const;
  Touches touches() const;
  std::size_t bytes() const;

  /// Calls `visit(block, use)` for each of its operands. It may change the number.
  template <class Visit>
  void for_each_block(const Visit& visit) {
    for (Fusion& part : fusions) {
      for (Fusion::Value& value : part.values) {
        if (value.access.block >= 0) visit(value.access.block, Use::read);
      }
      if (part.matmul) {
        for (auto* matrix : {&part.matmul->left, &part.matmul->right, &part.matmul->bias}) {
          if (matrix->block >= 0) visit(matrix->block, Use::read);
        }
      }
      for (Fusion::Store& store : part.stores) visit(store.access.block, Use::write);
    }
    for (View& input : inputs) visit(input.block, Use::read);
    for (View& output : outputs) visit(output.block, Use::write);
    if (scratch >= 0) visit(scratch, Use::write);
  }

  void replace_block(int from, int to) {
    for_each_block([&](int& block, Use /*use*/) { block = block == from ? to : block; });
  }
};

/// A generator as it stood when the trace began. A replay puts its present state into the blocks, one for each device.
struct RandomStream {
  std::uint64_t seed = 0, counter = 0;
  std::vector<int> blocks = {};
};

/// Captured blocks that hold the elements of another in a narrower dtype, both before a call and after it. There is one
/// for a half type. For FP8 there are the two orders and the scale.
struct CarriedCast {
  int source = 0;
  std::uint64_t form = 0;  // equal for casts that make the same copies of a source
  std::vector<int> copies = {};
  std::vector<Instruction> recipe = {};  // the primitives that make them, as traced
};

struct Program {
  /// Whether its plan serves many shapes (shapes/shared_plan.h). While the passes run, its sizes may then have the
  /// placeholders of `open` as factors, and stand for any smaller values. A pass must not add to such a size, round it,
  /// build it into an op or rely on its being large, and must not make a constant that `open` takes for one.
  bool is_shared = false;
  kernels::Binding open = {};

  std::vector<Block> blocks = {{.kept = true}};
  std::vector<Instruction> instructions = {};
  std::vector<RandomStream> streams = {};
  std::vector<CarriedCast> carried = {};

  int add_block(std::size_t bytes, const Device& device);

  bool uses_gpu() const;

  /// Prefetches the operands of the instructions that a walk in `direction` (1 or -1) reaches soon after `position`.
  /// They are scattered over the heap, and those of a long program do not fit in the cache.
  void prefetch(int64_t position, int64_t direction = 1) const;

  /// Whether instructions that do not depend on one another run side by side on a GPU. A graph with branches spends
  /// some microseconds more on every kernel, which pays only if none of them fills the GPU.
  bool has_branches() const;

  /// Whether a store gives a value to every byte of its block.
  bool covers_block(const Fusion::Store& store) const;
};

std::ostream& operator<<(std::ostream& out, const Program& program);

/// One line: a primitive with its attributes and operands, or a fused kernel's name.
std::string describe(const Program& program, const Instruction& instruction);

/// Which instructions use what, as the program stands.
struct Uses {
  explicit Uses(const Program& program);

  /// Whether any instruction from `first` to `last`, inclusive, writes the block.
  bool is_written(int block, int first, int last) const;

  /// Whether each of the next `count` instructions, or as many as there are, must wait for `instruction`.
  std::vector<bool> followers(int instruction, int count) const;

  std::vector<Touches> of_instruction;
  std::vector<SmallVector<int, 4>> readers, writers, users;  // of each block, in order
};

/// The step's own memory that is in use during each instruction, and after the last.
std::vector<int64_t> live_bytes(const Program& program, const Uses& uses);

}  // namespace ferry::compiler
