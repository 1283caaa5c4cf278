#include "tests/ops/table.h"

namespace ferry::testing {
namespace {

using Run = std::function<List(const List&)>;

Row unary(const std::string& name, const Run& run, const std::string& torch, double low = -2, double high = 2) {
  return {name,
          run,
          torch,
          {{real({2, 4}, low, high)}, {real({}, low, high)}},
          {{given({6}, {0, 1, -1, kInf, -kInf, kNan})}, {real({0, 3})}}};
}

/// Whole shapes, a broadcast each way, and a 0-d side.
Row binary(const std::string& name, const Run& run, const std::string& torch, double low = -2, double high = 2) {
  const auto input = [&](const Shape& shape) { return real(shape, low, high); };
  return {name,
          run,
          torch,
          {{input({2, 4}), input({2, 4})}, {input({2, 1, 3}), input({2, 1})}, {input({}), input({3})}},
          {{given({5}, {1, 0, 2, kInf, kNan}), given({5}, {1, 3, 0, 1, 1})}, {input({0, 2}), input({2})}},
          true};
}

Row with_integers(Row row) {
  row.integers = true;
  return row;
}

/// Changes a copy of the first input in place.
Run in_place(const std::function<void(const Tensor&, const Tensor&)>& change) {
  return [change](const List& x) {
    const Tensor target = x[0].clone();
    change(target, x[1]);
    return List{target};
  };
}

#define UNARY(name, ...) unary(#name, OP(name(x[0])), "torch." #name "(a)" __VA_OPT__(, ) __VA_ARGS__)
#define BINARY(name, ...) binary(#name, OP(name(x[0], x[1])), "torch." #name "(a, b)" __VA_OPT__(, ) __VA_ARGS__)

const AddRows kPointwiseRows({
    BINARY(add),
    BINARY(sub),
    BINARY(mul),
    BINARY(div, 0.5, 3),
    binary("floor_divide", OP(floor_divide(x[0], x[1])), "torch.div(a, b, rounding_mode='floor')", 0.5, 3),
    BINARY(remainder, 0.5, 3),
    BINARY(pow, 0.5, 2),
    BINARY(atan2),
    BINARY(maximum),
    BINARY(minimum),
    BINARY(eq),
    BINARY(ne),
    BINARY(lt),
    BINARY(le),
    BINARY(gt),
    BINARY(ge),
    BINARY(logical_and),
    BINARY(logical_or),
    with_integers(UNARY(neg)),
    with_integers(UNARY(abs)),
    with_integers(UNARY(sign)),
    with_integers(UNARY(floor)),
    UNARY(ceil),
    UNARY(round),
    UNARY(trunc),
    with_integers(UNARY(square)),
    with_integers(UNARY(sqrt, 0.5, 3)),
    UNARY(rsqrt, 0.5, 3),
    UNARY(reciprocal, 0.5, 3),
    UNARY(exp),
    UNARY(exp2),
    UNARY(expm1),
    UNARY(log, 0.5, 3),
    UNARY(log2, 0.5, 3),
    UNARY(log10, 0.5, 3),
    UNARY(log1p, -0.5, 3),
    UNARY(sin),
    UNARY(cos),
    UNARY(tan, -1, 1),
    UNARY(asin, -0.8, 0.8),
    UNARY(acos, -0.8, 0.8),
    UNARY(atan),
    UNARY(sinh),
    UNARY(cosh),
    UNARY(tanh),
    UNARY(erf),
    UNARY(sigmoid),
    with_integers(UNARY(relu)),
    with_integers(UNARY(logical_not)),
    UNARY(isnan),
    with_integers(UNARY(isinf)),
    with_integers(UNARY(isfinite)),
    unary("silu", OP(silu(x[0])), "F.silu(a)"),
    unary("logsigmoid", OP(logsigmoid(x[0])), "F.logsigmoid(a)"),
    unary("leaky_relu", OP(leaky_relu(x[0], 0.2)), "F.leaky_relu(a, 0.2)"),
    unary("elu", OP(elu(x[0], 1.5)), "F.elu(a, 1.5)"),
    unary("gelu", OP(gelu(x[0])), "F.gelu(a)"),
    unary("gelu by tanh", OP(gelu(x[0], Approximate::tanh)), "F.gelu(a, approximate='tanh')"),
    unary("softplus", OP(softplus(x[0], 2, 3)), "F.softplus(a, 2, 3)"),
    with_integers(unary("add with numbers", OP(2 - x[0] * 3 + 0.5), "2 - a * 3 + 0.5")),
    unary("pow with numbers", OP(pow(x[0], 2), pow(x[0], 3), pow(x[0], 0.5), pow(x[0], -1.5), pow(2, x[0])),
          "(a ** 2, a ** 3, a ** 0.5, a ** -1.5, 2 ** a)", 0.5, 2),
    with_integers(unary("clamp", OP(clamp(x[0], -1, 1), clamp(x[0], 0), clamp(x[0], std::nullopt, 0)),
                        "(a.clamp(-1, 1), a.clamp(min=0), a.clamp(max=0))")),
    {"clamp by tensors",
     OP(clamp(x[0], x[1], x[2])),
     "a.clamp(b, c)",
     {{real({2, 4}), real({4}, -1, 0), real({2, 1}, 0, 1)}}},
    {"lerp", OP(lerp(x[0], x[1], x[2])), "torch.lerp(a, b, c)", {{real({2, 4}), real({4}), real({2, 4}, 0, 1)}}},
    {"where",
     OP(where(x[0], x[1], x[2]), where(x[0], 3, x[1])),
     "(torch.where(a, b, c), torch.where(a, 3, b))",
     {{mask({2, 4}), real({2, 4}), real({4})}, {mask({3, 1}), real({}), real({2})}},
     {},
     true},
    {"masked_fill", OP(masked_fill(x[0], x[1], 7)), "a.masked_fill(b, 7)", {{real({2, 4}), mask({4})}}, {}, true},
    {"dropout", OP(dropout(x[0], 0.25), dropout(x[0], 0.5, false), dropout(x[0], 1)), "", {{real({3, 4})}}},
    {"to a dtype",
     OP(x[0].to(f64), x[0].to(i64), x[0].to(boolean)),
     "(a.double(), a.long(), a.bool())",
     {{real({2, 4})}},
     {},
     true},
    {"to a device",
     OP(x[0].to(cpu(1)), transpose(x[0], 0, 1).to(cpu(2)).to(x[0].device())),
     "(a, a.t())",
     {{real({2, 4})}},
     {{real({0, 2})}},
     true},
    {"to channels-last", OP(x[0].to(channels_last)), "a", {{real({2, 2, 1, 3})}}},
    {"clone",
     OP(x[0].clone(), transpose(x[0], 0, 1).contiguous()),
     "(a.clone(), a.t().contiguous())",
     {{real({2, 4})}},
     {{real({70, 130})}},
     true},
    {"copy_",
     in_place([](const Tensor& a, const Tensor& b) { a.copy_(b); }),
     "a.clone().copy_(b)",
     {{real({2, 4}), real({4})}},
     {},
     true},
    {"copy_ into a slice",
     in_place([](const Tensor& a, const Tensor& b) { slice(a, 1, 1, 4, 2) = b; }),
     "a.slice_scatter(b.expand(2, 2), 1, 1, 4, 2)",
     {{real({2, 4}), real({2, 2})}, {real({2, 4}), real({})}},
     {},
     true},
    {"+= and -=",
     in_place([](const Tensor& a, const Tensor& b) { (a += b) -= b * b; }),
     "a + b - b * b",
     {{real({2, 4}), real({4})}},
     {},
     true},
    {"*= and /=",
     in_place([](const Tensor& a, const Tensor& b) { (a *= a) /= b; }),
     "a * a / b",
     {{real({2, 4}), positive({4})}}},
    {"zeros_like", OP(zeros_like(x[0])), "torch.zeros_like(a)", {{real({2, 4})}}, {}, true},
    {"ones_like", OP(ones_like(x[0])), "torch.ones_like(a)", {{real({2, 4})}}, {}, true},
    {"full_like", OP(full_like(x[0], 3)), "torch.full_like(a, 3)", {{real({2, 4})}}, {}, true},
    {"rand_like", OP(rand_like(x[0])), "", {{real({2, 4})}}},
    {"randn_like", OP(randn_like(x[0])), "", {{real({2, 4})}}},
});

}  // namespace
}  // namespace ferry::testing
