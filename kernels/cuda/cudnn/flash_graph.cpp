// cuDNN finds its flash kernels by matching a graph of some dozens of nodes, which cudnn-frontend spells out.
#include "kernels/cuda/cudnn/flash_graph.h"

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

namespace ferry::kernels::cudnn {
namespace {

/// The frontend's `dlopen`. Left alone, it opens the runtime of every CUDA version, and throws if there is more than
/// one; so it is shown only the one whose headers it was compiled with. It also asks for the driver by a name that only
/// development packages install.
void* open_for_frontend(const char* file, int flags) {
  const std::string_view name = file;
  if (name == "libcuda.so") return dlopen("libcuda.so.1", flags);
  if (name.starts_with("libcudart.so.") && name != "libcudart.so." + std::to_string(CUDA_VERSION / 1000))
    return nullptr;
  return dlopen(file, flags);
}

}  // namespace
}  // namespace ferry::kernels::cudnn

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define NV_CUDNN_FRONTEND_DISABLE_LOGGING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define cudnn_frontend ferry_cudnn_frontend  // the host program may hold another version of it
#define dlopen ::ferry::kernels::cudnn::open_for_frontend
#include <cudnn_frontend.h>
#undef dlopen

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace ferry::kernels::cudnn {
namespace {

namespace frontend = cudnn_frontend;
using enum Attention::Slot;
using Node = std::shared_ptr<frontend::graph::Tensor_attributes>;

void check(frontend::error_t status) {
  if (status.is_bad()) throw std::runtime_error(status.get_message());
}

std::int64_t uid_of(std::size_t slot) { return static_cast<std::int64_t>(slot) + 1; }

void add_attention(frontend::graph::Graph& graph, const Attention& problem) {
  const auto describe = [&](frontend::graph::Tensor_attributes & tensor, Attention::Slot slot) -> auto& {
    const std::optional<Attention::Operand> joined = problem.with_joined_heads(slot);
    if (!joined) throw std::runtime_error("the heads are not evenly spaced");
    const auto& [shape, strides] = *joined;
    if (slot == log_sum) tensor.set_data_type(frontend::DataType_t::FLOAT);
    return tensor.set_uid(uid_of(slot))
        .set_dim({shape.begin(), shape.end()})
        .set_stride({strides.begin(), strides.end()});
  };
  const auto input = [&](Attention::Slot slot) {
    frontend::graph::Tensor_attributes tensor;
    return graph.tensor(describe(tensor, slot));
  };
  const auto output = [&](const Node& node, Attention::Slot slot) { describe(*node, slot).set_output(true); };
  const auto with_options = [&](auto attributes) {
    attributes.set_attn_scale(static_cast<float>(problem.scale)).set_causal_mask(problem.causal);
    return attributes;
  };

  if (problem.has(d_out)) {
    const auto gradients = graph.sdpa_backward(
        input(q), input(k), input(v), input(out), input(d_out), input(log_sum),
        with_options(frontend::graph::SDPA_backward_attributes().set_deterministic_algorithm(problem.deterministic)));
    output(gradients[0], dq);
    output(gradients[1], dk);
    output(gradients[2], dv);
  } else {
    const auto results = graph.sdpa(input(q), input(k), input(v),
                                    with_options(frontend::graph::SDPA_attributes().set_generate_stats(true)));
    output(results[0], out);
    output(results[1], log_sum);
  }
}

}  // namespace

std::size_t start_frontend() {
  frontend::detail::cuda_get_error_string(cudaSuccess);  // any call makes it look for the runtime
  return CUDNN_FRONTEND_VERSION;
}

struct FlashGraph::Built {
  frontend::graph::Graph graph;
};

FlashGraph::FlashGraph(cudnnContext* handle, const Attention& problem) : built_(std::make_unique<Built>()) {
  [[maybe_unused]] static const void* const found = frontend::cudnn_dlhandle =
      dlopen(("libcudnn.so." + std::to_string(CUDNN_MAJOR)).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  frontend::graph::Graph& graph = built_->graph;
  graph.set_io_data_type(problem.dtype == bf16 ? frontend::DataType_t::BFLOAT16 : frontend::DataType_t::HALF)
      .set_intermediate_data_type(frontend::DataType_t::FLOAT)
      .set_compute_data_type(frontend::DataType_t::FLOAT);
  add_attention(graph, problem);
  check(graph.validate());
  check(graph.build_operation_graph(handle));
  check(graph.create_execution_plans({frontend::HeurMode_t::A}));
  if (problem.deterministic) graph.deselect_numeric_notes({frontend::NumericalNote_t::NONDETERMINISTIC});
  check(graph.check_support());
  check(graph.build_plans());
}

FlashGraph::~FlashGraph() = default;

std::size_t FlashGraph::workspace_bytes() const { return built_->graph.get_workspace_size(); }

void FlashGraph::run(cudnnContext* handle, const Attention::Addresses& addresses, void* workspace) const {
  std::unordered_map<std::int64_t, void*> by_uid;
  for (std::size_t slot = 0; slot < addresses.size(); ++slot) {
    if (addresses[slot] != nullptr) by_uid.emplace(uid_of(slot), addresses[slot]);
  }
  check(built_->graph.execute(handle, by_uid, workspace));
}

}  // namespace ferry::kernels::cudnn
