// A table may be split along its indexed dim. Each rank then follows only the indices in its own range, so a gather
// gives partial results and nothing of the table is sent.
#include "engine/ops/gather_scatter.h"

#include <ferry/create.h>

#include <utility>

#include "engine/autograd/history.h"
#include "engine/autograd/tape.h"
#include "engine/dispatch/axes.h"
#include "engine/ops/creation.h"
#include "engine/tensor/sharded.h"
#include "kernels/ops/index.h"

namespace ferry {
namespace {

/// What the three share. The index is their second input.
struct IndexedOp : Op {
  IndexedOp(const Along& along, int64_t size) : call(along.call), dim(along.dim), ordered(along.ordered), size(size) {}
  const char* call;
  std::size_t dim;
  bool ordered;
  int64_t size;       // of the whole table along `dim`
  int64_t first = 0;  // of the entries that a rank's piece holds

  std::string_view name() const override { return call; }
  Attributes attributes() const override { return {{"dim", dim}, {"ordered", ordered}, {"first", first}}; }
  OpClass op_class() const override { return OpClass::movement; }
  Saves saves(const Needs& /*needs*/) const override { return {.inputs = 0b10}; }

 protected:
  /// Each dim has its number as its label, but the table's indexed dim has the number after the last.
  struct Labels {
    Shape table, index, items;
  };

  Labels labels(const Shape& table, const Shape& index, const Shape& items, bool splits_line) const {
    const auto splits = [&](std::size_t d) { return d == dim ? splits_line : items[d] == table[d]; };
    Labels all{Axes::labels(table, items, splits), Axes::labels(index, items, splits),
               Axes::labels(items, items, splits)};
    all.table[dim] = table.size() < 64 ? std::ssize(table) : Axes::kWhole;
    return all;
  }

  Axes axes_with(std::vector<Shape> inputs, Shape output) const {
    const std::size_t dims = output.size();
    return {.inputs = std::move(inputs),
            .outputs = {std::move(output)},
            .positional = dims < 64 ? std::uint64_t{1} << dims : 0,
            .strided = true};
  }

  template <class Primitive>
  static std::shared_ptr<Primitive> in_range_of(const Primitive& op, const Piece& piece) {
    auto local = std::make_shared<Primitive>(op);
    if (piece.label == piece.outputs[0].dim()) local->first += piece.start;
    return local;
  }

  kernels::Indexing indexing(kernels::Buffer table, const Tensor& index, kernels::Buffer items) const {
    kernels::Buffer broadcast = buffer_of(index);
    for (std::size_t d = 0; d < items.shape.size(); ++d) {
      if (std::exchange(broadcast.shape[d], items.shape[d]) != items.shape[d]) broadcast.strides[d] = 0;
    }
    return {call, std::move(table), std::move(broadcast), std::move(items), dim, first, size};
  }

  /// Integers give the same result in any order.
  bool needs_order(DType dtype) const { return is_floating(dtype) && (ordered || is_deterministic()); }

  Along along(const Backward& pass) const { return {call, dim, pass.input(1), ordered}; }
};

/// Lets a kernel that writes `dtype` write `out`, by way of scratch memory if that has another.
template <class Write>
void write_as(kernels::Stream& stream, DType dtype, const Tensor& out, const Write& write) {
  if (dtype == out.dtype()) return write(buffer_of(out));
  const kernels::Scratch scratch(stream, out.numel() * itemsize(dtype));
  const kernels::Buffer staged = kernels::dense_buffer(scratch.data(), dtype, out.shape());
  write(staged);
  kernels::copy(stream, staged, buffer_of(out));
}

/// Inputs: the items and their index. They are added into zeros of `shape`, in the wide dtype until the end.
struct Scatter final : IndexedOp {
  static constexpr std::string_view kKind = "scatter";

  Scatter(const Along& along, const Shape& shape) : IndexedOp(along, shape[along.dim]), shape(shape) {}
  Shape shape;
  bool clears = true;

  std::string_view kind() const override { return kKind; }
  Attributes attributes() const override {
    return Attributes{{"shape", shape}, {"clears", clears}} + IndexedOp::attributes();
  }
  Specs infer(Inputs in) const override { return {{Layout::row_major(shape), in[0].dtype()}}; }

  Axes axes(Inputs in, Outputs out) const override {
    const auto [table, index, items] = labels(out[0].shape(), in[1].shape(), in[0].shape(), true);
    return axes_with({items, index}, table);
  }

  OpPointer for_piece(const Piece& piece) const override {
    const auto local = in_range_of(*this, piece);
    local->shape = piece.outputs[0].shape();
    return local;
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    constexpr int64_t kLargeTable = 1 << 20, kEntriesForItem = 64;
    const DType dtype = wide(out[0].dtype());
    const bool is_sparse = out[0].numel() >= kLargeTable && in[0].numel() <= out[0].numel() / kEntriesForItem;
    if (is_sparse && dtype != out[0].dtype() && !ordered) return run_sparse(stream, in, out[0]);
    write_as(stream, dtype, out[0], [&](const kernels::Buffer& table) { add_items(stream, table, in, clears); });
  }

  Tensors backward(const Backward& pass) const override {
    return {along(pass).gather(pass.grad(), pass.input_port().shape)};
  }

 private:
  void add_items(kernels::Stream& stream, const kernels::Buffer& table, Inputs in, bool to_zeros) const {
    kernels::Indexing job = indexing(table, in[1], buffer_of(in[0]));
    job.clears = to_zeros;
    kernels::dispatch(stream, [&](auto& on) { scatter_add(on, job, needs_order(table.dtype)); });
  }

  /// Clears and rounds only the wide sums that an item names, such as the labels' among the logits.
  void run_sparse(kernels::Stream& stream, Inputs in, const Tensor& out) const {
    const DType dtype = wide(out.dtype());
    const Shape& items = in[0].shape();
    const kernels::Scratch of_table(stream, out.numel() * itemsize(dtype)),
        of_sums(stream, in[0].numel() * itemsize(dtype)), of_rounded(stream, in[0].numel() * itemsize(out.dtype()));
    const kernels::Buffer table = kernels::dense_buffer(of_table.data(), dtype, out.shape());
    const kernels::Buffer sums = kernels::dense_buffer(of_sums.data(), dtype, items);
    const kernels::Buffer rounded = kernels::dense_buffer(of_rounded.data(), out.dtype(), items);
    const auto put = [&](const kernels::Buffer& to, const kernels::Buffer& values) {
      kernels::dispatch(stream, [&](auto& on) { scatter(on, indexing(to, in[1], values)); });
    };
    for (const kernels::Buffer& zeros : {buffer_of(out), sums}) kernels::fill(stream, kernels::Source::of(0), zeros);
    put(table, {sums.data, dtype, items, Strides(items.size(), 0)});
    add_items(stream, table, in, false);
    kernels::dispatch(stream, [&](auto& on) { gather(on, indexing(table, in[1], sums)); });
    kernels::copy(stream, sums, rounded);
    put(buffer_of(out), rounded);
  }
};

/// Inputs: the table and the index.
struct Gather final : IndexedOp {
  Gather(const Along& along, int64_t size, bool broadcasts) : IndexedOp(along, size), broadcasts(broadcasts) {}
  bool broadcasts;
  Distribution table = {};  // as it was when it was read

  std::string_view kind() const override { return "gather"; }
  Attributes attributes() const override { return IndexedOp::attributes() + Attributes{{"broadcasts", broadcasts}}; }

  Specs infer(Inputs in) const override {
    const Shape shape = broadcasts ? Along{call, dim, in[1]}.broadcast_over(in[0].shape()) : in[1].shape();
    checked_numel(call, shape);
    return {{Layout::row_major(shape), in[0].dtype()}};
  }

  Axes axes(Inputs in, Outputs out) const override {
    const Labels all = labels(in[0].shape(), in[1].shape(), out[0].shape(), true);
    return axes_with({all.table, all.index}, all.items);
  }

  OpPointer for_piece(const Piece& piece) const override { return in_range_of(*this, piece); }
  OperandSet takes_spaced_rows(const Device& /*device*/) const override { return {.inputs = 0b11}; }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    write_as(stream, in[0].dtype(), out[0], [&](const kernels::Buffer& items) {
      const kernels::Indexing job = indexing(buffer_of(in[0]), in[1], items);
      kernels::dispatch(stream, [&](auto& on) { gather(on, job); });
    });
  }

  /// A rank sums only its own share of the table's gradient, except along the axes on which it has a share of the
  /// items.
  Tensors backward(const Backward& pass) const override {
    const Along back = along(pass);
    const Shape& shape = pass.input_port().shape;
    const AxisSet batch = distribution_of(back.index).split_axes() & distribution_of(pass.grad()).split_axes();
    const Distribution shares{table.without(batch).splits, batch};
    if (!shares.is_split() || is_wrapped(back.index) || is_wrapped(pass.grad())) return {back.sum(shape, pass.grad())};
    const OpPointer op = std::make_shared<const Scatter>(back, shape);
    const Tensors inputs{pass.grad(), back.index};
    const Tensors total{allocate(Layout::row_major(shape), pass.grad().dtype(), pass.input_port().device, shares)};
    apply_into(op, inputs, total);
    if (is_grad_enabled()) record(op, inputs, total);
    return total;
  }
};

/// Inputs: the items, their index and the table. The output may be the table itself.
struct Put final : IndexedOp {
  Put(const Along& along, int64_t size, std::optional<ReduceOp> reduce) : IndexedOp(along, size), reduce(reduce) {}
  std::optional<ReduceOp> reduce;  // with one, the dtype is a wide one

  std::string_view kind() const override { return "put"; }
  Specs infer(Inputs in) const override { return {{impl(in[2]).layout.packed(), in[2].dtype()}}; }

  Attributes attributes() const override {
    return IndexedOp::attributes() +
           Attributes{{"reduce", reduce ? kernels::name_of(*reduce) : "none"}, {"size", size}};
  }

  Axes axes(Inputs in, Outputs /*out*/) const override {
    const auto [table, index, items] = labels(in[2].shape(), in[1].shape(), in[0].shape(), false);
    return axes_with({items, index, table}, table);
  }

  OpPointer for_piece(const Piece& piece) const override { return in_range_of(*this, piece); }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    const kernels::Buffer before = buffer_of(in[2]), table = buffer_of(out[0]);
    if (before.data != table.data) kernels::copy(stream, before, table);
    const kernels::Indexing job = indexing(table, in[1], buffer_of(in[0]));
    const bool in_order = reduce == ReduceOp::prod && needs_order(table.dtype);
    kernels::dispatch(stream,
                      [&](auto& on) { reduce ? scatter_reduce(on, job, *reduce, in_order) : scatter(on, job); });
  }

  Saves saves(const Needs& /*needs*/) const override {
    return {.inputs = reduce ? 0b111U : 0b10U, .outputs = reduce && reduce != ReduceOp::prod ? 1U : 0U};
  }

  Tensors backward(const Backward& pass) const override {
    return !reduce ? of_overwrite(pass) : reduce == ReduceOp::prod ? of_product(pass) : of_extreme(pass);
  }

 private:
  /// An item that a later one overwrote gets no gradient.
  Tensors of_overwrite(const Backward& pass) const {
    const Along at = along(pass);
    const Tensor& grad = pass.grad();
    const Shape& items = pass.input_port().shape;
    Tensors grads(3);
    if (pass.needs(2)) grads[2] = at.put(grad, expand(zeros({}, {grad.dtype(), grad.device()}), items));
    if (pass.needs(0)) grads[0] = at.gather(grad, items);
    if (pass.needs(0) && items[dim] > 1) {
      Shape lines = at.index.shape();
      lines[dim] = size;
      const Options on{i64, at.index.device()};
      const Tensor places =
          expand(Along::entries(call, items.size(), dim, arange(items[dim], on)).index, at.index.shape());
      const Tensor last = at.put(expand(zeros({}, on), lines), places, ReduceOp::max);
      grads[0] = where(at.gather(last) == places, grads[0], 0);
    }
    return grads;
  }

  /// Ties share the gradient.
  Tensors of_extreme(const Backward& pass) const {
    static const Formula is_it("scatter_reduce", Result::boolean,
                               [](Expr value, Expr extreme) { return logical_or(value == extreme, value != value); });
    const Along at = along(pass);
    const Tensor items = pass.input(0), out = pass.output();
    const Tensor chosen = is_it(items, at.gather(out, items.shape())), stays = is_it(pass.input(2), out);
    const Tensor share = pass.grad() / (at.sum(out.shape(), chosen.to(out.dtype())) + stays);
    return {where(chosen, at.gather(share, items.shape()), 0), {}, where(stays, share, 0)};
  }

  /// The product of an item's fellows is that of those that are not zero, times that of those that are. One such zero
  /// stays in as a factor, since it counts for the second derivative.
  Tensors of_product(const Backward& pass) const {
    const Along at = along(pass);
    const Tensor items = pass.input(0), table = pass.input(2), unit = ones_like(table);
    const auto fellows = [&](const Tensor& x) { return at.gather(at.sum(table.shape(), x), items.shape()) - x; };
    const Tensor is_zero = items == 0, factors = where(is_zero, 1, items), zeros_beside = fellows(is_zero.to(i64));
    const Tensor of_zeros = where(zeros_beside == 1, fellows(where(is_zero, items, 0)), zeros_beside == 0);
    const Tensor of_all = at.gather(pass.grad() * at.put(table, factors, ReduceOp::prod), items.shape());
    return {of_all / factors * of_zeros, {}, pass.grad() * at.put(unit, items, ReduceOp::prod)};
  }
};

}  // namespace

Along Along::entries(const char* call, std::size_t dims, std::size_t dim, const Tensor& index) {
  const Tensor list = checked_index(call, index);
  if (list.dim() > 1) fail(call, "the index has shape ", list.shape(), " and must be 1-D; flatten it, or use gather");
  Shape line(dims, 1);
  line[dim] = list.numel();
  return {call, dim, reshape(list, line)};
}

Shape Along::broadcast_over(const Shape& table) const {
  Shape items = index.shape();
  for (std::size_t d = 0; d < items.size(); ++d) {
    if (d != dim && items[d] == 1) items[d] = table[d];
  }
  return items;
}

Tensor Along::gather(const Tensor& table, const Shape& shape) const {
  Gather op(*this, table.shape()[dim], shape != index.shape());
  op.table = distribution_of(table);
  return apply(std::move(op), {table, index});
}

Tensor Along::sum(const Shape& shape, const Tensor& items) const {
  return apply(Scatter(*this, shape), {items, index});
}

Tensor Along::put(const Tensor& table, const Tensor& items, std::optional<ReduceOp> reduce) const {
  const DType dtype = reduce ? wide(table.dtype()) : table.dtype();
  return apply(Put(*this, table.shape()[dim], reduce), {items.to(dtype), index, table.to(dtype)}).to(table.dtype());
}

void Along::put_(const Tensor& table, const Tensor& items) const {
  check_writable(call, table);
  const auto apart = [&](const Tensor& x) {
    return impl(x).storage == impl(table).storage ? x.clone() : x.to(table.device());
  };
  const OpPointer op = std::make_shared<const Put>(*this, table.shape()[dim], std::nullopt);
  const Tensors inputs{apart(items), apart(index), table};
  apply_into(op, inputs, {&table, 1});
  if (!is_grad_enabled()) return;
  // On the tape, the table is overwritten with the result of the op that makes a copy.
  const Tensor result = table.detach();
  record(op, inputs, {&result, 1});
  if (result.requires_grad()) record_overwrite(table, result);
}

OpPointer scatter_into_target(const Op& op) {
  const Scatter* scatter = op.as<Scatter>();
  if (scatter == nullptr || !scatter->clears) return nullptr;
  const auto adding = std::make_shared<Scatter>(*scatter);
  adding->clears = false;
  return adding;
}

Tensor wrap_indices(const char* call, const Tensor& index, int64_t size) {
  static const Formula wrapped("wrap_indices", Result::promoted, [](Expr at, Expr count) {
    return where(logical_and(at < 0, at >= -count), at + count, at);
  });
  return wrapped(checked_index(call, index), size);
}

Tensor source_for(const char* call, const Tensor& x, const Operand& source) {
  if (source.tensor() == nullptr) {
    check_in_range_of(call, source.number(), x.dtype());
    return full({}, source.number(), {x.dtype(), x.device()});
  }
  const Tensor& given = *source.tensor();
  check_same_device(call, {x, given});
  if (given.dtype() != x.dtype()) {
    fail(call, "the tensor is ", x.dtype(), " and the source ", given.dtype(), "; convert the source with .to(",
         x.dtype(), ')');
  }
  return given;
}

}  // namespace ferry
