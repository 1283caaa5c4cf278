#include "kernels/attention.h"

#include <stdexcept>

#include "kernels/cuda/cudnn/flash_graph.h"
#include "kernels/cuda/cudnn/library.h"

namespace ferry::kernels {
namespace {

using cudnn::FlashGraph;

const FlashGraph* find_graph(const cudnn::Session& session, const Attention& problem) {
  return cudnn::find_plan<FlashGraph>(session, problem, [&] {
    try {
      // The frontend asks the loader for it by name, and so finds the one that is loaded here.
      [[maybe_unused]] static const Library& runtime = immortal<Library>(
          "the CUDA runtime", cuda::toolkit_files("cudart"), "add the toolkit's lib folder to LD_LIBRARY_PATH");
      return std::make_unique<FlashGraph>(session.handle(), problem);
    } catch (const std::runtime_error& error) {
      throw cudnn::Refusal(error.what());
    }
  });
}

}  // namespace

bool cudnn::accepts(CudaStream& stream, const Attention& problem) {
  return find_graph(cudnn::Session(stream), problem) != nullptr;
}

void cudnn::attend(CudaStream& stream, const Attention& problem, const Attention::Addresses& addresses) {
  constexpr const char* kCall = "scaled_dot_product_attention";
  const cudnn::Session session(stream);
  const FlashGraph* graph = find_graph(session, problem);
  if (graph == nullptr) fail(kCall, cudnn::activity().last_refusal);
  for (const void* address : addresses) stream.checked(address);
  const Scratch workspace(stream, graph->workspace_bytes());
  stream.maybe_stall();
  try {
    graph->run(session.handle(), addresses, workspace.data());
  } catch (const std::runtime_error& error) {
    fail(kCall, "cuDNN failed: ", error.what());
  }
  ++cudnn::activity().runs;
}

}  // namespace ferry::kernels
