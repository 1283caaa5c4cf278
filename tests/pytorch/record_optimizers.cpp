// The parameters after each step of an optimizer, from given gradients, with groups, clipping and schedules.
#include "tests/pytorch/record.h"

namespace ferry::testing {
namespace {

using namespace optim;

/// Something that is done in ferry, and the same as an expression in PyTorch.
template <class Signature>
struct Both {
  std::function<Signature> run = {};
  std::string torch = {};
};

struct OptimizerRow {
  Both<Optimizer(const List&)> optimizer;
  Both<LRScheduler(Optimizer&)> schedule = {};
  Both<void(const List&)> clip = {};
};

/// Expressions in the parameters `p`, and in the optimizer `o`.
#define OF_P(...) [](const List& p) { return __VA_ARGS__; }
#define OF_O(...) [](Optimizer& o) { return __VA_ARGS__; }

Optimizer grouped(const List& p) {
  AdamW adamw({p[0]}, {.lr = 0.1});
  adamw.add_param_group({p[1]}, {.lr = 0.3});
  adamw.add_param_group({p[2]}, {.weight_decay = 0.5});
  return adamw;
}

const Both<Optimizer(const List&)> kPlain{OF_P(SGD(p, {.lr = 0.1})), "SGD(p, 0.1)"};
const Both<Optimizer(const List&)> kGrouped{
    grouped, "AdamW([{'params': p[0]}, {'params': p[1], 'lr': 0.3}, {'params': p[2], 'weight_decay': 0.5}], 0.1)"};

const std::vector<OptimizerRow> kOptimizers{
    {{OF_P(SGD(p)), "SGD(p)"}},
    {{OF_P(SGD(p, {.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1})), "SGD(p, 0.1, 0.9, 0.2, 0.1)"}},
    {{OF_P(SGD(p, {.lr = 0.1, .momentum = 0.9, .nesterov = true})), "SGD(p, 0.1, 0.9, nesterov=True)"}},
    {{OF_P(Adam(p)), "Adam(p)"}},
    {{OF_P(Adam(p, {.lr = 0.1, .betas = {0.5, 0.7}, .eps = 0.01, .weight_decay = 0.1, .amsgrad = true})),
      "Adam(p, 0.1, (0.5, 0.7), 0.01, 0.1, True)"}},
    {{OF_P(AdamW(p)), "AdamW(p)"}},
    {{OF_P(RMSprop(p)), "RMSprop(p)"}},
    {{OF_P(RMSprop(p, {.lr = 0.1, .alpha = 0.8, .eps = 0.01, .weight_decay = 0.1, .momentum = 0.5, .centered = true})),
      "RMSprop(p, 0.1, 0.8, 0.01, 0.1, 0.5, True)"}},
    {kGrouped},
    {kGrouped, {OF_O(StepLR(o, {.step_size = 5})), "StepLR(o, 5)"}},
    {kGrouped, {OF_O(CosineAnnealingLR(o, {.T_max = 12, .eta_min = 0.01})), "CosineAnnealingLR(o, 12, 0.01)"}},
    {kPlain, {OF_O(LinearLR(o)), "LinearLR(o)"}},
    {kPlain,
     {OF_O(LambdaLR(o, [](std::int64_t n) { return 1 / (double(n) + 2); })), "LambdaLR(o, lambda n: 1 / (n + 2))"}},
    {kPlain, {}, {OF_P((void)clip_grad_norm_(p, 4)), "nn.utils.clip_grad_norm_(p, 4)"}},
    {kPlain, {}, {OF_P((void)clip_grad_norm_(p, 2, kInf)), "nn.utils.clip_grad_norm_(p, 2, torch.inf)"}},
    {kPlain, {}, {OF_P((void)clip_grad_norm_(p, 9, 1)), "nn.utils.clip_grad_norm_(p, 9, 1)"}},
    {kPlain, {}, {OF_P(clip_grad_value_(p, 0.5)), "nn.utils.clip_grad_value_(p, 0.5)"}},
};

constexpr int kUpdates = 12;

void record_steps(Record& record, const OptimizerRow& row, const Options& options) {
  manual_seed(2);
  const List parameters{randn({3, 4}, options), randn({5}, options), randn({}, options)};
  record.add("start", parameters);
  Optimizer optimizer = row.optimizer.run(parameters);
  std::optional<LRScheduler> schedule;
  if (row.schedule.run) schedule = row.schedule.run(optimizer);
  for (int step = 0; step < kUpdates; ++step) {
    optimizer.zero_grad();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (i == 1 && step % 4 == 0) continue;  // it then has no gradient, and its step count falls behind
      const Tensor gradient = randn_like(parameters[i]);
      sum(parameters[i] * gradient).backward();
      record.add("gradient " + std::to_string(step), StateDict{{std::to_string(i), gradient}});
    }
    if (row.clip.run) row.clip.run(parameters);
    optimizer.step();
    if (schedule) schedule->step();
    record.add("step " + std::to_string(step), parameters);
  }
}

}  // namespace

TEST_CASE("record optimizers", "[.]") {
  const Device device = record_device();
  for (const OptimizerRow& row : kOptimizers) {
    for (const DType dtype : {f64, f32}) {
      Record{{{"name", row.optimizer.torch + ' ' + row.schedule.torch + row.clip.torch},
              {"dtype", std::string(to_string(dtype))},
              {"steps", std::to_string(kUpdates)},
              {"optimizer", row.optimizer.torch},
              {"schedule", row.schedule.torch},
              {"clip", row.clip.torch}}}
          .write([&](Record& record) {
            record_steps(record, row, {dtype, device, true});
          });
    }
  }
}

}  // namespace ferry::testing
