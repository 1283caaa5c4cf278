#include "kernels/ops/attention.h"

#include <stdexcept>

#include "kernels/cuda/cudnn/flash_graph.h"
#include "kernels/cuda/cudnn/library.h"

namespace ferry::kernels {
namespace {

using cudnn::FlashGraph;

/// Why the frontend cannot work in this process, whatever the problem. Empty if it can.
std::string frontend_failure() {
  try {
    cudnn_frontend_release();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

const FlashGraph* find_graph(const cudnn::Session& session, const Attention& problem) {
  if (session.handle() == nullptr) return nullptr;
  if (const char* feature = problem.feature_beyond({Attention::Feature::grouped_heads})) {
    cudnn::activity().refuse(concat("ferry's graph for cuDNN does not take ", feature));
    return nullptr;
  }
  static const std::string& failure = immortal<std::string>(frontend_failure());
  if (!failure.empty()) {
    cudnn::activity().refuse(failure);
    return nullptr;
  }
  return cudnn::find_plan<FlashGraph>(session, problem, [&] {
    try {
      return std::make_unique<FlashGraph>(session.handle(), problem);
    } catch (const std::runtime_error& error) {
      throw cudnn::Refusal(
          concat("cuDNN ", dotted(cudnn::api().cudnnGetVersion()), " refused it (", error.what(), ")"));
    }
  });
}

}  // namespace

Release cudnn_frontend_release() {
  constexpr const char* kAdvice = "add the CUDA toolkit's lib folder to LD_LIBRARY_PATH";
  // The frontend asks the loader for it by name, and so finds the one that is loaded here.
  static const Library& runtime = immortal<Library>("the CUDA runtime", cuda::toolkit_files("cudart"), kAdvice);
  try {
    return {dotted(cudnn::start_frontend()), runtime.path()};
  } catch (const std::runtime_error& error) {
    throw Error(concat("cudnn-frontend did not start (", error.what(), "); ", kAdvice));
  }
}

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
