// The grouped matmul, and its gradient for the matrices. Each of the two is the gradient of the other.
#include "engine/ops/grouped_matmul.h"

#include <ferry/create.h>
#include <ferry/searching.h>
#include <ferry/statistics.h>

#include "engine/autograd/tape.h"
#include "engine/dispatch/decomposed.h"
#include "engine/ops/internal.h"
#include "kernels/ops/grouped_matmul.h"
#include "kernels/runtime/gpu_description.h"

namespace ferry {
namespace {

constexpr const char* kGroupedCall = "grouped_mm";

/// Inputs: `a`, `b` and the ends, as in kernels/ops/grouped_matmul.h.
struct GroupedOp : Op {
  std::string_view name() const override { return kGroupedCall; }
  Attributes attributes() const override { return {}; }
  OpClass op_class() const override { return OpClass::matmul; }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    const kernels::GroupedMatmul operands{buffer_of(in[0]), buffer_of(in[1]), buffer_of(out[0]),
                                          buffer_of(in[2]).as<int64_t>()};
    kernels::dispatch_cuda(stream, [&](auto& on) { grouped_matmul(on, operands); });
  }

  double multiply_adds(Inputs in, Outputs out) const override {
    return static_cast<double>(in[0].numel()) * static_cast<double>(out[0].size(-1));
  }

  Saves saves(const Needs& needs) const override {
    return {.inputs = 0b100U | (needs[0] ? 0b10U : 0U) | (needs[1] ? 0b01U : 0U)};
  }
};

struct ContractRuns final : GroupedOp {
  std::string_view kind() const override { return "contract_runs"; }

  Specs infer(Inputs in) const override {
    return {{Layout::row_major({in[2].numel(), in[0].size(1), in[1].size(1)}), in[0].dtype()}};
  }

  Tensors backward(const Backward& pass) const override {
    Tensors grads(3);
    if (pass.needs(0)) grads[0] = grouped_matmul(pass.input(1), transpose(pass.grad(), 1, 2), pass.input(2));
    if (pass.needs(1)) grads[1] = grouped_matmul(pass.input(0), pass.grad(), pass.input(2));
    return grads;
  }
};

struct MultiplyRuns final : GroupedOp {
  explicit MultiplyRuns(bool by_columns) : by_columns(by_columns) {}
  bool by_columns;  // how the matrices are stored, and so their gradient

  std::string_view kind() const override { return "multiply_runs"; }
  Specs infer(Inputs in) const override { return {{Layout::row_major({in[0].size(0), in[1].size(2)}), in[0].dtype()}}; }

  bool kernel_accepts(Inputs in) const override {
    constexpr int64_t kLargest = int64_t{1} << 30;  // the kernel counts in 32 bits
    const Device device = in[0].device();
    if (!device.is_cuda() || device.is_group() || in[0].numel() == 0 || in[1].numel() == 0) return false;
    if (!kernels::description_of(backend_of(device)).has_wgmma) return refuse_kernel("the kernel is for Hopper GPUs");
    if (in[0].dtype() != bf16 && in[0].dtype() != f16) return refuse_kernel("the kernel takes bf16 and f16");
    const auto fits = [](int64_t size) { return size % 8 == 0 && size < kLargest; };
    return (fits(in[1].size(1)) && fits(in[1].size(2)) && in[0].size(0) < kLargest) ||
           refuse_kernel("the kernel takes matrices whose sides divide by 8");
  }

  /// With fixed shapes, after Gale et al., "MegaBlocks" (2022).
  /// 1. Pad each group's rows to whole tiles. However the rows are shared out, the number of tiles has a fixed bound.
  /// 2. Gather each tile's matrix, and multiply all tiles in one batched matmul.
  /// 3. Gather the rows of the result from their tiles.
  /// A tile has about the mean group's rows. So there are fewer than two tiles a group, and about twice the least work.
  std::optional<Tensors> decompose(Inputs in) const override {
    const Tensor &a = in[0], &b = in[1], &ends = in[2];
    const int64_t rows = a.size(0), groups = b.size(0), tile = rows_of_tile(rows, groups);
    const int64_t tiles = (rows + groups * (tile - 1)) / tile;
    const Options integers{i64, a.device()};
    const Tensor counts = relu(diff(pad(ends, {1, 0}))), places = arange(rows, integers);
    const Tensor tile_counts = floor_divide(counts + (tile - 1), tile), tile_ends = cumsum(tile_counts, 0);
    const Tensor shifts = (tile_ends - tile_counts) * tile - (ends - counts);
    const Tensor group = searchsorted(ends, places, {.right = true}), used = group < groups;
    const Tensor slots = where(used, places + gather(shifts, 0, minimum(group, groups - 1)), 0);
    const Tensor owners = minimum(searchsorted(tile_ends, arange(tiles, integers), {.right = true}), groups - 1);

    const Tensor padded =
        index_add(zeros({tiles * tile, a.size(1)}, {a.dtype(), a.device()}), 0, slots, where(unsqueeze(used, 1), a, 0));
    const Tensor chosen = unflatten(select_rows(kGroupedCall, flatten(b, 1), owners), 1, {b.size(1), b.size(2)});
    const Tensor products = matmul(unflatten(padded, 0, {tiles, tile}), chosen);
    return Tensors{where(unsqueeze(used, 1), index_select(flatten(products, 0, 1), 0, slots), 0)};
  }

  Tensors backward(const Backward& pass) const override {
    const Tensor &g = pass.grad(), ends = pass.input(2);
    Tensors grads(3);
    if (pass.needs(0)) grads[0] = grouped_matmul(g, transpose(pass.input(1), 1, 2), ends);
    if (pass.needs(1)) {
      grads[1] = by_columns ? transpose(apply(ContractRuns(), {g, pass.input(0), ends}), 1, 2)
                            : apply(ContractRuns(), {pass.input(0), g, ends});
    }
    return grads;
  }

 private:
  static int64_t rows_of_tile(int64_t rows, int64_t groups) {
    constexpr int64_t kAlignment = 8;  // for tensor cores, in the weight's gradient
    const int64_t mean = std::max<int64_t>((rows + groups - 1) / groups, 1);
    return mean < 4 * kAlignment ? mean : (mean + kAlignment - 1) / kAlignment * kAlignment;
  }
};

}  // namespace

Tensor grouped_matmul(const Tensor& a, const Tensor& b, const Tensor& ends) {
  return apply(MultiplyRuns(b.strides()[1] == 1), {a, b, ends.contiguous()});
}

}  // namespace ferry
