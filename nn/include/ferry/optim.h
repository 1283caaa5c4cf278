#pragma once

#include <ferry/tensor.h>

#include <array>
#include <memory>
#include <vector>

namespace ferry::optim {

/// Updates all parameters of one device and dtype in a single launch. A parameter without a gradient is left alone,
/// and is not decayed. State is kept in f32 or f64, and follows a parameter that is moved.
class Optimizer {
 public:
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  void step();

  /// Clears the gradients, which frees their memory.
  void zero_grad();

  double lr() const;
  void set_lr(double lr);

  class Rule;

 protected:
  Optimizer(const std::vector<Tensor>& parameters, double lr, std::unique_ptr<const Rule> rule);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {});
};

struct AdamWOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {});
};

}  // namespace ferry::optim
