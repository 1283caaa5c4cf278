#include "kernels/ir/few_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

namespace ferry::kernels {
namespace {

using ValueKind = Fusion::Value::Kind;

int64_t elements_in_piece(DType dtype) { return static_cast<int64_t>(16 / itemsize(dtype)); }

/// The maps along a row and down the rows, if rows of that length fit the access.
std::optional<std::pair<IndexMap, IndexMap>> by_rows(const StridedAccess& access, int64_t columns) {
  if (!common_sizes(std::array{&access.index_map}, columns)) return std::nullopt;
  return access.index_map.cut(columns);
}

bool comes_in_packs(int64_t offset, std::span<const IndexMap::Dim> dims, int64_t pack) {
  return offset % pack == 0 && std::ranges::all_of(dims, [&](const auto& dim) { return dim.stride % pack == 0; });
}

bool has_small_offsets(const Fusion& part) {
  const auto is_near = [](const auto& use) { return use.access.offset + use.access.index_map.extent() < 1 << 30; };
  return part.count < 1 << 30 && std::ranges::all_of(part.values, is_near) && std::ranges::all_of(part.stores, is_near);
}

/// Every block runs the prologue, and holds its values in registers.
bool fits_as_prologue(const FewRowsFusion& fusion, const Fusion& part) {
  constexpr int64_t kMostOfThread = 32, kMostValues = 48;
  const auto is_by_packs = [&](const StridedAccess& access) {
    const auto maps = by_rows(access, fusion.terms);
    return maps && (maps->first.stays() || (maps->first == IndexMap().then(fusion.terms, 1) &&
                                            comes_in_packs(access.offset, maps->second.dims(), 8)));
  };
  const auto fits = [&](const Fusion::Value& value) {
    return value.kind == ValueKind::load ? is_by_packs(value.access) : !value.has_access();
  };
  return part.compute == f32 && part.count == fusion.rows * fusion.terms && fusion.terms % 8 == 0 &&
         (part.columns == 0 || part.columns == fusion.terms) && fusion.prologue_lanes() >= 32 &&
         fusion.terms <= kMostOfThread * fusion.prologue_lanes() && std::ssize(part.values) <= kMostValues &&
         !part.reduces_columns() && has_small_offsets(part) && std::ranges::all_of(part.values, fits) &&
         std::ranges::all_of(part.stores, is_by_packs, &Fusion::Store::access);
}

bool fits_as_epilogue(const FewRowsFusion& fusion, const Fusion& part) {
  constexpr int64_t kMostStrips = 4, kMostLoads = 12, kMostValues = 100;
  const int64_t piece = elements_in_piece(fusion.dtype);
  const auto fits = [&](const Fusion::Value& value) {
    if (value.kind != ValueKind::matmul) return value.kind <= ValueKind::index || value.kind == ValueKind::call;
    const int64_t columns = fusion.products[value.access.block].columns;
    const auto maps = by_rows(value.access, part.count / fusion.rows);
    if (!maps || maps->second != IndexMap().then(fusion.rows, columns)) return false;
    const std::span<const IndexMap::Dim> dims = maps->first.dims();
    return !dims.empty() && value.access.offset + maps->first.extent() <= columns &&
           (fusion.is_along_terms() || (dims[0].stride == 1 && dims[0].size % piece == 0 &&
                                        comes_in_packs(value.access.offset, dims.subspan(1), piece)));
  };
  const auto count = [&](ValueKind kind) { return std::ranges::count(part.values, kind, &Fusion::Value::kind); };
  return part.compute == f32 && part.count % fusion.rows == 0 && !part.needs_whole_rows() && !part.reduces_columns() &&
         count(ValueKind::matmul) <= kMostStrips && count(ValueKind::load) <= kMostLoads &&
         std::ssize(part.values) <= kMostValues && has_small_offsets(part) && std::ranges::all_of(part.values, fits);
}

/// An item's number must follow from its offset, and every item must be stored by an epilogue.
bool fits_as_put(const FewRowsFusion& fusion, const FewRowsFusion::Put& put) {
  IndexMap::Dim inner{1, 1};
  for (const IndexMap::Dim& dim : put.items.index_map.dims()) {
    if (dim.stride % inner.stride != 0 || dim.stride < inner.size * inner.stride) return false;
    inner = dim;
  }
  int64_t stored = 0, reach = put.items.offset + put.items.index_map.extent();
  for (const Fusion& part : fusion.epilogues) {
    for (const Fusion::Store& store : part.stores) {
      if (store.access.block != put.items.block) continue;
      if (store.access.dtype != put.items.dtype || store.access.index_map.distinct() != part.count) return false;
      stored += part.count;
      reach = std::max(reach, store.access.offset + store.access.index_map.extent());
    }
  }
  return stored == reach;
}

/// The thread blocks run in any order, so nothing may be read that one of them writes, but by the thread that does.
bool is_free_of_races(const FewRowsFusion& fusion) {
  std::multiset<int> read, written;
  fusion.for_each_block([&](int block, bool is_written) { (is_written ? written : read).insert(block); });
  std::vector<const StridedAccess*> stores;
  for (const Fusion& part : fusion.epilogues) {
    for (const Fusion::Store& store : part.stores) {
      if (!fusion.writes(store)) continue;
      const auto meets = [&](const StridedAccess* other) { return may_overlap(*other, store.access); };
      if (std::ranges::any_of(stores, meets)) return false;
      stores.push_back(&store.access);
      for (const Fusion::Value& value : part.values) {
        if (value.kind == ValueKind::load && value.access == store.access) read.erase(read.find(value.access.block));
      }
    }
  }
  return std::ranges::all_of(written, [&](int block) {
    const auto by_epilogues = std::ranges::count(stores, block, &StridedAccess::block);
    return !read.contains(block) && written.count(block) == std::max<std::size_t>(by_epilogues, 1);
  });
}

}  // namespace

int64_t FewRowsFusion::prologue_lanes() const { return 256 / static_cast<int64_t>(std::bit_ceil<std::uint64_t>(rows)); }

bool FewRowsFusion::writes(const Fusion::Store& store) const {
  return std::ranges::none_of(
      puts, [&](const Put& put) { return put.items.block == store.access.block && !put.keeps_items; });
}

void FewRowsFusion::for_each_block(const std::function<void(int, bool)>& visit) const {
  const auto visit_part = [&](const Fusion& part) {
    for (const Fusion::Value& value : part.values) {
      if (value.kind == ValueKind::load) visit(value.access.block, false);
    }
    for (const Fusion::Store& store : part.stores) {
      if (writes(store)) visit(store.access.block, true);
    }
  };
  prologue ? visit_part(*prologue) : visit(left.block, false);
  for (const Product& product : products) {
    visit(product.right.block, false);
    if (product.bias.block >= 0) visit(product.bias.block, false);
  }
  for (const Fusion& part : epilogues) visit_part(part);
  for (const Put& put : puts) {
    visit(put.index.block, false);
    visit(put.table.block, true);
  }
}

std::vector<int> FewRowsFusion::blocks() const {
  std::vector<int> all;
  for_each_block([&](int block, bool /*is_written*/) {
    if (std::ranges::find(all, block) == all.end()) all.push_back(block);
  });
  return all;
}

bool has_few_rows(const GpuDescription& gpu, int64_t rows, int64_t columns, const Fusion::MatmulOperands& matmul) {
  const auto& [dtype, terms, left, right, bias] = matmul;
  const int64_t most_rows = dtype == f32 ? 8 : dtype == bf16 || dtype == f16 ? 16 : 0;
  if (!gpu.has_mma || rows > most_rows) return false;
  // A block takes whole columns, so few long ones would leave most of the GPU idle, and short ones most of its warps.
  const bool fills_gpu = terms >= 256 && columns >= 128 && terms <= 32 * columns && columns < 1 << 26;
  const auto in_pieces = [&](auto... counts) { return ((counts % elements_in_piece(dtype) == 0) && ...); };
  return fills_gpu && left.term_stride == 1 &&
         in_pieces(terms, left.offset, rows == 1 ? 0 : left.stride, right.offset) &&
         (right.term_stride == 1 ? in_pieces(right.stride)
                                 : right.stride == 1 && in_pieces(right.term_stride, columns));
}

bool fits_one_kernel(const FewRowsFusion& fusion) {
  const auto lies_alike = [&](const auto& product) {
    return (product.right.term_stride == 1) == fusion.is_along_terms();
  };
  return fusion.blocks().size() <= FewRowsFusion::kMostBlocks && fusion.puts.size() <= FewRowsFusion::kMostPuts &&
         std::ranges::all_of(fusion.products, lies_alike) &&
         (!fusion.prologue || fits_as_prologue(fusion, *fusion.prologue)) &&
         std::ranges::all_of(fusion.epilogues, [&](const Fusion& part) { return fits_as_epilogue(fusion, part); }) &&
         std::ranges::all_of(fusion.puts, [&](const auto& put) { return fits_as_put(fusion, put); }) &&
         is_free_of_races(fusion);
}

}  // namespace ferry::kernels
