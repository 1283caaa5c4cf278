// All that ferry asks of cudnn-frontend, which is slow to compile. Keep this header and what it includes small.
#pragma once

#include <cstddef>
#include <memory>

#include "kernels/attention.h"

struct cudnnContext;

namespace ferry::kernels::cudnn {

class FlashGraph {
 public:
  /// cuDNN and the CUDA runtime must be loaded. Throws std::runtime_error, with cuDNN's reason, if it is refused.
  FlashGraph(cudnnContext* handle, const Attention& problem);
  ~FlashGraph();

  std::size_t workspace_bytes() const;
  void run(cudnnContext* handle, const Attention::Addresses& addresses, void* workspace) const;

 private:
  struct Built;
  std::unique_ptr<Built> built_;
};

}  // namespace ferry::kernels::cudnn
