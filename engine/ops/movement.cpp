// Ops that copy elements to new positions: cat, stack, pad, flip, repeat, tril and triu.
#include <algorithm>
#include <utility>

#include "engine/autograd/tape.h"
#include "engine/dispatch/axes.h"
#include "engine/formula/formula_op.h"
#include "engine/ops/creation.h"
#include "engine/ops/gather_scatter.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

struct Movement : Op {
  OpClass op_class() const override { return OpClass::movement; }

  /// The sharding rule: the op can be split along the dims in which no element moves.
  static Axes keeping(Inputs in, Outputs out, bool linear, const std::function<bool(std::size_t)>& stays) {
    Axes axes = Axes::aligned(out[0].shape(), in, out, stays);
    axes.linear = linear;
    axes.strided = true;
    return axes;
  }
};

/// A dense layout of `shape` with its dims in the memory order of `model`.
Layout ordered_like(const Tensor& model, const Shape& shape) {
  if (model.is_contiguous()) return Layout::row_major(shape);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (model.shape()[d] == 1 && shape[d] != 1) return Layout::row_major(shape);  // its stride gives no order
  }
  return Layout{shape, model.strides()}.packed();
}

struct Cat final : Movement {
  explicit Cat(std::size_t dim) : dim(dim) {}
  std::size_t dim;

  std::string_view kind() const override { return "cat"; }
  Attributes attributes() const override { return {{"dim", dim}}; }

  Axes axes(Inputs in, Outputs out) const override {
    return keeping(in, out, true, [&](std::size_t d) { return d != dim; });
  }

  Specs infer(Inputs in) const override {
    Shape shape = in[0].shape();
    DType dtype = in[0].dtype();
    for (std::size_t i = 1; i < in.size(); ++i) {
      Shape other = in[i].shape();
      if (other.size() == shape.size()) other[dim] = shape[dim] += other[dim];
      if (other != shape) {
        fail("cat", "tensor 0 has shape ", in[0].shape(), " and tensor ", i, ' ', in[i].shape(),
             "; they must agree in every dim but ", dim);
      }
      checked_numel("cat", shape);  // at each step, so that the sum cannot overflow
      dtype = promote_types(dtype, in[i].dtype());
    }
    return {{ordered_like(in[0], shape), dtype}};
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    const kernels::Buffer whole = buffer_of(out[0]);
    int64_t start = 0;
    for (const Tensor& piece : in) {
      kernels::copy(stream, buffer_of(piece), whole.slice(dim, start, piece.shape()[dim]));
      start += piece.shape()[dim];
    }
  }

  bool lower(Inputs in, Outputs out) const override {
    int64_t start = 0;
    for (const Tensor& piece : in) {
      const int64_t length = piece.shape()[dim];
      narrow(out[0], static_cast<int64_t>(dim), std::exchange(start, start + length), length).copy_(piece);
    }
    return true;
  }

  Tensors backward(const Backward& pass) const override {
    Shape sizes;
    for (std::size_t i = 0; i < pass.input_count(); ++i) sizes.push_back(pass.input_port(i).shape[dim]);
    return split(pass.grad(), sizes, static_cast<int64_t>(dim));
  }
};

struct Embed final : Movement {
  Embed(Shape shape, Shape starts, Shape steps, Scalar fill)
      : shape(std::move(shape)), starts(std::move(starts)), steps(std::move(steps)), fill(fill) {}
  Shape shape, starts, steps;
  Scalar fill;

  std::string_view kind() const override { return "pad"; }
  Attributes attributes() const override {
    return {{"shape", shape}, {"starts", starts}, {"steps", steps}, {"fill", fill}};
  }
  Specs infer(Inputs in) const override { return {{ordered_like(in[0], shape), in[0].dtype()}}; }

  Axes axes(Inputs in, Outputs out) const override {
    return keeping(in, out, fill.real() == 0, [&](std::size_t d) { return in[0].shape()[d] == shape[d]; });
  }

  OpPointer for_piece(const Piece& piece) const override {
    return std::make_shared<const Embed>(piece.outputs[0].shape(), starts, steps, fill);
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    kernels::Buffer window = buffer_of(out[0]);
    kernels::fill(stream, number_source(fill), window);
    for (std::size_t d = 0; d < shape.size(); ++d) window = window.slice(d, starts[d], in[0].shape()[d], steps[d]);
    kernels::copy(stream, buffer_of(in[0]), window);
  }

  bool lower(Inputs in, Outputs out) const override {
    inner_part(out[0].fill_(fill), in[0].shape()).copy_(in[0]);
    return true;
  }

  Tensors backward(const Backward& pass) const override { return {inner_part(pass.grad(), pass.input_port().shape)}; }

 private:
  Tensor inner_part(Tensor whole, const Shape& inner) const {
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (inner[d] == shape[d]) continue;
      whole = slice(whole, static_cast<int64_t>(d), starts[d], starts[d] + inner[d] * steps[d], steps[d]);
    }
    return whole;
  }
};

struct Flip final : Movement {
  explicit Flip(Shape dims) : dims(std::move(dims)) {}
  Shape dims;

  std::string_view kind() const override { return "flip"; }
  Attributes attributes() const override { return {{"dims", dims}}; }
  Specs infer(Inputs in) const override { return {{impl(in[0]).layout.packed(), in[0].dtype()}}; }

  Axes axes(Inputs in, Outputs out) const override {
    const auto stays = [&](std::size_t d) {
      return std::count(dims.begin(), dims.end(), static_cast<int64_t>(d)) == 0;
    };
    return keeping(in, out, true, stays);
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    kernels::Buffer from = buffer_of(in[0]);
    for (const int64_t dim : dims) from = from.slice(dim, from.shape[dim] - 1, from.shape[dim], -1);
    kernels::copy(stream, from, buffer_of(out[0]));
  }

  Tensors backward(const Backward& pass) const override { return {apply(*this, {pass.grad()})}; }
};

/// Keeps the elements with column - row <= `diagonal`, or >= if `sign` is -1.
Tensor triangle(const char* call, const Tensor& x, int64_t diagonal, int sign) {
  static const Formula inside("triangle", Result::boolean, [](Expr row, Expr column, Expr side, Expr limit) {
    return side * (column - row) <= side * limit;
  });
  check_defined(call, x);
  if (x.dim() < 2) fail(call, "the tensor has shape ", x.shape(), " and needs at least 2 dims; add one with unsqueeze");
  const Shape plane{x.size(-2), x.size(-1)};
  const int64_t limit = std::clamp(diagonal, -plane[0], plane[1]);
  return where(
      inside.with(Argument::position(plane, 0), Argument::position(plane, 1), sign, limit).on(x.device()).run(), x,
      false);
}

void check_list(const char* call, const std::vector<Tensor>& tensors) {
  if (tensors.empty()) fail(call, "the list is empty; pass at least one tensor");
  check_same_device(call, tensors);
}

/// Checks the widths of `pad`, and gives the shape of its result.
Shape padded_shape(const Tensor& x, const Shape& widths) {
  check_defined("pad", x);
  if (widths.size() % 2 != 0 || widths.size() > 2 * x.shape().size()) {
    fail("pad", "the widths ", widths, " do not suit shape ", x.shape(),
         "; give a (before, after) pair for each of its last dims");
  }
  Shape shape = x.shape();
  for (std::size_t pair = 0; pair < widths.size(); pair += 2) {
    const std::size_t d = shape.size() - 1 - pair / 2;
    const int64_t before = widths[pair], after = widths[pair + 1], size = shape[d];
    if (std::min(before, after) < -size || std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0) < -size) {
      fail("pad", "the widths ", widths, " crop more than dim ", d, " of shape ", x.shape(), " holds; crop less");
    }
    checked_numel("pad", {std::max<int64_t>({before, after, 0})});
    shape[d] += before + after;
  }
  checked_numel("pad", shape);
  return shape;
}

/// `x` without the entries that negative widths take from `dim`.
Tensor cropped(const Tensor& x, int64_t dim, int64_t before, int64_t after) {
  if (before >= 0 && after >= 0) return x;
  return slice(x, dim, std::max<int64_t>(-before, 0), x.size(dim) + std::min<int64_t>(after, 0));
}

/// Checks that `dim` of `x` has the entries that `mode` puts beside it.
void check_border(const Tensor& x, int64_t dim, int64_t width, PadMode mode) {
  const int64_t needed = mode == PadMode::reflect ? width + 1 : mode == PadMode::circular ? width : 1;
  if (width > 0 && x.size(dim) < needed) {
    fail("pad", "a width of ", width, " in this mode takes ", needed, " entries, and dim ", dim, " of shape ",
         x.shape(), " has ", x.size(dim), "; pad less, or with a constant");
  }
}

/// Appends a dim to a row-major index `outer`: the entry of `size` that `mode` puts at each position.
const Formula& padding_index(PadMode mode) {
  const auto with = [](Expr (*entry)(Expr at, Expr size)) {
    return Formula("pad", Result::promoted, [=](Expr outer, Expr position, Expr before, Expr size) {
      return outer * size + entry(position - before, size);
    });
  };
  static const Formula reflect = with([](Expr at, Expr size) { return size - 1 - abs(size - 1 - abs(at)); });
  static const Formula replicate = with([](Expr at, Expr size) { return minimum(maximum(at, 0), size - 1); });
  static const Formula circular = with([](Expr at, Expr size) { return remainder(at, size); });
  return mode == PadMode::reflect ? reflect : mode == PadMode::circular ? circular : replicate;
}

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, int64_t dim) {
  check_list("cat", tensors);
  // As in PyTorch, a tensor of shape [0] joins any others, so that a loop can start from one.
  const auto is_blank = [](const Tensor& x) { return x.dim() == 1 && x.numel() == 0; };
  const auto model = std::find_if_not(tensors.begin(), tensors.end(), is_blank);
  if (model != tensors.end() && model->dim() > 1 && std::any_of(tensors.begin(), tensors.end(), is_blank)) {
    Shape none = model->shape();
    none[wrap_dim("cat", dim, model->dim())] = 0;
    std::vector<Tensor> shaped = tensors;
    for (Tensor& x : shaped) x = is_blank(x) ? reshape(x, none) : x;
    return cat(shaped, dim);
  }
  if (tensors[0].dim() == 0) fail("cat", "the tensors are 0-d and have no dim to join along; use stack");
  return apply_all(std::make_shared<const Cat>(wrap_dim("cat", dim, tensors[0].dim())), tensors)[0];
}

Tensor stack(const std::vector<Tensor>& tensors, int64_t dim) {
  check_list("stack", tensors);
  const auto at = static_cast<int64_t>(wrap_dim("stack", dim, tensors[0].dim() + 1));
  std::vector<Tensor> layers;
  for (const Tensor& tensor : tensors) {
    if (tensor.shape() != tensors[0].shape()) {
      fail("stack", "tensor 0 has shape ", tensors[0].shape(), " and tensor ", layers.size(), ' ', tensor.shape(),
           "; they must be equal, so pad them or use cat");
    }
    layers.push_back(unsqueeze(tensor, at));
  }
  return cat(layers, at);
}

Tensor embed(const Tensor& x, const Shape& shape, const Shape& starts, const Shape& steps, Scalar fill) {
  return apply(Embed(shape, starts, steps, fill), {x});
}

Tensor pad(const Tensor& x, const Shape& widths, Scalar value) {
  const Shape shape = padded_shape(x, widths);
  check_in_range_of("pad", value, x.dtype());
  Tensor kept = x;
  Shape starts(shape.size(), 0);
  for (int64_t pair = 0, dim = x.dim() - 1; pair < std::ssize(widths); pair += 2, --dim) {
    kept = cropped(kept, dim, widths[pair], widths[pair + 1]);
    starts[dim] = std::max<int64_t>(widths[pair], 0);
  }
  return embed(kept, shape, starts, Shape(shape.size(), 1), value);
}

// The padded dims are merged into one, and gathered from in one pass.
Tensor op_overloads::pad(const Tensor& x, const Shape& widths, PadMode mode) {
  if (mode == PadMode::constant || widths.empty()) return pad(x, widths, Scalar(0));
  const Shape shape = padded_shape(x, widths);
  const auto widths_of = [&](int64_t dim) {
    return std::pair(widths[2 * (x.dim() - 1 - dim)], widths[2 * (x.dim() - dim) - 1]);
  };
  int64_t first = x.dim() - std::ssize(widths) / 2;
  while (first < x.dim() - 1 && widths_of(first) == std::pair<int64_t, int64_t>()) ++first;
  Tensor source = x, index;
  for (int64_t dim = first; dim < x.dim(); ++dim) {
    auto [before, after] = widths_of(dim);
    if (mode == PadMode::circular) {  // as in PyTorch, only its border is taken from what the cropping leaves
      source = cropped(source, dim, before, after);
      before = std::max<int64_t>(before, 0);
    }
    check_border(source, dim, std::max(before, after), mode);
    const Tensor outer = index.defined() ? unsqueeze(index, -1) : Tensor();
    index = padding_index(mode)
                .with(outer.defined() ? Operand(outer) : Operand(0), Argument::index({shape[dim]}), before,
                      source.size(dim))
                .on(x.device())
                .run();
  }
  // Channels that are innermost in memory stay so.
  const bool channels_inside = first >= 2 && x.strides()[1] == 1 && !x.is_contiguous();
  const Tensor lines = flatten(source, first), table = channels_inside ? move_dim(lines, 1, first) : lines;
  const Tensor items =
      Along::entries("pad", first + 1, channels_inside ? first - 1 : first, flatten(index)).gather(table);
  return unflatten(channels_inside ? move_dim(items, first, 1) : items, first, index.shape());
}

Tensor flip(const Tensor& x, const Dims& dims) {
  check_defined("flip", x);
  const ReducedDims named("flip", x.shape(), dims, true);
  Shape reversed;
  for (std::size_t d = 0; d < named.kept.size(); ++d) {
    if (named.kept[d] != x.shape()[d]) reversed.push_back(static_cast<int64_t>(d));
  }
  return apply(Flip(reversed), {x});
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  check_defined("repeat", x);
  if (repeats.size() < x.shape().size()) {
    fail("repeat", "the counts ", repeats, " are too few for shape ", x.shape(), "; give one for each dim");
  }
  Shape spaced, tiled, result;
  for (std::size_t d = 0, missing = repeats.size() - x.shape().size(); d < repeats.size(); ++d) {
    const int64_t size = d < missing ? 1 : x.shape()[d - missing];
    for (const int64_t part : {int64_t{1}, size}) spaced.push_back(part);
    for (const int64_t part : {repeats[d], size}) tiled.push_back(part);
    result.push_back(checked_numel("repeat", {repeats[d], size}));
  }
  checked_numel("repeat", tiled);
  return reshape(Formula::identity().bind({reshape(x, spaced)}, "repeat").laid_out(Layout::row_major(tiled)).run(),
                 result);
}

Tensor tril(const Tensor& x, int64_t diagonal) { return triangle("tril", x, diagonal, 1); }
Tensor triu(const Tensor& x, int64_t diagonal) { return triangle("triu", x, diagonal, -1); }

}  // namespace ferry
