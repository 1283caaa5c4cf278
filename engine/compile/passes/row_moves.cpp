#include "engine/compile/passes/row_moves.h"

#include <algorithm>

namespace ferry::compiler {
namespace {

/// A move, as a map of the places in the old block.
struct MovedPlaces : RowMove {
  const kernels::Binding& open;

  /// In a shared plan only whole rows can move, and fixed places in the first stay where they are.
  bool can_move(int64_t old) const {
    return open.sizes.empty() || old % from == 0 || (old < from && !open.is_open(old));
  }

  int64_t distance(int64_t old) const { return old / from * to + old % from; }

  /// Nothing if some dim steps across the ends of rows unevenly. A dim that runs through whole rows becomes two.
  std::optional<StridedAccess> operator()(const StridedAccess& old) const {
    StridedAccess moved{block, old.dtype, start + distance(old.offset)};
    int64_t last_column = old.offset % from;
    if (!can_move(old.offset)) return std::nullopt;
    for (const auto [size, stride] : old.index_map.dims()) {
      if (!can_move(stride)) return std::nullopt;
      const bool fills_rows = stride > 0 && from % stride == 0 && size * stride % from == 0;
      const int64_t in_row = stride % from == 0 ? 1 : fills_rows ? from / stride : size;
      last_column += (in_row - 1) * stride;
      moved.index_map.then(in_row, stride).then(size / in_row, distance(in_row * stride));
    }
    return last_column < from || from == to ? std::optional(moved) : std::nullopt;
  }

  std::optional<View> operator()(View view) const {
    Layout& layout = view.layout;
    if (!can_move(layout.offset) || !std::ranges::all_of(layout.strides, [&](int64_t by) { return can_move(by); }))
      return std::nullopt;
    int64_t last_column = layout.offset % from;
    view.block = block;
    layout.offset = start + distance(layout.offset);
    for (std::size_t d = 0; d < layout.shape.size(); ++d) {
      last_column += layout.strides[d] % from == 0 ? 0 : (layout.shape[d] - 1) * layout.strides[d];
      layout.strides[d] = distance(layout.strides[d]);
    }
    return last_column < from || from == to ? std::optional(view) : std::nullopt;
  }
};

/// The instruction with `matrix`'s block moved, if its kernel can follow that.
std::optional<Instruction> following(Instruction instruction, const View& matrix, const MovedPlaces& places) {
  bool follows = !instruction.sealed;
  const auto move = [&](auto& operand, bool is_allowed) {
    if (operand.block != matrix.block) return;
    const auto moved = is_allowed && operand.dtype == matrix.dtype ? places(operand) : std::nullopt;
    follows = follows && moved;
    if (moved) operand = *moved;
  };
  for (Fusion& fusion : instruction.fusions) {
    for (Fusion::Value& value : fusion.values) move(value.access, true);
    for (Fusion::Store& store : fusion.stores) move(store.access, !store.reduce);
    const auto still_gains = [&](auto& on) { return gains_by_fusing_matmul(on, fusion); };
    follows = follows && fusion.sizes() && !fusion.multiplies(matrix.block) &&
              (!fusion.matmul || kernels::dispatch(backend_of(instruction.device).compute(), still_gains));
  }
  if (instruction.op != nullptr) {
    const OperandSet spaced = instruction.op->takes_spaced_rows(instruction.device);
    for (std::size_t i = 0; i < instruction.inputs.size(); ++i) move(instruction.inputs[i], spaced.has_input(i));
    for (std::size_t i = 0; i < instruction.outputs.size(); ++i) move(instruction.outputs[i], spaced.has_output(i));
  }
  return follows ? std::optional(std::move(instruction)) : std::nullopt;
}

}  // namespace

bool RowMoves::add(const View& matrix, const RowMove& move) {
  const Block& block = program_.blocks[matrix.block];
  const MovedPlaces places{move, program_.open};
  if (!block.is_temporary() || !places.can_move(static_cast<int64_t>(block.bytes / itemsize(matrix.dtype))))
    return false;
  std::map<int, Instruction> users;
  for (const int user : uses_.users[matrix.block]) {
    if (std::ranges::count(replaced_, user) > 0) continue;
    const auto earlier = rewritten_.find(user);
    auto moved = following(earlier != rewritten_.end() ? earlier->second : program_.instructions[user], matrix, places);
    if (!moved) return false;
    users.emplace(user, std::move(*moved));
  }
  users.merge(rewritten_);
  rewritten_ = std::move(users);
  return true;
}

void RowMoves::apply() && {
  for (auto& [position, instruction] : rewritten_) program_.instructions[position] = std::move(instruction);
}

}  // namespace ferry::compiler
