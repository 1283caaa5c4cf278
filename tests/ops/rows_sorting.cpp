#include "tests/ops/table.h"

namespace ferry::testing {
namespace {

List both(const Sorted& sorted) { return {sorted.values, sorted.indices}; }

const Input kAwkward = given({2, 5}, {1, kNan, -kInf, 1, kNan, 0, -0.0, kInf, 0, -1});

const AddRows kSortingRows({
    {"sort",
     OP(both(sort(x[0]))),
     "list(torch.sort(a, dim=-1, stable=True))",
     {{real({2, 5})}, {real({})}, {real({3, 1})}},
     {{kAwkward}, {real({2, 0})}, {real({2, 2500})}},
     true},
    {"sort descending along dim 0",
     OP(both(sort(x[0], 0, true))),
     "list(torch.sort(a, dim=0, descending=True, stable=True))",
     {{real({4, 2, 2})}},
     {{kAwkward}},
     true},
    {"argsort",
     OP(argsort(x[0], -1, true)),
     "torch.argsort(a, dim=-1, descending=True, stable=True)",
     {{real({2, 5})}},
     {{kAwkward}, {indices({3, 1100}, 4)}, {mask({700, 3})}},
     true},
    {"topk", OP(both(topk(x[0], 3))), "list(torch.topk(a, 3))", {{real({2, 5})}}, {{real({2, 5000})}}},
    {"topk smallest along dim 0",
     OP(both(topk(x[0], 2, 0, false))),
     "list(torch.topk(a, 2, 0, False))",
     {{real({4, 2})}}},
    {"multinomial",
     OP(multinomial(x[0], 3), multinomial(x[0], 1, true), multinomial(x[0], 9, true)),
     "",
     {{constant(positive({2, 5}))}},
     {{constant(positive({2, 1500}))}}},
});

}  // namespace
}  // namespace ferry::testing
