// A GPU's quick matmuls need rows that start on 16 bytes. A temporary whose rows do not, such as the logits over 50,257
// words, gets a gap after each row. That costs nothing, where the matmul would otherwise work on padded copies.
#include <algorithm>

#include "engine/compile/passes/passes.h"

namespace ferry::compiler {
namespace {

/// Moves a block's rows from `from` elements apart to `to`.
struct RowSpacing {
  int64_t from, to;
  const kernels::Binding& open;

  /// In a shared plan only whole rows can move, and fixed places in the first stay where they are.
  bool can_move(int64_t old) const {
    return open.sizes.empty() || old % from == 0 || (old < from && !open.is_open(old));
  }

  int64_t offset(int64_t old) const { return old / from * to + old % from; }

  /// Nothing if some dim steps across the ends of rows unevenly. A dim that runs through whole rows becomes two.
  std::optional<StridedAccess> operator()(const StridedAccess& old) const {
    StridedAccess moved{old.block, old.dtype, offset(old.offset)};
    int64_t last_column = old.offset % from;
    if (!can_move(old.offset)) return std::nullopt;
    for (const auto [size, stride] : old.index_map.dims()) {
      if (!can_move(stride)) return std::nullopt;
      const int64_t in_row = stride % from == 0 ? 1 : stride == 1 && size % from == 0 ? from : size;
      last_column += (in_row - 1) * stride;
      moved.index_map.then(in_row, stride).then(size / in_row, offset(in_row * stride));
    }
    return last_column < from ? std::optional(moved) : std::nullopt;
  }

  std::optional<Layout> operator()(Layout layout) const {
    if (!can_move(layout.offset) || !std::ranges::all_of(layout.strides, [&](int64_t by) { return can_move(by); }))
      return std::nullopt;
    int64_t last_column = layout.offset % from;
    layout.offset = offset(layout.offset);
    for (std::size_t d = 0; d < layout.shape.size(); ++d) {
      last_column += layout.strides[d] % from == 0 ? 0 : (layout.shape[d] - 1) * layout.strides[d];
      layout.strides[d] = offset(layout.strides[d]);
    }
    return last_column < from ? std::optional(layout) : std::nullopt;
  }
};

bool is_large_matmul(const Instruction& instruction) {
  constexpr int64_t kShortestSide = 32;  // below it, other kernels than cuBLASLt's run
  const auto is_large = [](const View& view) {
    return std::min(view.layout.shape.back(), view.layout.shape.end()[-2]) >= kShortestSide;
  };
  return instruction.op != nullptr && instruction.op->kind() == "matmul" && instruction.device.is_cuda() &&
         is_large(instruction.inputs[0]) && is_large(instruction.inputs[1]) &&
         kernels::numel(instruction.outputs[0].layout.shape) >= 16 * kernels::kTinyFusion;
}

/// The instruction with `model`'s block spaced out, if its kernel can follow that.
std::optional<Instruction> with_spacing(Instruction instruction, const View& model, const RowSpacing& spacing) {
  bool follows = !instruction.sealed;
  const auto move = [&](auto& place, DType dtype) {
    const auto moved = dtype == model.dtype ? spacing(place) : std::nullopt;
    follows = follows && moved;
    if (moved) place = *moved;
  };
  for (Fusion& fusion : instruction.fusions) {
    for (Fusion::Value& value : fusion.values) {
      if (value.access.block == model.block) move(value.access, value.access.dtype);
    }
    for (Fusion::Store& store : fusion.stores) {
      if (store.access.block == model.block) move(store.access, store.access.dtype);
      follows = follows && !(store.access.block == model.block && store.reduce);
    }
    follows = follows && !fusion.matmul && fusion.sizes();
  }
  const bool is_matmul = is_large_matmul(instruction);
  for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
    View& input = instruction.inputs[i];
    if (input.block != model.block) continue;
    follows = follows && (is_matmul ? i < 2 : instruction.op->kind() == "gather");
    move(input.layout, input.dtype);
  }
  for (View& output : instruction.outputs) {
    if (output.block != model.block) continue;
    follows = follows && is_matmul;
    move(output.layout, output.dtype);
  }
  return follows ? std::optional(std::move(instruction)) : std::nullopt;
}

void align_rows_of(Program& program, const Uses& uses, const View& matrix) {
  constexpr int64_t kAligned = 8, kCacheLine = 64, kLongRow = 2048;
  Block& block = program.blocks[matrix.block];
  const auto [step, row] = std::minmax(matrix.layout.strides.back(), matrix.layout.strides.end()[-2]);
  if (!block.is_temporary() || (matrix.dtype != bf16 && matrix.dtype != f16) || step != 1 || row % kAligned == 0)
    return;
  const int64_t unit = row < kLongRow ? kAligned : kCacheLine;
  const RowSpacing spacing{row, kernels::ceil_div(row, unit) * unit, program.open};
  const auto size = static_cast<int64_t>(itemsize(matrix.dtype));
  if (program.open.is_open(row) || program.open.is_open(spacing.to) ||
      !spacing.can_move(static_cast<int64_t>(block.bytes) / size)) {
    return;
  }
  std::vector<Instruction> spaced;
  for (const int user : uses.users[matrix.block]) {
    std::optional<Instruction> moved = with_spacing(program.instructions[user], matrix, spacing);
    if (!moved) return;
    spaced.push_back(std::move(*moved));
  }
  block.bytes = kernels::ceil_div(static_cast<int64_t>(block.bytes), row * size) * spacing.to * size;
  auto next = spaced.begin();
  for (const int user : uses.users[matrix.block]) program.instructions[user] = std::move(*next++);
}

}  // namespace

void align_rows(Program& program) {
  if (std::ranges::none_of(program.instructions, is_large_matmul)) return;
  const Uses uses(program);
  for (const Instruction& instruction : program.instructions) {
    if (!is_large_matmul(instruction)) continue;
    // Each is copied only when its turn comes, since two may share a block.
    for (const std::size_t input : {0, 1}) align_rows_of(program, uses, View(instruction.inputs[input]));
    align_rows_of(program, uses, View(instruction.outputs[0]));
  }
}

}  // namespace ferry::compiler
