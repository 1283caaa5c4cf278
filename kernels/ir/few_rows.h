// The IR of a kernel that multiplies a few rows by one or more weight matrices, as each layer of a decoder does for
// each token. So little is computed that every launch counts, so the kernel also runs what stands around the matmuls.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "kernels/ir/fusion.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry::kernels {

struct FewRowsFusion {
  using Matrix = Fusion::MatmulOperands::Matrix;
  static constexpr std::size_t kMostBlocks = 40, kMostPuts = 4;

  /// left[rows, terms] x right[columns, terms]^T + bias[columns], rounded to their dtype.
  struct Product {
    int64_t columns = 0;
    Matrix right = {}, bias = {};  // without a bias, its block is -1
  };

  /// table[index * stride] = items, for items that the epilogues store. All three number their elements alike, and no
  /// two elements share a line of the table.
  struct Put {
    const char* call;  // names a bad index; a string literal
    StridedAccess items, index, table;
    int64_t size, stride;  // of the indexed dim
    bool keeps_items = true;
  };

  DType dtype = bf16;
  int64_t rows = 0, terms = 0;
  Matrix left = {};  // with a prologue, its block is -1

  /// Computes the left operand as its value `left_value`. It may reduce rows, and store other values too.
  std::optional<Fusion> prologue = {};
  int left_value = -1;

  std::vector<Product> products = {};

  /// Pointwise math, each over `rows` rows. A value of the kind `matmul` is some columns of a product: its access has
  /// that product's number as its block. So an epilogue may join two products, as a gate does, or two columns of one,
  /// as a rotary embedding does.
  std::vector<Fusion> epilogues = {};
  std::vector<Put> puts = {};

  /// The blocks that nothing in the step writes, so that the kernel may read them before earlier kernels have ended.
  std::vector<int> constants = {};

  /// Whether the terms of a weight matrix's columns are neighbours in memory. Otherwise the columns are.
  bool is_along_terms() const { return products.front().right.term_stride == 1; }

  /// The threads that share a row of the prologue.
  int64_t prologue_lanes() const;

  /// False if only puts need the values, which then never reach that block.
  bool writes(const Fusion::Store& store) const;

  /// Calls `visit(block, is_written)` for each operand in memory.
  void for_each_block(const std::function<void(int, bool)>& visit) const;

  /// The blocks that it uses, in the order of their first use.
  std::vector<int> blocks() const;
};

/// Whether the kernel takes a matmul, and reads its weights sooner than the library would. Offsets count from an
/// address that divides by 16.
bool has_few_rows(const GpuDescription& gpu, int64_t rows, int64_t columns, const Fusion::MatmulOperands& matmul);

/// Whether one kernel can run it, given that each of its matmuls `has_few_rows`.
bool fits_one_kernel(const FewRowsFusion& fusion);

/// `addresses` has that of each of `fusion.blocks()`.
void run_few_rows(CudaStream& stream, const FewRowsFusion& fusion, std::span<void* const> addresses);

}  // namespace ferry::kernels
