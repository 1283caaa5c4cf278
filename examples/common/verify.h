// For the examples that check themselves.
#pragma once

#include <ferry/ferry.h>

#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

/// The tensors end to end, on the CPU.
inline ferry::Tensor joined(std::vector<ferry::Tensor> tensors) {
  for (ferry::Tensor& tensor : tensors) tensor = flatten(tensor.detach().to(ferry::cpu()));
  return cat(tensors);
}

/// Prints how far an f64 result is from that of one device, and throws unless rounding explains it.
inline void verify(const std::string& what, const ferry::Tensor& got, const ferry::Tensor& wanted) {
  const double distance = max(abs(got - wanted)).item();
  std::cout << what << ": the distance from one device is " << distance << '\n';
  if (!(distance < 1e-9)) throw std::runtime_error(what + " is not as on one device");
}

}  // namespace example
