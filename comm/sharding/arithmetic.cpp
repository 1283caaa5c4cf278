#include "comm/sharding/arithmetic.h"

#include <ferry/host.h>
#include <unistd.h>

#include <array>

#include "comm/sharding/group_mesh.h"
#include "kernels/support/library.h"

namespace ferry::comm {
namespace {

std::string version_or_none(kernels::Release (*release)()) try { return release().version; } catch (const Error&) {
  return "none";  // other kernels run in its place
}

/// Its `exp` and `tanh` are the CPU kernels'.
std::string c_library_version() {
  std::array<char, 64> text{};
  confstr(_CS_GNU_LIBC_VERSION, text.data(), text.size());
  return text.data();
}

}  // namespace

// NCCL and MPI only move data, and the driver only loads compiled kernels.
Metadata arithmetic_of(const Device& device) {
  const auto* mesh = static_cast<const GroupMesh*>(DeviceMesh::of(device));
  if (mesh == nullptr || !mesh->state().is_logical()) return {};
  Metadata found{{kMeshKey, concat(spelled(mesh->axes), mesh->rounds_terms ? " with round_terms" : "")},
                 {"ferry", std::string(version())},
                 {"compiler", __VERSION__}};
  if (mesh->devices.empty()) return found;  // the hardware is another process's
  if (!mesh->on_gpus) {
    // OpenBLAS's version names the kernels that it chose for this model of CPU.
    found.insert(
        {{"hardware", "CPU"}, {"OpenBLAS", version_or_none(kernels::openblas_release)}, {"libc", c_library_version()}});
    return found;
  }
  const std::string model = describe(mesh->devices.front());
  found.insert({{"hardware", model.substr(0, model.find(", virtual"))},
                {"NVRTC", version_or_none(kernels::nvrtc_release)},
                {"cuBLASLt", version_or_none(kernels::cublas_release)},
                {"cuDNN", version_or_none(kernels::cudnn_release)},
                {"cudnn-frontend", version_or_none(kernels::cudnn_frontend_release)}});
  return found;
}

}  // namespace ferry::comm
