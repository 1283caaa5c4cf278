#include "tests/ops/table.h"

namespace ferry::testing {
namespace {

// The mean, the sum, and no reduction.
#define LOSS(name)                                                          \
#name,                                                                    \
      OP(name(x[0], x[1]), name(x[0], x[1], {.reduction = Reduction::sum}), \
         name(x[0], x[1], {.reduction = Reduction::none})),                 \
      "[F." #name "(a, b, reduction=r) for r in ('mean', 'sum', 'none')]"

const AddRows kRows({
    {LOSS(mse_loss), {{real({2, 4}), real({2, 4})}, {real({}), real({})}}},
    {LOSS(cross_entropy),
     {{real({3, 8}), labels({3}, {7, -100, 0})}, {real({3}), labels({}, {1})}, {real({2, 3, 2}), indices({2, 2}, 3)}},
     {{real({3, 5001}), indices({3}, 5001)},
      {given({2, 2}, {1e4, 9999, -kInf, 0}), labels({2}, {1, 1})},
      {real({2, 3}), labels({2}, {-100, -100})},
      {real({0, 3}), indices({0}, 3)}}},
});

}  // namespace
}  // namespace ferry::testing
