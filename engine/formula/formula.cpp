#include "engine/formula/formula.h"

#include <ferry/autograd.h>

#include <algorithm>
#include <array>

#include "engine/dispatch/axes.h"
#include "engine/formula/formula_op.h"

namespace ferry {
namespace {

detail::DTypeKind category(DType dtype) { return detail::traits_of(dtype).kind; }

DType default_dtype(Scalar number) { return number.dtype() == f64 ? f32 : number.dtype(); }

/// PyTorch's rule: 0-d tensors, and after them numbers, count only if they are of a higher category.
DType common_dtype(const Arguments& arguments) {
  std::array<std::optional<DType>, 3> tiers;
  for (const Argument& argument : arguments) {
    if (argument.source() != nullptr) continue;
    const Tensor* tensor = argument.tensor();
    const DType dtype = tensor != nullptr ? tensor->dtype() : default_dtype(argument.number());
    std::optional<DType>& tier = tiers[tensor == nullptr ? 2 : tensor->dim() == 0 ? 1 : 0];
    tier = promote_types(tier.value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const std::optional<DType>& tier : tiers) {
    if (tier && (!common || category(*tier) > category(*common))) common = tier;
  }
  return common.value_or(f32);
}

/// A number as a narrow tensor would hold it: `full({1}, 0.1, bf16) == 0.1` must be true.
Scalar rounded_to(DType dtype, Scalar number) {
  const auto value = static_cast<float>(number.real());
  if (dtype == bf16) return scalar::widen(scalar::to_bf16(value));
  if (dtype == f16) return scalar::widen(scalar::to_f16(value));
  if (dtype == DType::f8_e4m3) return scalar::widen(scalar::to_float8<scalar::f8_e4m3>(value));
  if (dtype == DType::f8_e5m2) return scalar::widen(scalar::to_float8<scalar::f8_e5m2>(value));
  return number;
}

/// Whether writing `target` element by element could change what is later read from `source`.
bool overlaps_shifted(const Tensor& source, const Tensor& target) {
  if (impl(source).storage != impl(target).storage) return false;
  const Layout &a = impl(source).layout, &b = impl(target).layout;
  if (a.offset == b.offset && a.same_strides(b)) return false;
  return a.offset < b.offset + b.extent() && b.offset < a.offset + a.extent();
}

/// The multi-tensor update behind `Formula::update_each`. It only runs in place, through `apply_into`.
struct UpdateEach final : Op {
  UpdateEach(const FormulaBody& body, std::vector<Scalar> numbers) : body(body), numbers(std::move(numbers)) {}
  const FormulaBody& body;
  std::vector<Scalar> numbers;

  std::string_view kind() const override { return "update_each"; }
  std::string_view name() const override { return body.name; }

  Attributes attributes() const override {
    Attributes all{{"program", body.hash}};
    for (const Scalar& number : numbers) all.emplace_back("number", number);
    return all;
  }

  OpClass op_class() const override { return OpClass::pointwise; }
  Specs infer(Inputs /*inputs*/) const override { return {}; }
  Tensors backward(const Backward& /*pass*/) const override { return {}; }

  Axes axes(Inputs inputs, Outputs outputs) const override {
    const auto own = [](const Tensor& x) {
      return Axes::labels(x.shape(), x.shape(), [](std::size_t) { return true; });
    };
    Axes axes{.jobs = outputs.size() / body.program.results().size()};
    for (const Tensor& input : inputs) axes.inputs.push_back(own(input));
    for (const Tensor& output : outputs) axes.outputs.push_back(own(output));
    return axes;
  }

  /// As its own formula, each job can start once its arguments are ready. 0-d targets are not worth a kernel each.
  bool lower(Inputs inputs, Outputs outputs) const override {
    if (std::all_of(outputs.begin(), outputs.end(), [](const Tensor& target) { return target.dim() == 0; }))
      return false;
    const std::size_t reads = body.program.inputs() - numbers.size(), writes = body.program.results().size();
    for (std::size_t job = 0; job < outputs.size() / writes; ++job) {
      Arguments arguments;
      for (const Tensor& input : inputs.subspan(job * reads, reads)) arguments.push_back(input);
      for (const Scalar& number : numbers) arguments.push_back(number);
      Call(body, Result::floating, arguments, {})
          .computed_in(outputs[0].dtype())
          .into(outputs.subspan(job * writes, writes));
    }
    return true;
  }

  void run(kernels::Stream& stream, Inputs inputs, Outputs outputs) const override {
    const std::size_t reads = body.program.inputs() - numbers.size(), writes = body.program.results().size();
    const auto flatten = [](kernels::Buffer& buffer, const Tensor& tensor, const Shape& shape) {
      buffer.data = buffer_of(tensor).data;
      buffer.dtype = tensor.dtype();
      buffer.shape = shape;
      buffer.strides.resize(shape.size(), 1);
    };
    // An argument is broadcast only if it is 0-d in every job, since a parameter may itself be 0-d.
    SmallVector<bool, 8> single(reads, true);
    for (std::size_t i = 0; i < inputs.size(); ++i) single[i % reads] = single[i % reads] && inputs[i].dim() == 0;

    std::vector<kernels::Mapping> mappings;
    mappings.reserve(outputs.size() / writes);
    for (std::size_t job = 0; job < outputs.size() / writes; ++job) {
      const Shape line{outputs[job * writes].numel()}, point;
      kernels::Mapping& mapping =
          mappings.emplace_back(kernels::Mapping{&body.program, wide(outputs.front().dtype()), line});
      for (std::size_t i = 0; i < reads; ++i) {
        flatten(mapping.inputs.emplace_back().buffer, inputs[job * reads + i], single[i] ? point : line);
      }
      for (const Scalar& number : numbers) mapping.inputs.push_back(number_source(number));
      for (const Tensor& target : outputs.subspan(job * writes, writes))
        flatten(mapping.outputs.emplace_back(), target, line);
    }
    kernels::dispatch(stream, [&](auto& on) { map_each(on, mappings); });
  }
};

}  // namespace

Argument Argument::generated(kernels::Source::Kind kind, const Shape& shape, std::uint64_t seed, std::uint64_t draw) {
  Argument argument;
  argument.source_ = std::make_shared<const kernels::Source>(
      kernels::Source{.kind = kind, .buffer = kernels::dense_buffer(nullptr, i64, shape), .seed = seed, .draw = draw});
  return argument;
}

Argument Argument::position(const Shape& shape, std::size_t dim) {
  Shape along(shape.size() - dim, 1);
  along[0] = shape[dim];
  return index(along);
}

Argument Argument::narrowed(std::size_t dim, int64_t start, int64_t length) const {
  kernels::Source part = *source_;
  part.first += start * part.buffer.strides[dim];
  part.buffer.shape[dim] = length;
  Argument argument;
  argument.source_ = std::make_shared<const kernels::Source>(std::move(part));
  return argument;
}

ReducedDims::ReducedDims(std::string_view call, const Shape& shape, const Dims& dims, bool keepdim) : kept(shape) {
  SmallVector<bool, 8> reduces(std::max<std::size_t>(shape.size(), 1), dims.list.empty());
  for (const int64_t dim : dims.list) {
    if (std::exchange(reduces[wrap_dim(call, dim, static_cast<int64_t>(shape.size()))], true)) {
      fail(call, "the dims ", dims.list, " name one twice; list each once");
    }
  }
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (reduces[d]) count *= std::exchange(kept[d], 1);
    if (keepdim || !reduces[d]) result.push_back(kept[d]);
  }
}

ReducedDims ReducedDims::down_to(const Shape& shape, const Shape& target) {
  ReducedDims dims;
  dims.result = target;
  dims.kept.resize(shape.size() - target.size(), 1);
  for (const int64_t size : target) dims.kept.push_back(size);
  for (std::size_t d = 0; d < shape.size(); ++d) dims.count *= dims.kept[d] == 1 ? shape[d] : 1;
  return dims;
}

ReducedDims ReducedDims::keeping_dims() const {
  ReducedDims dims = *this;
  dims.result = kept;
  return dims;
}

Call::Call(const FormulaBody& body, Result result, const Arguments& arguments, std::string_view name)
    : op_(std::make_shared<FormulaOp>(body, name.empty() ? body.name : name)) {
  FormulaOp& op = *op_;
  for (const Argument& argument : arguments) {
    if (argument.tensor() != nullptr) tensors_.push_back(*argument.tensor());
  }
  check_same_device(op.label, tensors_);

  DType common = common_dtype(arguments);
  if (result == Result::floating && !is_floating(common)) common = f32;
  op.compute = wide(common);
  as(result == Result::boolean ? boolean : common);

  const auto include = [&](const Shape& shape) {
    if (shape != op.shape) op.shape = broadcast_shapes(op.label, op.shape, shape);
  };
  int next = 0;
  for (const Argument& argument : arguments) {
    if (argument.tensor() != nullptr) {
      include(argument.tensor()->shape());
      op.slots.push_back({next++, {}});
    } else if (argument.source() != nullptr) {
      include(argument.source()->buffer.shape);
      op.slots.push_back({-1, argument});
    } else {
      op.slots.push_back({-1, result == Result::boolean ? rounded_to(common, argument.number()) : argument.number()});
    }
  }
}

Call& Call::as(DType dtype) { return as(SmallVector<DType, 2>(op_->body->program.results().size(), dtype)); }

Call& Call::as(const SmallVector<DType, 2>& dtypes) {
  op_->dtypes = dtypes;
  return *this;
}

Call& Call::computed_in(DType dtype) {
  op_->compute = wide(dtype);
  return *this;
}

Call& Call::laid_out(Layout layout) {
  op_->shape = std::move(layout.shape);
  op_->strides = std::move(layout.strides);
  return *this;
}

Call& Call::on(const Device& device) {
  op_->device = device;
  return *this;
}

Call& Call::reduce(ReduceOp reduce, const ReducedDims& dims, double divisor) {
  op_->reduction = {reduce, dims, divisor};
  return *this;
}

const Shape& Call::shape() const { return op_->shape; }
DType Call::dtype() const { return op_->dtypes.front(); }

Tensors Call::run_all() { return apply_all(op_, tensors_); }

void Call::into(Outputs targets) {
  const Tensor& first = targets.front();
  if (!tensors_.empty()) check_same_device(op_->label, {first, tensors_.front()});
  if (!op_->reduction && op_->shape != first.shape()) {
    if (broadcast_shapes(op_->label, first.shape(), op_->shape) != first.shape()) {
      fail(op_->label, "values of shape ", op_->shape, " do not fit a target of shape ", first.shape(),
           "; they must broadcast to it");
    }
    op_->shape = first.shape();
  }
  const GradMode recording(is_grad_enabled() && is_wrapped(first));  // for a backward outside jvp or vmap
  for (Tensor& tensor : tensors_) {
    const auto disturbs = [&](const Tensor& target) { return overlaps_shifted(tensor, target); };
    if (std::any_of(targets.begin(), targets.end(), disturbs)) tensor = tensor.clone();
  }
  apply_into(op_, tensors_, targets);
}

Formula::Formula(std::string_view name, Result result, std::size_t arguments,
                 const std::function<Exprs(const Exprs&)>& math)
    : result_(result) {
  symbolic::ProgramBuilder builder(static_cast<int>(arguments));
  Exprs inputs;
  for (std::size_t i = 0; i < arguments; ++i) inputs.push_back(builder.input(static_cast<int>(i)));
  body_ = &immortal<FormulaBody>(std::string(name), builder.finish(math(inputs)));
}

const Formula& Formula::identity() {
  static const Formula formula("copy", Result::promoted, [](Expr x) { return x; });
  return formula;
}

void Formula::update_each(const std::vector<Job>& jobs, const std::vector<Scalar>& numbers) const {
  SmallVector<Tensor, 32> inputs, targets;
  for (const Job& job : jobs) {
    for (const Tensor& argument : job.arguments) inputs.push_back(argument);
    for (const Tensor& target : job.targets) targets.push_back(target);
  }
  if (!jobs.empty()) apply_into(std::make_shared<const UpdateEach>(*body_, numbers), inputs, targets);
}

}  // namespace ferry
