// searchsorted, bucketize and isin, by a binary search; unique, as the runs of a sorted list.
#include <ferry/autograd.h>
#include <ferry/create.h>
#include <ferry/searching.h>
#include <ferry/sorting.h>

#include "engine/dispatch/axes.h"
#include "engine/formula/formula.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/internal.h"
#include "engine/ops/masks.h"
#include "kernels/ops/index.h"

namespace ferry {
namespace {

/// Inputs: sorted rows and the values to look up in each, which are dense, of one dtype, and agree in the leading dims.
struct CountBefore final : Op {
  CountBefore(const char* call, bool or_equal) : call(call), or_equal(or_equal) {}
  const char* call;
  bool or_equal;

  std::string_view kind() const override { return "count_before"; }
  std::string_view name() const override { return call; }
  Attributes attributes() const override { return {{"or_equal", or_equal}}; }
  OpClass op_class() const override { return OpClass::movement; }
  Specs infer(Inputs in) const override { return {{Layout::row_major(in[1].shape()), i64}}; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }

  Axes axes(Inputs in, Outputs out) const override {
    Axes axes = Axes::aligned(in[1].shape(), in, out, [](std::size_t) { return true; });
    axes.inputs[0].back() = Axes::kWhole;
    return axes;
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    if (out[0].numel() == 0) return;
    const auto rows_of = [rows = in[1].numel() / in[1].size(-1)](const Tensor& x) {
      return kernels::dense_buffer(buffer_of(x).data, x.dtype(), {rows, x.size(-1)});
    };
    const kernels::Searching searching{rows_of(in[0]), rows_of(in[1]), buffer_of(out[0]).as<int64_t>(), or_equal};
    kernels::dispatch(stream, [&](auto& on) { count_before(on, searching); });
  }
};

/// How many entries of each row of `sorted` come before each value. They are compared as `<` would compare them.
Tensor count_before(const char* call, const Tensor& sorted, const Operand& values, bool or_equal) {
  const auto as_list = [&](Scalar number) {
    const DType dtype = is_floating(sorted.dtype()) ? sorted.dtype() : number.dtype() == f64 ? f32 : i64;
    return Formula::identity()
        .with(number)
        .computed_in(dtype)
        .as(dtype)
        .laid_out(Layout::row_major({1}))
        .on(sorted.device())
        .run();
  };
  const Tensor list = values.tensor() != nullptr ? *values.tensor() : as_list(values.number());
  const DType dtype = list.dtype() == sorted.dtype() ? list.dtype() : wide(promote_types(list.dtype(), sorted.dtype()));
  return apply(CountBefore(call, or_equal), {sorted.to(dtype).contiguous(), list.to(dtype).contiguous()});
}

Tensor places_in_sequence(const char* call, const Tensor& sequence, const Operand& values,
                          const SearchSortedOptions& options) {
  const Tensor* given = values.tensor();
  check_same_device(call, {sequence, given != nullptr ? *given : sequence});
  const Shape shape = given != nullptr ? given->shape() : Shape();
  const Shape& rows = sequence.shape();
  if (rows.empty() ||
      (rows.size() > 1 && (shape.size() != rows.size() || !std::equal(rows.begin(), rows.end() - 1, shape.begin())))) {
    fail(call, "the sequence has shape ", rows, " and the values ", shape,
         "; it must be 1-D, or have their sizes in all dims but the last");
  }
  const NoGrad no_grad;
  Tensor sorted = sequence;
  if (options.sorter.defined()) {
    check_same_device(call, {sequence, options.sorter});
    if (options.sorter.shape() != rows)
      fail(call, "the sorter has shape ", options.sorter.shape(), " and the sequence ", rows, "; pass its argsort");
    sorted = Along{call, rows.size() - 1, checked_index(call, options.sorter)}.gather(sequence);
  }
  const Shape searched = rows.size() == 1 ? Shape{kernels::numel(shape)} : shape;
  const Tensor list = given != nullptr ? reshape(*given, searched) : Tensor();
  const Tensor places = count_before(call, sorted, given != nullptr ? Operand(list) : values, options.right);
  return reshape(places, shape).to(options.out_int32 ? i32 : i64);
}

/// The order of the rows, with the first column counting most: a stable sort by each column, from the last.
Tensor order_of_rows(const Tensor& rows) {
  if (rows.size(1) == 0) return arange(rows.size(0), {i64, rows.device()});
  Tensor order = argsort(select(rows, 1, -1));
  for (int64_t column = rows.size(1) - 1; column-- > 0;)
    order = index_select(order, 0, argsort(index_select(select(rows, 1, column), 0, order)));
  return order;
}

UniqueResult distinct_entries(const char* call, const Tensor& x, const UniqueOptions& options, bool sorts) {
  static const Formula run_length("unique", Result::promoted, [](Expr first, Expr next, Expr run, Expr runs, Expr end) {
    return where(run < runs, where(run + 1 < runs, next, end) - first, 0);
  });
  check_defined(call, x);
  const std::size_t dim = options.dim ? wrap_dim(call, *options.dim, x.dim()) : 0;
  const auto as_rows = [&](const Tensor& list) { return flatten(unsqueeze(move_dim(list.detach(), dim, 0), -1), 1); };
  Tensor entries = options.dim && x.dim() > 0 ? x : flatten(x);
  const int64_t length = entries.shape()[dim];
  const bool needs_order = sorts && (entries.dim() > 1 || options.return_inverse);
  const Tensor order = needs_order ? order_of_rows(as_rows(entries)) : Tensor();
  if (sorts)
    entries = needs_order ? index_select(entries, static_cast<int64_t>(dim), order) : sorted_values(call, entries);
  const Tensor rows = as_rows(entries);

  const Tensor differs = slice(rows, 0, 1) != slice(rows, 0, 0, -1);
  const Tensor changes = rows.size(1) == 1 ? squeeze(differs, 1) : any(differs, 1);
  const Tensor starts = length == 0 ? changes : pad(changes, {1, 0}, true), count = sum(starts);
  const int64_t size = size_or_count(call, options.size, count, "give the number of values as {.size = n}");
  const Tensor bounds = true_positions(call, starts, size + 1), firsts = narrow(bounds, 0, 0, size);
  UniqueResult result{
      .values = select_or_fill(call, entries, dim, firsts, options.size ? count : Tensor(), options.fill_value),
      .inverse = {},
      .counts = {}};
  if (options.return_inverse) {
    const Tensor runs = true_places(call, starts, length);
    result.inverse =
        reshape(sorts ? Along{call, 0, order}.sum({length}, runs) : runs, options.dim ? Shape{length} : x.shape());
  }
  if (options.return_counts)
    result.counts = run_length(firsts, slice(bounds, 0, 1), Argument::index({size}), count, length);
  return result;
}

}  // namespace

Tensor searchsorted(const Tensor& sorted_sequence, const Operand& values, const SearchSortedOptions& options) {
  return places_in_sequence("searchsorted", sorted_sequence, values, options);
}

Tensor bucketize(const Operand& x, const Tensor& boundaries, const SearchSortedOptions& options) {
  check_defined("bucketize", boundaries);
  if (boundaries.dim() != 1)
    fail("bucketize", "the boundaries have shape ", boundaries.shape(), " and must be 1-D; use searchsorted for rows");
  return places_in_sequence("bucketize", boundaries, x, options);
}

Tensor isin(const Operand& elements, const Operand& test_elements, bool invert) {
  if (invert) return logical_not(isin(elements, test_elements));
  const Tensor *sought = elements.tensor(), *among = test_elements.tensor();
  if (sought == nullptr && among == nullptr) fail("isin", "both arguments are numbers; make one a tensor");
  check_same_device("isin", {sought != nullptr ? *sought : *among, among != nullptr ? *among : *sought});
  if (among == nullptr) return elements == test_elements;
  if (sought == nullptr) return any(elements == test_elements);
  if (among->numel() == 0) return zeros_like(*sought, {boolean});
  const Tensor sorted = sorted_values("isin", flatten(among->detach())), list = flatten(sought->detach());
  const Tensor nearest = minimum(count_before("isin", sorted, list, false), sorted.numel() - 1);
  return reshape(index_select(sorted, 0, nearest) == list, sought->shape());
}

UniqueResult unique(const Tensor& x, const UniqueOptions& options) {
  return distinct_entries("unique", x, options, true);
}

UniqueResult unique_consecutive(const Tensor& x, const UniqueOptions& options) {
  return distinct_entries("unique_consecutive", x, options, false);
}

}  // namespace ferry
