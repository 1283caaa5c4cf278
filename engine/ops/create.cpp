#include <ferry/create.h>

#include <algorithm>
#include <cmath>

#include "engine/ops/creation.h"
#include "engine/sharded.h"
#include "engine/trace.h"

namespace ferry {
namespace {

Tensor uploaded(const Blueprint& blueprint, const void* data, DType dtype) {
  const Scoped now(Trace::active(), nullptr);
  const Shape& shape = blueprint.layout.shape;
  if (data == nullptr && kernels::numel(shape) > 0)
    fail(blueprint.call, "the data is null; pass the values of shape ", shape);
  const bool in_place = blueprint.device.is_cpu() && !blueprint.device.is_group();
  const Tensor host = allocate(blueprint.layout, blueprint.dtype, in_place ? blueprint.device : cpu());
  kernels::copy(backend_of(cpu()).compute(), kernels::dense_buffer(const_cast<void*>(data), dtype, shape),
                buffer_of(host));
  return host.to(blueprint.device);
}

/// A traced step gets a copy, so that every replay starts from the same values.
Tensor copy_from_host(const Blueprint& blueprint, const void* data, DType dtype) {
  const Tensor values = uploaded(blueprint, data, dtype);
  return blueprint.finish(Trace::active() != nullptr ? values.clone() : values);
}

const Formula& progression() {
  static const Formula formula("arange", Result::promoted,
                               [](Expr index, Expr start, Expr step) { return start + index * step; });
  return formula;
}

}  // namespace

Blueprint::Blueprint(const char* call, const Shape& shape, const Options& options, DType default_dtype)
    : call(call),
      dtype(options.dtype.value_or(default_dtype)),
      device(options.device.value_or(cpu())),
      requires_grad(options.requires_grad) {
  checked_numel(call, shape);
  layout = Layout::row_major(shape);
  if (requires_grad && !is_floating(dtype)) {
    fail(call, "a tensor of ", dtype, " cannot require a gradient; use a floating dtype such as f32");
  }
}

Blueprint::Blueprint(const char* call, const Tensor& model, const Options& options)
    : Blueprint(call, model.shape(), options, model.dtype()) {
  layout = impl(model).layout.packed();
  device = options.device.value_or(model.device());
  if (device.is_group() && device == model.device() && distribution_of(model).is_split()) this->model = model;
}

Tensor Blueprint::make(const Formula& formula, const Arguments& arguments, DType compute) const {
  Call values = formula.bind(arguments, call);
  values.computed_in(compute).as(dtype).laid_out(layout).on(device);
  if (!model.defined()) return finish(values.run());
  const Tensor made = allocate(layout, dtype, device, distribution_of(model));
  values.into({made});
  return finish(made);
}

Tensor from_host(const void* data, DType dtype, const Shape& shape, const Options& options) {
  return copy_from_host(Blueprint("from_host", shape, options, dtype), data, dtype);
}

Tensor detail::from_values(const void* data, std::size_t count, DType dtype, const Shape& shape,
                           const Options& options) {
  const Blueprint blueprint("tensor", shape, options, is_floating(dtype) ? f32 : dtype);
  if (static_cast<std::size_t>(kernels::numel(shape)) != count) {
    fail("tensor", count, " values were given for shape ", shape, "; give ", kernels::numel(shape),
         ", or change the shape");
  }
  return copy_from_host(blueprint, data, dtype);
}

Tensor tensor(std::initializer_list<Scalar> values, const Shape& shape, const Options& options) {
  const auto as = [&]<class T>(T (Scalar::*get)() const) {
    std::vector<T> held(values.size());
    std::transform(values.begin(), values.end(), held.begin(), std::mem_fn(get));
    return tensor(held, shape, options);
  };
  const DType dtype = options.dtype.value_or(f32);
  return is_floating(dtype) || dtype == boolean ? as(&Scalar::real) : as(&Scalar::whole);
}

Tensor tensor(std::initializer_list<Scalar> values) { return tensor(values, {static_cast<int64_t>(values.size())}); }

Tensor empty(const Shape& shape, const Options& options) {
  const Blueprint blueprint("empty", shape, options);
  return blueprint.finish(allocate(blueprint.layout, blueprint.dtype, blueprint.device));
}

Tensor full(const Shape& shape, Scalar value, const Options& options) {
  return Blueprint("full", shape, options).make(Formula::identity(), {value});
}

Tensor zeros(const Shape& shape, const Options& options) {
  return Blueprint("zeros", shape, options).make(Formula::identity(), {0});
}
Tensor ones(const Shape& shape, const Options& options) {
  return Blueprint("ones", shape, options).make(Formula::identity(), {1});
}

Tensor full_like(const Tensor& model, Scalar value, const Options& options) {
  return Blueprint("full_like", model, options).make(Formula::identity(), {value});
}

Tensor zeros_like(const Tensor& model, const Options& options) { return full_like(model, 0, options); }
Tensor ones_like(const Tensor& model, const Options& options) { return full_like(model, 1, options); }

Tensor arange(Scalar stop, const Options& options) { return arange(0, stop, 1, options); }

Tensor arange(Scalar start, Scalar stop, Scalar step, const Options& options) {
  const bool whole = start.dtype() != f64 && stop.dtype() != f64 && step.dtype() != f64;
  // A long double holds any i64, and the difference of two.
  const auto exact = [whole](Scalar number) {
    return whole ? static_cast<long double>(number.whole()) : number.real();
  };
  const long double steps =
      whole ? (exact(stop) - exact(start)) / exact(step) : (stop.real() - start.real()) / step.real();
  if (!(steps >= 0 && steps < 0x1p60L)) {
    fail("arange", "steps of ", exact(step), " do not lead from ", exact(start), " to ", exact(stop),
         "; use finite bounds and a step with the sign of stop - start");
  }
  const Shape shape{static_cast<int64_t>(std::ceil(steps))};
  return Blueprint("arange", shape, options, whole ? i64 : f32)
      .make(progression(), {Argument::index(shape), start, step}, whole ? i64 : f64);
}

Tensor linspace(double start, double stop, int64_t count, const Options& options) {
  static const Formula formula("linspace", Result::floating, [](Expr index, Expr first, Expr last, Expr gaps) {
    return where(index == gaps, last, first + index * (last - first) / gaps);
  });
  const Blueprint blueprint("linspace", Shape{count}, options);
  return blueprint.make(formula, {Argument::index({count}), start, stop, std::max<int64_t>(count - 1, 1)}, f64);
}

Tensor eye(int64_t size, const Options& options) {
  static const Formula formula("eye", Result::promoted, [](Expr row, Expr column) { return row == column; });
  const Shape shape{size, size};
  return Blueprint("eye", shape, options)
      .make(formula, {Argument::position(shape, 0), Argument::position(shape, 1)}, i64);
}

}  // namespace ferry
