#pragma once

#include <ferry/tensor.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <vector>

namespace FERRY_PUBLIC ferry {

struct GradcheckOptions {
  int order = 2;  // 1 checks gradients; 2 checks their gradients too
  double eps = 1e-6;
  double atol = 1e-6;
  double rtol = 1e-4;
};

struct GradcheckReport {
  /// A derivative on which the tape and the finite difference disagree.
  struct Mismatch {
    int order = 1;
    std::size_t input = 0;  // at order 2, those beyond the function's own are its outputs' gradients
    Shape element;
    std::size_t output = 0;  // at order 2, the input whose gradient was differentiated
    Shape output_element;
    double analytic = 0, numeric = 0;
  };

  bool ok = true;
  std::int64_t checked = 0, failed = 0;  // derivatives
  double largest_error = 0;
  std::optional<Mismatch> worst;
};

std::ostream& operator<<(std::ostream& out, const GradcheckReport& report);

namespace detail {
GradcheckReport gradcheck(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                          const std::vector<Tensor>& inputs, const GradcheckOptions& options);
}

/// Compares every derivative of `function`, which takes a vector of tensors and returns a tensor or a vector of them,
/// with central differences. The inputs that require a gradient are checked: they must be f64, and may be on any
/// devices. They are left unchanged, and the default generator is put back before each evaluation.
template <class F>
GradcheckReport gradcheck(F&& function, const std::vector<Tensor>& inputs, const GradcheckOptions& options = {}) {
  return detail::gradcheck([&](const std::vector<Tensor>& in) { return std::vector<Tensor>{function(in)}; }, inputs,
                           options);
}

}  // namespace ferry
