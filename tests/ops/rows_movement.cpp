#include "tests/ops/table.h"

namespace ferry::testing {
namespace {

Row moving(const std::string& name, const std::function<List(const List&)>& run, const std::string& torch) {
  return {name, run, torch, {{real({2, 3, 2})}}, {}, true};
}

const AddRows kMovementRows({
    moving("reshape",
           OP(reshape(x[0], {-1, 4}), reshape(transpose(x[0], 0, 1), {3, 4}), reshape(slice(x[0], 2, 1), {6})),
           "(a.reshape(-1, 4), a.transpose(0, 1).reshape(3, 4), a[:, :, 1:].reshape(6))"),
    moving("flatten", OP(flatten(x[0]), flatten(x[0], 1)), "(a.flatten(), a.flatten(1))"),
    moving("unflatten", OP(unflatten(x[0], 1, {-1, 3})), "a.unflatten(1, (-1, 3))"),
    moving("unsqueeze", OP(unsqueeze(x[0], 1), unsqueeze(x[0], -1)), "(a.unsqueeze(1), a.unsqueeze(-1))"),
    {"squeeze", OP(squeeze(x[0]), squeeze(x[0], {0, 1})), "(a.squeeze(), a.squeeze((0, 1)))", {{real({1, 3, 1})}}},
    moving("permute", OP(permute(x[0], {2, 0, -2})), "a.permute(2, 0, -2)"),
    moving("transpose", OP(transpose(x[0], 0, -2)), "a.transpose(0, -2)"),
    {"expand", OP(expand(x[0], {2, -1, 3})), "a.expand(2, -1, 3)", {{real({2, 1})}}, {{real({0, 1})}}},
    moving("slice", OP(slice(x[0], 1, 1), slice(x[0], 1, -3, 9, 2), slice(x[0], 0, 2, 1)),
           "(a[:, 1:], a[:, -3:9:2], a[2:1])"),
    moving("narrow", OP(narrow(x[0], 1, -2, 2)), "a.narrow(1, -2, 2)"),
    moving("select", OP(select(x[0], 1, -1), x[0][1]), "(a[:, -1], a[1])"),
    moving("split", OP(split(x[0], 2, 1)), "a.split(2, 1)"),
    moving("split with unused and empty pieces", OP(split(x[0], {1, 0, 2}, 1)[2]), "a.split([1, 0, 2], 1)[2]"),
    moving("chunk", OP(chunk(x[0], 2, 1)), "a.chunk(2, 1)"),
    moving("unbind", OP(unbind(x[0], 1)), "a.unbind(1)"),
    {"cat",
     OP(cat({x[0], x[1], x[0]}, -1)),
     "torch.cat([a, b, a], -1)",
     {{real({2, 3}), real({2, 1})}, {real({2, 0}), real({2, 2})}},
     {},
     true},
    {"stack",
     OP(stack({x[0], x[1]}, -1)),
     "torch.stack([a, b], -1)",
     {{real({2, 2}), real({2, 2})}, {real({}), real({})}}},
    moving("pad", OP(pad(x[0], {1, 0, 0, 2}, 5), pad(x[0], {0, 1, -1, 1})),
           "(F.pad(a, (1, 0, 0, 2), value=5), F.pad(a, (0, 1, -1, 1)))"),
    moving("flip", OP(flip(x[0], {0, -1}), flip(x[0], 1)), "(a.flip((0, -1)), a.flip(1))"),
    {"repeat", OP(repeat(x[0], {2, 1, 2})), "a.repeat(2, 1, 2)", {{real({2, 2})}}},
    moving("tril", OP(tril(x[0]), tril(x[0], -1)), "(a.tril(), a.tril(-1))"),
    moving("triu", OP(triu(x[0]), triu(x[0], 1)), "(a.triu(), a.triu(1))"),
    {"index_select",
     OP(index_select(x[0], 0, x[1]), index_select(x[0], -1, x[1])),
     "(a.index_select(0, b), a.index_select(-1, b))",
     {{real({3, 3}), indices({4}, 3)}},
     {{real({3, 3}), indices({0}, 3)}, {real({40, 300}), indices({200}, 40)}},
     true},
    {"index_add",
     OP(index_add(x[0], 1, x[1], x[2])),
     "a.index_add(1, b, c)",
     {{real({2, 3}), indices({4}, 3), real({2, 4})}},
     {},
     true},
    {"gather",
     OP(gather(x[0], 0, x[1]), gather(x[0], 1, x[1])),
     "(a.gather(0, b), a.gather(1, b))",
     {{real({3, 4}), indices({2, 3}, 3)}},
     {{real({3, 4}), indices({0, 3}, 3)}},
     true},
    {"scatter_add",
     OP(scatter_add(x[0], 0, x[1], x[2]), scatter_add(x[0], 1, x[1], x[2])),
     "(a.scatter_add(0, b, c[:2]), a.scatter_add(1, b, c[:2]))",  // PyTorch's backward refuses a larger source
     {{real({2, 3}), indices({2, 2}, 2), real({3, 2})}},
     {},
     true},
});

}  // namespace
}  // namespace ferry::testing
