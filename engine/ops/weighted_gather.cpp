// One primitive computes any of the table, the weights and the points from the other two. An input's gradient is the
// same primitive solved for that input, to any order.
#include "engine/ops/weighted_gather.h"

#include <ferry/create.h>
#include <ferry/searching.h>

#include "engine/autograd/tape.h"
#include "engine/dispatch/decomposed.h"
#include "engine/formula/formula.h"
#include "engine/ops/gather_scatter.h"
#include "kernels/ops/weighted_gather.h"

namespace ferry {
namespace {

/// Inputs: the two other roles, in order; the index; and the ends, if any.
struct GatherTaps final : Op {
  using Role = kernels::WeightedGather::Role;

  GatherTaps(const char* call, Role result, int64_t entries, DType dtype)
      : call(call), result(result), entries(entries), dtype(dtype) {}
  const char* call;
  Role result;
  int64_t entries;  // of the table
  DType dtype;

  Role role_of(std::size_t input) const { return static_cast<Role>(input + (input >= result ? 1 : 0)); }
  const Tensor& tensor_of(Role role, Inputs in) const { return in[role_of(0) == role ? 0 : 1]; }
  static bool has_ends(Inputs in) { return in.size() > 3; }

  std::string_view kind() const override { return "weighted_gather"; }
  std::string_view name() const override { return call; }
  OpClass op_class() const override { return OpClass::movement; }

  Attributes attributes() const override {
    return {{"result", std::array{"table", "weights", "points"}.at(result)}, {"entries", entries}, {"dtype", dtype}};
  }

  Specs infer(Inputs in) const override {
    if (result == Role::weights) return {{Layout::row_major(in[2].shape()), dtype}};
    const Tensor& dense = tensor_of(result == Role::table ? Role::points : Role::table, in);
    const int64_t channels = dense.size(1), last = result == Role::table ? entries : in.back().size(-1);
    const Shape shape{dense.size(0), channels, last};
    checked_numel(call, shape);
    return {{has_ends(in) ? Layout{shape, {channels * last, 1, channels}} : Layout::row_major(shape), dtype}};
  }

  bool kernel_accepts(Inputs in) const override {
    const Device device = in[0].device();
    if (!device.is_cuda() || device.is_group() || entries == 0) return false;
    if (std::ranges::any_of(in, [](const Tensor& x) { return x.numel() == 0; })) return false;
    if (kernels::is_float8(in[0].dtype()) || kernels::is_float8(in[1].dtype()))
      return refuse_kernel("the kernel takes no 8-bit floats");
    if (result == Role::table && is_deterministic()) return refuse_kernel("the kernel adds in any order");
    return result != Role::weights || !has_ends(in);
  }

  void run(kernels::Stream& stream, Inputs in, Outputs out) const override {
    kernels::WeightedGather job{call, {}, result, buffer_of(in[2])};
    if (has_ends(in)) job.ends = buffer_of(in[3]).as<int64_t>();
    for (const std::size_t input : {0, 1}) job.tensors[role_of(input)] = buffer_of(in[input]);
    job.tensors[result] = buffer_of(out[0]);
    if (result == Role::table) kernels::fill(stream, kernels::Source::of(0), job.tensors[result]);
    kernels::dispatch_cuda(stream, [&](auto& on) { weighted_gather(on, job); });
  }

  /// By way of each tap's own copy of the channels, [batch, channels, taps, points].
  std::optional<Tensors> decompose(Inputs in) const override {
    static const Formula term("weighted_gather", Result::floating, [](Expr a, Expr b) { return chain(a, b); });
    const Tensor& index = in[2];
    const Along taps{call, 2, unsqueeze(flatten(index, 1), 1)};
    // Taps after the last run belong to a spare one.
    const Along runs{call, 2,
                     has_ends(in) ? reshape(run_of_each(in[3], index.size(1)), {1, 1, index.size(1)}) : Tensor()};
    const auto spread = [&](Role role) {
      const Tensor& x = tensor_of(role, in);
      if (role == Role::table) return unflatten(taps.gather(x), 2, {index.size(1), index.size(2)});
      if (role == Role::weights) return unsqueeze(x, 1);
      return has_ends(in) ? unsqueeze(runs.gather(pad(x, {0, 1})), 3) : unsqueeze(x, 2);
    };
    const Tensor factor = spread(role_of(1)), other = spread(role_of(0));
    Call terms = result == Role::table ? term.bind({other, factor}, call) : term.bind({factor, other}, call);
    const Shape shape = terms.shape();
    if (result == Role::table) return Tensors{taps.sum({shape[0], shape[1], entries}, flatten(terms.run(), 2))};
    if (result == Role::weights || !has_ends(in))
      return Tensors{terms.as(dtype).sum(ReducedDims(call, shape, result == Role::weights ? 1 : 2, false)).run()};
    const int64_t count = in[3].numel();
    return Tensors{narrow(runs.sum({shape[0], shape[1], count + 1}, squeeze(terms.run(), 3)), 2, 0, count).to(dtype)};
  }

  Saves saves(const Needs& needs) const override {
    return {.inputs = 0b1100U | (needs[0] ? 0b10U : 0U) | (needs[1] ? 0b01U : 0U)};
  }

  Tensors backward(const Backward& pass) const override {
    Tensors grads(pass.input_count());
    for (const std::size_t input : {0, 1}) {
      if (!pass.needs(input)) continue;
      const DType own = pass.input_port(input).dtype;
      const auto map = std::make_shared<const GatherTaps>(call, role_of(input), entries, wide(own));
      Tensors in{pass.grad(), pass.input(1 - input)};
      if (map->role_of(0) != result) std::swap(in[0], in[1]);
      for (std::size_t i = 2; i < grads.size(); ++i) in.push_back(pass.input(i));
      grads[input] = apply_all(map, in)[0].to(own);
    }
    return grads;
  }

 private:
  static Tensor run_of_each(const Tensor& ends, int64_t taps) {
    return searchsorted(ends, arange(taps, {i64, ends.device()}), {.right = true});
  }
};

}  // namespace

Tensor WeightedTaps::sum(const Tensor& table, DType dtype) const {
  Tensors in{table, weights, index};
  if (ends.defined()) in.push_back(ends.contiguous());
  return apply_all(std::make_shared<const GatherTaps>(call, GatherTaps::Role::points, table.size(2), dtype), in)[0];
}

}  // namespace ferry
