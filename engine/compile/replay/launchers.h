// A thread for each GPU launches its graphs. So a step's host time does not grow with the number of GPUs, and a launch
// that blocks, behind one GPU's full queue, holds up no other GPU's.
#pragma once

#include <functional>
#include <future>
#include <vector>

#include "engine/compile/ir/program.h"

namespace ferry::compiler {

/// The launches of one run of a program.
class Launchers {
 public:
  /// With one device, the calling thread does them.
  explicit Launchers(bool has_several_devices) : uses_threads_(has_several_devices) {}
  Launchers(const Launchers&) = delete;
  Launchers& operator=(const Launchers&) = delete;
  ~Launchers();

  /// Those of one GPU keep their order.
  void post(const Device& gpu, std::function<void()> launch);

  /// Returns once all have been made, and throws the first error.
  void wait();

 private:
  bool uses_threads_;
  std::vector<std::future<void>> posted_;
};

}  // namespace ferry::compiler
