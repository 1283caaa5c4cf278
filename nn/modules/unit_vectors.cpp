// normalize and cosine_similarity.
#include <ferry/norms.h>

#include "engine/formula/formula.h"
#include "engine/ops/internal.h"

namespace ferry {
namespace {

/// They are found in the wide dtype, since a half type holds neither the usual `eps` nor a long vector's norm.
Call unit_vectors(const char* call, const Tensor& x, double p, int64_t dim, double eps) {
  static const Formula scaled("normalize", Result::floating,
                              [](Expr v, Expr length, Expr least) { return v / where(length < least, least, length); });
  check_floating(call, x);
  wrap_dim(call, dim, x.dim());
  if (!(eps >= 0)) fail(call, "eps is ", eps, "; it is the least norm to divide by, so use a small positive number");
  // The two terms of the gradient nearly cancel, so they are added before they are rounded.
  const Tensor values = is_grad_enabled() && x.requires_grad() ? x.to(wide(x.dtype())) : x;
  const Tensor lengths = norm_in(wide(x.dtype()), values, p, dim, true);
  return scaled.bind({values, lengths, eps}, call);
}

}  // namespace

Tensor normalize(const Tensor& x, double p, int64_t dim, double eps) {
  return unit_vectors("normalize", x, p, dim, eps).as(autocast_dtype() ? wide(x.dtype()) : x.dtype()).run();
}

Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, int64_t dim, double eps) {
  static const Formula product("cosine_similarity", Result::floating, [](Expr a, Expr b) { return a * b; });
  const char* call = "cosine_similarity";
  check_same_device(call, {x1, x2});
  const Shape shape = broadcast_shapes(call, x1.shape(), x2.shape());
  const ReducedDims along(call, shape, dim, false);
  const int64_t from_end =
      shape.empty() ? -1 : static_cast<int64_t>(wrap_dim(call, dim, std::ssize(shape))) - std::ssize(shape);
  // Only `dim` is broadcast before the norms are taken, so that comparing all pairs copies neither side.
  const auto units = [&](const Tensor& x) {
    Shape own = x.shape();
    while (own.size() < shape.size()) own.insert(own.begin(), 1);
    if (!own.empty()) own.end()[from_end] = along.count;
    return unit_vectors(call, expand(x, own), 2, from_end, eps).as(wide(x.dtype())).run();
  };
  const DType dtype = promote_types(x1.dtype(), x2.dtype());
  const Tensor a = units(x1), b = units(x2);
  return product.with(a, b).as(autocast_dtype() ? wide(dtype) : dtype).sum(along).run();
}

}  // namespace ferry
