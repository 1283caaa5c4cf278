// Optimizers, and the clipping of gradients. Their options and formulas are PyTorch's.
#pragma once

#include <ferry/module.h>
#include <ferry/tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace FERRY_PUBLIC ferry {

/// Scales the gradients so that their global `norm_type`-norm is at most `max_norm`, and returns the norm they had,
/// on the first one's device. The host does not wait, unless they are on both CPUs and GPUs.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm, double norm_type = 2);

/// Clamps each element of the gradients to [-clip_value, clip_value].
void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value);

namespace optim {

/// What a group of parameters sets for itself. The rest is as the optimizer was made.
struct GroupOptions {
  std::optional<double> lr = {};
  std::optional<double> weight_decay = {};
};

/// Updates all parameters of one device, dtype and weight decay in a single launch. A parameter without a gradient is
/// left alone, and is not decayed. State is kept in f32 or f64, and follows a parameter that is moved.
///
/// Every optimizer has two options for training in half precision. Both cost an eager step a launch for each parameter.
/// - `stochastic_rounding` rounds a bf16 or f16 weight up or down at random, so that small updates count on average.
/// - `bf16_state` also keeps the moments in bf16, rounded in that way. Those of an f64 parameter stay f64.
class Optimizer {
 public:
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  void step();

  /// Changes nothing, step counts included, if the one-element `skip` is true. The device decides, not the host.
  void step_unless(const Tensor& skip);

  /// Clears the gradients, which frees their memory.
  void zero_grad();

  /// The constructor's parameters are group 0. Returns the new group's number.
  std::size_t add_param_group(const std::vector<Tensor>& parameters, const GroupOptions& options = {});
  std::size_t group_count() const;

  /// Of all groups, in the order that `state_dict` numbers them.
  std::vector<Tensor> parameters() const;

  double lr(std::size_t group = 0) const;
  void set_lr(double lr, std::size_t group);

  /// For every group.
  void set_lr(double lr);

  /// "state.0.exp_avg" and so on, which share the optimizer's memory, and each "param_groups.0.lr". With
  /// stochastic rounding, "rounding.draws" says where its random numbers go on.
  StateDict state_dict() const;

  /// Copies from any device. If it throws, nothing has changed.
  void load_state_dict(const StateDict& state);

  struct Rule;

 protected:
  Optimizer(const std::vector<Tensor>& parameters, double lr, double weight_decay, const Rule& rule);

 private:
  friend class LRScheduler;
  struct State;
  struct RateHistory;
  State& own() const;
  RateHistory& rate_history() const;

  std::unique_ptr<State> state_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool stochastic_rounding = false;
  bool bf16_state = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {});
};

struct AdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;  // added to the gradient
  bool amsgrad = false;
  bool stochastic_rounding = false;
  bool bf16_state = false;
};

class Adam : public Optimizer {
 public:
  explicit Adam(const std::vector<Tensor>& parameters, const AdamOptions& options = {});
};

struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;  // taken from the weight
  bool amsgrad = false;
  bool stochastic_rounding = false;
  bool bf16_state = false;
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {});
};

struct RMSpropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool stochastic_rounding = false;
  bool bf16_state = false;
};

class RMSprop : public Optimizer {
 public:
  explicit RMSprop(const std::vector<Tensor>& parameters, const RMSpropOptions& options = {});
};

/// The factor on Muon's rate for a matrix of `rows` x `columns`.
enum class AdjustLR {
  original,         // sqrt(max(1, rows / columns))
  match_rms_adamw,  // 0.2 sqrt(max(rows, columns)), with which AdamW's rate and decay carry over
};

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;  // taken from the weight
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients = {3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;
  AdjustLR adjust_lr_fn = AdjustLR::original;
  bool stochastic_rounding = false;
  bool bf16_state = false;
};

/// Momentum whose update is made nearly orthogonal. It takes only matrices, and is meant for those of hidden layers:
/// give embeddings, the head, biases and norms to an AdamW.
class Muon : public Optimizer {
 public:
  explicit Muon(const std::vector<Tensor>& parameters, const MuonOptions& options = {});
};

}  // namespace optim
}  // namespace ferry
