#pragma once

#include <ferry/tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace FERRY_PUBLIC ferry {

bool is_grad_enabled();

/// Turns recording on or off for the calling thread, until the end of the scope.
class GradMode {
 public:
  [[nodiscard]] explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool outer_;
};

class NoGrad : GradMode {
 public:
  [[nodiscard]] NoGrad() : GradMode(false) {}
};

/// In its scope, the first op of this thread that makes a NaN from inputs without one throws, forward or backward.
/// It waits for the device after every op.
class DetectAnomaly {
 public:
  [[nodiscard]] DetectAnomaly();
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;
  ~DetectAnomaly();

 private:
  bool outer_;
};

struct GradOptions {
  std::vector<Tensor> grad_outputs = {};  // one for each output; not needed for one-element outputs
  bool retain_graph = false;
  bool create_graph = false;  // record the gradients, so that they can be differentiated; keeps the graph too
  bool allow_unused = false;  // give an undefined tensor for an input that the outputs do not depend on
};

/// The gradients of the sum of `outputs` with respect to `inputs`. No `grad()` changes.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});
Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options = {});

/// One backward pass from several outputs, on any devices.
void backward(const std::vector<Tensor>& outputs, const std::vector<Tensor>& grad_outputs = {},
              BackwardOptions options = {});

/// A function with a derivative of the user's own. `backward` returns one gradient for each input, undefined where
/// there is none. Written with ordinary ops, it can be differentiated again.
struct Function {
  using List = std::vector<Tensor>;

  std::string name;
  std::function<List(const List& inputs)> forward;
  std::function<List(const List& inputs, const List& outputs, const List& grad_outputs)> backward;

  List operator()(const List& inputs) const;
};

/// The recorded ops that `output` depends on, one a line, in the order they ran.
std::string tape_to_text(const Tensor& output);

/// The same as a Graphviz graph, coloured by device, with transfers drawn bold and dashed.
std::string tape_to_dot(const Tensor& output);

}  // namespace ferry
