// The two common cases that no dim label covers: a convolution in which each sample has its own filters, or its own
// gradient of them, and padding in every dim. Each becomes one op of the same kind with other attributes.
#include <ferry/ops.h>

#include <algorithm>

#include "engine/ops/convolution.h"
#include "engine/ops/internal.h"
#include "engine/transforms/batching.h"

namespace ferry {
namespace {

/// The filters' gradient is itself a convolution: of `x` with the result's gradient `y`, in which images and channels
/// change places, and so do stride and dilation.
Tensor filter_gradient(const char* call, const Tensor& x, const Tensor& y, const Attributes& attributes,
                       int64_t groups) {
  const auto each_dim = [&](std::string_view name) { return attribute_named(attributes, name).as<Shape>(); };
  const Shape stride = each_dim("stride"), padding = each_dim("padding"), dilation = each_dim("dilation");
  const Shape filter = each_dim("size");
  const Tensor grouped = unflatten(x, 1, {groups, x.size(1) / groups});
  Shape sides = filter;
  for (int64_t d = 0; d < std::ssize(sides); ++d) {
    const int64_t room = x.size(2 + d) + 2 * padding[d] - stride[d] * (y.size(2 + d) - 1) - 1;
    sides[d] = std::max(room / dilation[d] + 1, filter[d]);
  }
  // NOLINTNEXTLINE(readability-suspicious-call-argument): they do change places
  const Taps taps = taps_along(dilation, padding, stride, groups);
  Tensor all = convolution(call, flatten(transpose(grouped, 0, 2), 1, 2).contiguous(), transpose(y, 0, 1).contiguous(),
                           taps, sides);
  for (int64_t d = 0; d < std::ssize(sides); ++d) all = narrow(all, 2 + d, 0, filter[d]);
  return transpose(all, 0, 1);
}

/// The samples become groups of channels.
Tensor grouped_convolution(const BatchedCall& call, const Attributes& attributes) {
  const auto sides = [&](std::string_view name) { return attribute_named(attributes, name).as<Shape>(); };
  const int64_t groups = attribute_named(attributes, "groups").as<int64_t>() * call.size;
  const Taps taps = taps_along(sides("stride"), sides("padding"), sides("dilation"), groups);
  const auto images = [&](std::size_t input) { return fold_batch(call.batch_of(input), 1); };
  const auto filters = [&](std::size_t input) { return fold_batch(call.batch_of(input), 0); };
  const std::string& result = attribute_named(attributes, "result").as<std::string>();
  const char* name = "convolution";
  if (result == "output")
    return unfold_batch(convolution(name, images(0), filters(1), taps, sides("size")), 1, call.size);
  if (result == "input")
    return unfold_batch(transposed_convolution(name, images(1), filters(0), taps, sides("size")), 1, call.size);
  return unfold_batch(filter_gradient(name, images(0), images(1), attributes, groups), 0, call.size);
}

Tensor padded_batch(const BatchedCall& call, const Attributes& attributes) {
  const auto each_dim = [&](std::string_view name, int64_t of_batch) {
    return with_batch(of_batch, attribute_named(attributes, name).as<Shape>());
  };
  return embed(call.values[0], each_dim("shape", call.size), each_dim("starts", 0), each_dim("steps", 1),
               attribute_named(attributes, "fill").number());
}

}  // namespace

std::optional<Tensors> batched_by_attributes(const BatchedCall& call) {
  if (call.op->kind() == "convolution") return Tensors{grouped_convolution(call, call.op->attributes())};
  if (call.op->kind() == "pad") return Tensors{padded_batch(call, call.op->attributes())};
  return std::nullopt;
}

}  // namespace ferry
