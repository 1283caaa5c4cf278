// Projections of one input, such as attention's q, k and v, each read that input, and their gradients each write a term
// of its gradient. Side by side in one block, their operands are one matrix, and so the matmuls are one:
//
//   along the columns   x [Wq Wk Wv]                  the projections
//   along the terms     [dq dk dv] [Wq Wk Wv]^T       the input's gradient, summed as it is made
//   along the rows      [dq dk dv]^T x                the weights' gradients
//
// A temporary is made in its place there. Any other operand, such as a weight, is copied.
#include <algorithm>
#include <array>
#include <set>

#include "engine/compile/passes/passes.h"
#include "engine/compile/passes/peak_memory.h"
#include "engine/compile/passes/row_moves.h"

namespace ferry::compiler {
namespace {

enum class MatmulAxis { columns, terms, rows };

/// The result comes first, and then the inputs.
constexpr std::size_t kResult = 0;

View& operand_of(Instruction& matmul, std::size_t operand) {
  return operand == kResult ? matmul.outputs[0] : matmul.inputs[operand - 1];
}

/// The operand's dim along an axis, if it has one.
std::optional<std::size_t> dim_along(MatmulAxis axis, const Instruction& matmul, std::size_t operand) {
  const Op::MatmulForm form = matmul.op->as_matmul().value();
  const std::size_t left = 2 - form.left_contracted, right = 2 - form.right_contracted;
  using Dims = std::array<std::optional<std::size_t>, 4>;
  return (axis == MatmulAxis::columns ? Dims{1, std::nullopt, 1 - right, 0}
          : axis == MatmulAxis::terms ? Dims{std::nullopt, left, right}
                                      : Dims{0, 1 - left})[operand];
}

/// Whether it multiplies two matrices, and reads or writes enough for a merge to save something. Replicas stay apart:
/// one rank may have the memory to merge where another has not, and their values would then differ.
bool is_worth_merging(const Instruction& matmul) {
  constexpr std::size_t kFewestBytes = 1 << 20;
  return matmul.op != nullptr && matmul.op->kind() == "matmul" && !matmul.sealed && !matmul.is_replica &&
         matmul.outputs[0].layout.shape.size() == 2 &&
         (matmul.inputs.size() == 2 || matmul.inputs[2].layout.shape.size() == 1) && matmul.bytes() >= kFewestBytes;
}

/// The whole of the sum that a load is a term of. Nothing else depends on the term, or on the sums on the way there,
/// and those are rounded to no other dtype than the term's.
int whole_sum_of(const Fusion& fusion, int load) {
  using enum kernels::Function;
  const DType dtype = fusion.values[load].access.dtype;
  int value = load;
  while (std::ranges::count(fusion.stores, value, &Fusion::Store::value) == 0) {
    SmallVector<int, 4> readers;
    for (int later = value + 1; later < std::ssize(fusion.values); ++later) {
      for (const int argument : fusion.values[later].arguments()) {
        if (argument == value) readers.push_back(later);
      }
    }
    if (readers.size() != 1 || fusion.values[readers[0]].kind != Fusion::Value::Kind::call) break;
    const kernels::Function function = fusion.values[readers[0]].instruction.function;
    if (function != add && !(function == as_bf16 && dtype == bf16) && !(function == as_f16 && dtype == f16)) break;
    value = readers[0];
  }
  return value;
}

/// Whether a value is rounded to f16, or stored as that, before anything else uses it.
bool ends_as_f16(const Fusion& fusion, int value) {
  const auto reads_it = [&](const Fusion::Value& other) { return std::ranges::count(other.arguments(), value) > 0; };
  const auto keeps_range = [&](const Fusion::Store& store) {
    return store.value == value && (store.access.dtype != f16 || store.reduce);
  };
  return fusion.values[value].instruction.function == kernels::Function::as_f16 ||
         (std::ranges::none_of(fusion.values, reads_it) && std::ranges::none_of(fusion.stores, keeps_range));
}

Instruction copy_beside(const Instruction& matmul, const View& from, const View& to) {
  Fusion copy{kernels::wide(from.dtype), kernels::numel(from.layout.shape)};
  copy.stores.push_back({to.access(), copy.add({.kind = Fusion::Value::Kind::load, .access = from.access()})});
  return {.name = "copy_", .device = matmul.device, .fusions = {copy}, .rank = matmul.rank};
}

/// The merges along one axis. Until the end, positions and `uses_` stay those of the program as it was.
class MatmulMerger {
 public:
  MatmulMerger(Program& program, MatmulAxis axis, std::vector<Touches>& touches)
      : program_(program), axis_(axis), uses_(program), touches_(touches), memory_(program, uses_) {}

  void run() {
    const int count = static_cast<int>(program_.instructions.size());
    for (int first = 0; first < count; ++first) {
      if (!is_candidate(first)) continue;
      Positions siblings{first};
      for (int later = first + 1; later < std::min(first + kNear, count); ++later) {
        if (is_candidate(later) && are_siblings(first, later)) siblings.push_back(later);
      }
      if (siblings.size() > 1) merge(siblings);
    }
    if (merged_.empty()) return;
    std::vector<Instruction> instructions;
    std::vector<Touches> touches;
    for (int position = 0; position < count; ++position) {
      if (!program_.instructions[position].is_empty())
        instructions.push_back(std::move(program_.instructions[position]));
      if (const auto made = merged_.find(position); made != merged_.end())
        std::ranges::move(made->second, std::back_inserter(instructions));
      touches.resize(instructions.size(), touches_[position]);
    }
    program_.instructions = std::move(instructions);
    touches_ = std::move(touches);
  }

 private:
  using Positions = std::vector<int>;

  /// Where a fusion adds a matmul's result to others.
  struct Term {
    int reader, load, sum;
  };

  /// One merge, which changes nothing until all of it is known to be possible and to pay.
  struct Merge {
    Positions siblings;
    int place;
    Instruction matmul;
    RowMoves moves;
    std::vector<std::size_t> block_bytes = {};  // of the blocks that it adds
    std::vector<Instruction> copies_in = {}, copies_out = {};
    std::vector<PeakMemory::Hold> holds = {};
    std::size_t saved = 0, copied = 0;  // bytes of traffic
  };

  View& operand(int position, std::size_t index) { return operand_of(program_.instructions[position], index); }
  bool is_as_listed(int block) const { return block < std::ssize(uses_.users) && !settled_.contains(block); }

  bool is_candidate(int position) {
    return is_worth_merging(program_.instructions[position]) && is_as_listed(operand(position, kResult).block);
  }

  /// Whether its result is held for backward. One that is not would be, in a block with one that is.
  bool is_held(int position) { return uses_.users[operand(position, kResult).block].back() > position + kNear; }

  std::optional<Term> as_term(int position) {
    const int block = operand(position, kResult).block;
    const auto& users = uses_.users[block];
    if (!program_.blocks[block].is_temporary() || users.size() != 2 || uses_.writers[block].size() != 1 ||
        program_.instructions[position].inputs.size() != 2) {
      return std::nullopt;
    }
    const Fusion* fusion = program_.instructions[users[1]].fusion();
    if (fusion == nullptr || fusion->multiplies(block)) return std::nullopt;
    const auto is_load = [&](const Fusion::Value& value) { return value.access.block == block; };
    if (std::ranges::count_if(fusion->values, is_load) != 1) return std::nullopt;
    const auto load = static_cast<int>(std::ranges::find_if(fusion->values, is_load) - fusion->values.begin());
    const int sum = whole_sum_of(*fusion, load);
    // A sum that is taken in f32 may be too large for the merged matmul's f16.
    if (fusion->values[load].access.dtype == f16 && !ends_as_f16(*fusion, sum)) return std::nullopt;
    return Term{users[1], load, sum};
  }

  bool are_terms_of_one_sum(int first, int second) {
    const std::optional<Term> a = as_term(first), b = as_term(second);
    if (!a || !b || a->reader != b->reader || a->sum != b->sum) return false;
    const auto& values = program_.instructions[a->reader].fusion()->values;
    const StridedAccess &of_a = values[a->load].access, &of_b = values[b->load].access;
    return of_a.dtype == of_b.dtype && of_a.offset == of_b.offset && of_a.index_map == of_b.index_map;
  }

  /// Whether they differ only along the axis.
  bool are_siblings(int first, int second) {
    const Instruction &a = program_.instructions[first], &b = program_.instructions[second];
    if (a.device != b.device || a.inputs.size() != b.inputs.size()) return false;
    for (std::size_t index = 0; index <= a.inputs.size(); ++index) {
      const View &own = operand(first, index), &other = operand(second, index);
      Shape shape = other.layout.shape;
      if (const auto dim = dim_along(axis_, a, index)) {
        shape[*dim] = own.layout.shape[*dim];
      } else if (own.layout.strides != other.layout.strides || own.layout.offset != other.layout.offset ||
                 (index != kResult && own.block != other.block)) {
        return false;
      }
      if (shape != own.layout.shape || own.dtype != other.dtype) return false;
    }
    return *a.op == *b.op && a.settings[Level::kernel] == b.settings[Level::kernel] &&
           (axis_ == MatmulAxis::terms ? are_terms_of_one_sum(first, second) : is_held(first) == is_held(second));
  }

  /// Whether all can run at `place`, which is the first one's or the last one's.
  bool can_meet(const Positions& siblings, int place) const {
    return std::ranges::all_of(siblings, [&](int sibling) {
      for (int passed = siblings.front(); passed <= siblings.back(); ++passed) {
        const bool is_in_way = std::ranges::binary_search(siblings, passed) ||
                               (passed > std::min(sibling, place) && passed < std::max(sibling, place));
        if (passed != sibling && is_in_way && touches_[passed].conflicts(touches_[sibling])) return false;
      }
      return true;
    });
  }

  /// An earlier merge may have put one operand's pieces into a block, in an order of its own.
  void sort_as_they_lie(Positions& siblings) {
    for (std::size_t index = 1; index <= 2; ++index) {
      const auto is_in_first = [&](int at) { return operand(at, index).block == operand(siblings[0], index).block; };
      if (std::ranges::all_of(siblings, is_in_first))
        std::ranges::stable_sort(siblings, {}, [&](int at) { return operand(at, index).layout.offset; });
    }
  }

  void merge(Positions siblings) {
    const bool meet_at_first = can_meet(siblings, siblings.front());
    if (!meet_at_first && !can_meet(siblings, siblings.back())) return;
    const int place = meet_at_first ? siblings.front() : siblings.back();
    sort_as_they_lie(siblings);
    Merge merge{siblings, place, program_.instructions[siblings[0]], RowMoves(program_, uses_, siblings)};
    std::set<int> blocks;  // that hold one operand each, so that it can move without the others
    for (std::size_t index = 0; index <= merge.matmul.inputs.size(); ++index) {
      std::set<int> own;
      for (const int sibling : siblings) own.insert(operand(sibling, index).block);
      if (const auto dim = dim_along(axis_, merge.matmul, index)) {
        if (!(own.size() == 1 ? span(merge, index, *dim) : own.size() == siblings.size() && join(merge, index, *dim)))
          return;
      } else {
        merge.saved += (siblings.size() - 1) * operand(place, index).access().bytes() * (index == kResult ? 2 : 1);
      }
      blocks.merge(own);
      if (!own.empty()) return;
    }
    // A copy takes all of its time, while a matmul hides some of its traffic.
    if (merge.saved > 2 * merge.copied && memory_.try_to_hold(merge.holds)) carry_out(std::move(merge), blocks);
  }

  /// Lets the merged matmul's operand span pieces that already lie side by side.
  bool span(Merge& merge, std::size_t index, std::size_t dim) {
    Layout& whole = operand_of(merge.matmul, index).layout;
    whole.shape[dim] = 0;
    for (const int sibling : merge.siblings) {
      const Layout& piece = operand(sibling, index).layout;
      if (piece.strides != whole.strides || piece.offset != whole.offset + whole.shape[dim] * whole.strides[dim])
        return false;
      whole.shape[dim] += piece.shape[dim];
    }
    return true;
  }

  /// A move rewrites all users of a block. So one with many, such as a recurrent layer's weight, gets only one try.
  bool may_move(const View& piece) {
    return is_as_listed(piece.block) && piece.layout.is_dense() && program_.covers_block({piece.access()}) &&
           (std::ssize(uses_.users[piece.block]) <= kNear || tried_.insert(piece.block).second);
  }

  /// Gives the merged matmul's operand a new block, and moves or copies the pieces there.
  bool join(Merge& merge, std::size_t index, std::size_t dim) {
    constexpr int64_t kAligned = 8;
    View& whole = operand_of(merge.matmul, index);
    const std::size_t last = whole.layout.shape.size() - 1, inner = whole.layout.strides[last] == 1 ? last : 0;
    Shape shape = whole.layout.shape;
    shape[dim] = 0;
    int first_use = merge.place, last_use = merge.place;
    for (const int sibling : merge.siblings) {
      const Layout& piece = operand(sibling, index).layout;
      const auto is_aligned = [](int64_t size) { return size % kAligned == 0; };
      if (piece.strides[inner] != 1 || !is_aligned(piece.shape[inner]) || piece.strides[last - inner] == 0 ||
          std::ranges::count(piece.shape, 1) > 0) {
        return false;
      }
      shape[dim] += piece.shape[dim];
    }
    whole.block = static_cast<int>(program_.blocks.size() + merge.block_bytes.size());
    whole.layout = inner == last ? Layout::row_major(shape) : Layout::in_order(shape, {0, 1});
    merge.block_bytes.push_back(whole.access().bytes());

    std::vector<PeakMemory::Hold> own_lives;
    View slot = whole;
    for (const int sibling : merge.siblings) {
      const View& piece = operand(sibling, index);
      slot.layout.shape = piece.layout.shape;
      const std::size_t bytes = piece.access().bytes();
      PeakMemory::Hold life{static_cast<int64_t>(bytes), merge.place + 1, merge.place};
      if (may_move(piece) &&
          merge.moves.add(piece, {whole.block, piece.layout.shape[inner], shape[inner], slot.layout.offset})) {
        life.first = uses_.users[piece.block].front(), life.last = uses_.users[piece.block].back();
        first_use = std::min(first_use, life.first), last_use = std::max(last_use, life.last);
      } else {
        merge.copied += 2 * bytes;
        if (index == kResult) merge.copies_out.push_back(copy_beside(merge.matmul, slot, piece));
        if (index != kResult) merge.copies_in.push_back(copy_beside(merge.matmul, piece, slot));
      }
      own_lives.push_back(life);
      slot.layout.offset += piece.layout.shape[dim] * slot.layout.strides[dim];
    }
    for (const auto& [bytes, first, last] : own_lives) {
      if (first - first_use > kNear || last_use - last > kNear) return false;
      merge.holds.insert(merge.holds.end(), {{bytes, first_use, first - 1}, {bytes, last + 1, last_use}});
    }
    return true;
  }

  void carry_out(Merge merge, const std::set<int>& blocks) {
    std::move(merge.moves).apply();
    for (const std::size_t bytes : merge.block_bytes) program_.add_block(bytes, merge.matmul.device);
    Touches all;
    for (const int sibling : merge.siblings) {
      // The first term becomes the sum, and the others the one number whose adding changes nothing.
      if (axis_ == MatmulAxis::terms && sibling != merge.siblings[0]) {
        const Term term = as_term(sibling).value();
        program_.instructions[term.reader].fusion()->values[term.load] = {.instruction = {.constant = -0.0}};
      }
      all.add(std::exchange(touches_[sibling], {}));
      program_.instructions[sibling] = {};
    }
    touches_[merge.place] = all;
    settled_.insert(blocks.begin(), blocks.end());
    std::vector<Instruction>& made = merged_[merge.place] = std::move(merge.copies_in);
    made.push_back(std::move(merge.matmul));
    std::ranges::move(merge.copies_out, std::back_inserter(made));
  }

  Program& program_;
  MatmulAxis axis_;
  const Uses uses_;
  std::vector<Touches>& touches_;  // at each position by now
  PeakMemory memory_;
  std::set<int> settled_;                           // the blocks that merged matmuls use
  std::set<int> tried_;                             // the blocks with many users that a merge has set out to move
  std::map<int, std::vector<Instruction>> merged_;  // each with its copies, by its position
};

}  // namespace

void merge_matmuls(Program& program) {
  if (program.is_shared || std::ranges::count_if(program.instructions, is_worth_merging) < 2) return;
  // In terms of the blocks before any merge, since the pieces of one that is made here do not conflict.
  std::vector<Touches> touches = Uses(program).of_instruction;
  for (const MatmulAxis axis : {MatmulAxis::columns, MatmulAxis::terms, MatmulAxis::rows})
    MatmulMerger(program, axis, touches).run();
}

}  // namespace ferry::compiler
