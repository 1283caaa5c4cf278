// Writes the job that device/fused/few_rows.cuh runs for a FewRowsFusion, and launches it. Sizes and layouts are
// constants in it and addresses are not, so the layers of a model share their kernels.
#include <algorithm>
#include <set>

#include "kernels/cuda/codegen/few_rows_tiling.h"
#include "kernels/cuda/codegen/pointwise.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/ir/few_rows.h"

namespace ferry::kernels {
namespace {

using cuda::spell;

static_assert(FewRowsFusion::kMostBlocks == device::FusedFewRowsParams::kMostBlocks &&
              FewRowsFusion::kMostPuts == device::FusedFewRowsParams::kMostPuts);

/// Where element `number` of an access lies.
std::string spell_offset(int64_t first, const IndexMap& index_map, std::string_view number) {
  std::string text = concat(first);
  int64_t inner = 1;
  for (const IndexMap::Dim& dim : index_map.dims()) {
    const bool outermost = &dim == &index_map.dims().back();
    if (dim.stride != 0)
      text += concat(" + ", number, " / ", inner, outermost ? "" : concat(" % ", dim.size), " * ", dim.stride, "LL");
    inner *= dim.size;
  }
  return text;
}

/// Opens a block of code that runs if `offset` is that of one of `items`, with that item's number in `item`.
std::string spell_item_search(const StridedAccess& items, const std::string& offset) {
  std::string inside = "true", number = "0", rest = "rest";
  int64_t inner = items.index_map.distinct();
  const auto& dims = items.index_map.dims();
  for (std::size_t d = dims.size(); d-- > 0;) {
    inside += concat(" && ", rest, " / ", dims[d].stride, " < ", dims[d].size);
    number += concat(" + ", rest, " / ", dims[d].stride, " * ", inner /= dims[d].size);
    rest = concat("rest % ", dims[d].stride);
  }
  return concat("      if (const u32 rest = ", offset, " - ", items.offset, ", item = ", number, "; ", inside, " && ",
                rest, " == 0) {\n");
}

class FewRowsWriter {
  using Kind = Fusion::Value::Kind;

 public:
  FewRowsWriter(const FewRowsFusion& fusion, const cuda::FewRowsTiling& tiling)
      : fusion_(fusion), tiling_(tiling), blocks_(fusion.blocks()) {
    if (fusion.prologue) {
      add_prologue(*fusion.prologue);
    } else if (tiling.tile.left_pieces > 0) {
      stage_ = "    stage_left(*this, to, pitch);\n";
    }
    for (const Fusion& part : fusion.epilogues) add_epilogue(part);
  }

  std::string text() const {
    const device::FewRowsTile& tile = tiling_.tile;
    const bool has_constant_weights =
        std::ranges::all_of(fusion_.products, [&](const auto& product) { return is_constant(product.right.block); });
    const auto& left = fusion_.left;
    const std::string left_row = fusion_.prologue ? "nullptr"
                                                  : concat(pointer(left.block, fusion_.dtype), " + ", left.offset,
                                                           " + row * ", left.stride, "LL");
    std::string code = "#include \"kernels/cuda/device/fused/few_rows_prologue.cuh\"\nnamespace ferry::device {\n";
    const auto line = [&](const auto&... parts) { code += concat(parts..., '\n'); };
    line("struct Job {\n  using S = ", fusion_.dtype, ";\n  using T = f32;");
    line("  static constexpr FewRowsTile kTile{", tile.rows, ", ", tile.width, ", ", tile.stages, ", ",
         tile.left_pieces, "};");
    line("  static constexpr int kMostStrips = ", most_strips_, ';');
    line("  static constexpr bool kAlongTerms = ", fusion_.is_along_terms(),
         ", kConstantWeights = ", has_constant_weights, ';');
    line("  struct Operands {", operands_, " };");
    line("  const FusedFewRowsParams& p;");
    line("  template <class E> E* block(int slot) const { return p.blocks[slot]; }");
    line("  int rows() const { return ", fusion_.rows, "; }");
    line("  int terms() const { return ", fusion_.terms, "; }");
    line("  int tiles() const { return ", tiles_, "; }");
    line("  int strips(int tile) const { return ", strips_, "1; }");
    line("  const S* left(int row) const { return ", left_row, "; }");
    line("  __forceinline__ void prefetch_constants() const {\n", prefetches_, "  }");
    line("  __forceinline__ void stage(S* to, int pitch) const {\n", stage_, "  }");
    line("  __forceinline__ Column<S> weights(int tile, int strip, int column) const {\n", weights_,
         "    return {};\n  }");
    line("  __forceinline__ Operands load(int tile, int row, int column) const {\n    Operands in = {};\n", loads_,
         "    return in;\n  }");
    line("  __forceinline__ void finish(int tile, int row, int column, const Operands& in, const f32* sums) const {\n",
         finish_, "  }\n};");
    line("__global__ void __launch_bounds__(kFewRowsThreads, ", tiling_.resident,
         ") fused_few_rows(const __grid_constant__ FusedFewRowsParams p) {");
    line("  const Job job{p};\n  FewRowsBlock(job).run();\n}\n}");
    return code;
  }

 private:
  bool is_constant(int block) const { return std::ranges::find(fusion_.constants, block) != fusion_.constants.end(); }

  std::string pointer(int block, DType dtype) const {
    return concat("block<", dtype, ">(", std::ranges::find(blocks_, block) - blocks_.begin(), ')');
  }

  std::string element(const StridedAccess& access, std::string_view number) const {
    return concat(pointer(access.block, access.dtype), '[', spell_offset(access.offset, access.index_map, number), ']');
  }

  /// Small constants, such as a norm's weight, have left L2 since the last step.
  void add_prefetch(const StridedAccess& access) {
    constexpr int64_t kSector = 32, kMostSectors = 4096;
    const int64_t in_sector = kSector / static_cast<int64_t>(itemsize(access.dtype));
    const int64_t sectors = ceil_div(access.index_map.extent(), in_sector);
    if (!is_constant(access.block) || sectors > kMostSectors) return;
    prefetches_ += concat("    for (int i = blockIdx.x + threadIdx.x * gridDim.x; i < ", sectors,
                          "; i += kFewRowsThreads * gridDim.x) prefetch_element(", pointer(access.block, access.dtype),
                          " + ", access.offset, " + i * ", in_sector, ");\n");
  }

  /// Value n is the number vn if it is the same all along a row, and otherwise the array an.
  void add_prologue(const Fusion& part) {
    std::vector<bool> per_row;
    std::string math;
    stage_ = concat("    using Share = RowShare<", fusion_.rows, ", ", fusion_.terms, ", ", fusion_.prologue_lanes(),
                    ">;\n    const u32 first = Share::row() * ", fusion_.terms, ";\n");
    for (const Fusion::Value& value : part.values) {
      const std::size_t n = per_row.size();
      const auto is_per_row = [&](int argument) { return per_row[argument]; };
      if (value.kind == Kind::load) {
        add_prefetch(value.access);
        per_row.push_back(value.access.index_map.cut(fusion_.terms).first.stays());
        const std::string first = element(value.access, "first");
        stage_ += per_row[n] ? concat("    const T v", n, " = convert<T>(", first, ");\n")
                             : concat("    T a", n, "[Share::kCount];\n    Share::read(&", first, ", a", n, ");\n");
      } else if (value.kind == Kind::reduce) {
        per_row.push_back(true);
        math +=
            concat("    const T v", n, " = Share::reduce<", spell(value.reduce), ", ", n, ">(a", value.arguments()[0],
                   ')', value.divisor == 1 ? "" : " / " + spell({.constant = value.divisor}), ";\n");
      } else {
        per_row.push_back(std::ranges::all_of(value.arguments(), is_per_row));
        std::string arguments;
        for (const int argument : std::set(value.arguments().begin(), value.arguments().end()))
          arguments += per_row[argument] ? "" : concat("const T v", argument, " = a", argument, "[i]; ");
        math += per_row[n] ? concat("    const T v", n, " = ", spell(value.instruction), ";\n")
                           : spell_array(n, arguments, spell(value.instruction));
      }
      if (per_row[n]) math += spell_array(n, "", concat('v', n));  // the compiler drops it unless it is used
    }
    stage_ += concat(math, "    Share::write(to + Share::row() * pitch, a", fusion_.left_value, ");\n");
    for (const Fusion::Store& store : part.stores) {
      const bool is_per_row = store.access.index_map.cut(fusion_.terms).first.stays();
      stage_ += concat("    if (blockIdx.x == gridDim.x - 1) Share::write(&", element(store.access, "first"), ", a",
                       store.value, is_per_row ? "[0]" : "", ");\n");
    }
  }

  static std::string spell_array(std::size_t n, const std::string& arguments, const std::string& expression) {
    return concat("    T a", n, "[Share::kCount];\n#pragma unroll\n    for (int i = 0; i < Share::kCount; ++i) { ",
                  arguments, 'a', n, "[i] = ", expression, "; }\n");
  }

  /// Adds a load to those that come before the sums, and returns its value.
  std::string add_operand(DType dtype, const std::string& source) {
    const std::string name = concat('m', operand_count_++);
    operands_ += concat(' ', dtype, ' ', name, ';');
    loads_ += concat("      in.", name, " = ", source, ";\n");
    return "in." + name;
  }

  void add_epilogue(const Fusion& part) {
    const int64_t columns = part.count / fusion_.rows, width = tiling_.tile.width;
    const std::string column = concat("(tile - ", tiles_, ") * ", width, " + column");
    const int64_t last = columns - (fusion_.is_along_terms() ? 1 : static_cast<int64_t>(16 / itemsize(fusion_.dtype)));
    const std::string opening = concat("    if (const u32 at = ", column, ", e = row * ", columns,
                                       " + at; tile >= ", tiles_, " && at < ", columns, ") {\n");
    tiles_ += ceil_div(columns, width);
    weights_ += concat("    if (tile < ", tiles_, ") {\n      const u32 at = ::min(", column, ", ", last, ");\n");
    loads_ += opening;
    finish_ += opening;
    int strips = 0;
    for (std::size_t n = 0; n < part.values.size(); ++n) {
      const Fusion::Value& value = part.values[n];
      std::string expression;
      if (value.kind == Kind::matmul) {
        expression = add_strip(value.access, strips++);
      } else if (value.kind == Kind::load) {
        add_prefetch(value.access);
        expression = concat("convert<T>(", add_operand(value.access.dtype, element(value.access, "e")), ')');
      } else if (value.kind == Kind::index) {
        expression = concat("T(", spell_offset(value.access.offset, value.access.index_map, "e"), ')');
      } else {
        expression = spell(value.instruction);
      }
      finish_ += concat("      const T v", n, " = ", expression, ";\n");
    }
    for (const Fusion::Store& store : part.stores) add_store(store);
    strips_ += concat("tile < ", tiles_, " ? ", strips, " : ");
    most_strips_ = std::max(most_strips_, strips);
    for (std::string* code : {&weights_, &loads_, &finish_}) *code += "    }\n";
  }

  /// `result` is what the epilogue reads of a product. Returns that value.
  std::string add_strip(const StridedAccess& result, int strip) {
    const auto& [columns, right, bias] = fusion_.products[result.block];
    const std::string column = concat('(', spell_offset(result.offset, result.index_map, "at"), ')');
    weights_ += concat("      if (strip == ", strip, ") return {", pointer(right.block, fusion_.dtype), " + ",
                       right.offset, " + ", column, " * ", right.stride, "LL, ", right.term_stride, "};\n");
    std::string sum = concat("sums[", strip, ']');
    if (bias.block >= 0) {
      add_prefetch({bias.block, fusion_.dtype, bias.offset, IndexMap().then(columns, 1)});
      const std::string place = concat(pointer(bias.block, fusion_.dtype), '[', bias.offset, " + ", column, ']');
      sum += concat(" + convert<T>(", add_operand(fusion_.dtype, place), ')');
    }
    return concat("convert<T>(convert<S>(", sum, "))");
  }

  void add_store(const Fusion::Store& store) {
    const StridedAccess& to = store.access;
    const std::string value = concat("convert<", to.dtype, ">(v", store.value, ')');
    if (fusion_.writes(store)) finish_ += concat("      ", element(to, "e"), " = ", value, ";\n");
    for (std::size_t i = 0; i < fusion_.puts.size(); ++i) {
      const FewRowsFusion::Put& put = fusion_.puts[i];
      if (!may_overlap(put.items, to)) continue;
      const std::string search = spell_item_search(put.items, spell_offset(to.offset, to.index_map, "e"));
      loads_ += search;
      const std::string index = add_operand(i64, element(put.index, "item"));
      loads_ += "      }\n";
      finish_ += concat(search, "        if (p.reporters[", i, "].accepts(", index, ", ", put.size, ")) (&",
                        element(put.table, "item"), ")[", index, " * ", put.stride, "] = ", value, ";\n      }\n");
    }
  }

  const FewRowsFusion& fusion_;
  const cuda::FewRowsTiling& tiling_;
  std::vector<int> blocks_;
  int64_t tiles_ = 0;
  int most_strips_ = 1, operand_count_ = 0;
  std::string operands_, strips_, prefetches_, stage_, weights_, loads_, finish_;
};

}  // namespace

void run_few_rows(CudaStream& stream, const FewRowsFusion& fusion, std::span<void* const> addresses) {
  constexpr std::size_t kMostStagedBytes = 32 << 10;
  const GpuDescription& gpu = stream.gpu().description();
  std::vector<int64_t> columns;
  columns.reserve(fusion.epilogues.size());
  for (const Fusion& part : fusion.epilogues) columns.push_back(part.count / fusion.rows);
  const bool stages_left = fusion.prologue || fusion.rows * fusion.terms * itemsize(fusion.dtype) <= kMostStagedBytes;
  const bool has_long_prologue = fusion.prologue && fusion.terms > 16 * fusion.prologue_lanes();
  const cuda::FewRowsTiling tiling(
      {fusion.dtype, fusion.rows, fusion.terms, columns, fusion.is_along_terms(), stages_left, has_long_prologue}, gpu);

  device::FusedFewRowsParams params{};
  for (std::size_t i = 0; i < addresses.size(); ++i) params.blocks[i] = cuda::checked(stream, addresses[i]);
  for (std::size_t i = 0; i < fusion.puts.size(); ++i)
    params.reporters[i] = {stream.gpu().report(), fusion.puts[i].call};

  const std::string code = FewRowsWriter(fusion, tiling).text();
  const auto source = [&] {
    return cuda::ParamsType::of<decltype(params)>().required_of({code, "fused_few_rows", /*contract=*/false});
  };
  const cuda::LaunchConfig config = tiling.config();
  void* argument = &params;
  launch_with(stream, cuda::load_kernel(stream, code, source), config.grid, config.block, &argument, config.blocks,
              config.shared_bytes, config.placement);
}

}  // namespace ferry::kernels
