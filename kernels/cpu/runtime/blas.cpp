#include "kernels/cpu/runtime/blas.h"

#include <unistd.h>

#include <cstdlib>
#include <list>
#include <string_view>
#include <vector>

#include "kernels/cpu/runtime/simd.h"
#include "kernels/support/immortal.h"
#include "kernels/support/warn.h"

namespace ferry::kernels::cpu {
namespace {

/// Sets an environment variable for a scope, since OpenBLAS reads some settings only from there. It swaps the whole
/// `environ` list, because `setenv` could free the list while one of the host's threads reads it.
class ScopedEnv {
 public:
  explicit ScopedEnv(const char* assignment) : outer_(environ) {
    static auto& lists = immortal<std::list<std::vector<char*>>>();  // a reader may outlast the scope
    std::vector<char*>& list = lists.emplace_back(1, const_cast<char*>(assignment));
    for (char** entry = outer_; entry != nullptr && *entry != nullptr; ++entry) list.push_back(*entry);
    list.push_back(nullptr);
    environ = shown_ = list.data();
  }
  ScopedEnv(const ScopedEnv&) = delete;
  ScopedEnv& operator=(const ScopedEnv&) = delete;
  ~ScopedEnv() {
    if (environ == shown_) environ = outer_;
  }

 private:
  char **outer_, **shown_;
};

/// Matmuls are split over ferry's threads, so OpenBLAS must start none: two pools would compete for the cores.
BlasLibrary open_without_threads() {
  const ScopedEnv one_thread("OPENBLAS_NUM_THREADS=1");
  return {"OpenBLAS",
          {"libopenblas.so.0", FERRY_OPENBLAS_FILE, "libscipy_openblas.so"},
          "install it (libopenblas0 on Debian and Ubuntu), or add its folder to LD_LIBRARY_PATH"};
}

/// On a CPU that it does not know, OpenBLAS falls back to SSE3 kernels, several times slower than those the CPU can
/// run. This makes it choose again.
void correct_kernel_choice(const Blas& blas) {
  if (best_isa() == Isa::baseline || std::getenv("OPENBLAS_CORETYPE") != nullptr) return;
  if (std::string_view(blas.openblas_get_corename()) != "Prescott") return;
  const auto forget = reinterpret_cast<void (*)()>(blas.library.find("gotoblas_dynamic_quit"));
  const auto choose = reinterpret_cast<void (*)()>(blas.library.find("gotoblas_dynamic_init"));
  if (forget == nullptr || choose == nullptr) {
    return warn_once(
        "OpenBLAS kernels",
        "matmuls on the CPU are several times slower: OpenBLAS uses its SSE3 kernels; install a newer OpenBLAS");
  }
  const ScopedEnv kernels(best_isa() == Isa::avx512 ? "OPENBLAS_CORETYPE=SkylakeX" : "OPENBLAS_CORETYPE=Haswell");
  forget();
  choose();
}

/// With more callers at once than it has buffers for, OpenBLAS prints a warning. Distributions build it for 64 or more.
constinit ShutdownGuard gemm_guard("OpenBLAS", ShutdownGuard::Closes::by_hand, 64);

/// OpenBLAS frees its buffers as it is unloaded. This runs before that, and after the host's static destructors.
[[gnu::destructor(101)]] void close_gemm_guard() { gemm_guard.close(); }

}  // namespace

ShutdownGuard& blas_guard() { return gemm_guard; }

Blas::Blas() : library(open_without_threads()) {
  if (library.shared_with_host()) return;  // then its settings are the host's
  correct_kernel_choice(*this);
  openblas_set_num_threads(1);  // a build for OpenMP ignores the variable
}

const Blas& blas() {
  static const Blas& loaded = immortal<Blas>();
  return loaded;
}

}  // namespace ferry::kernels::cpu

ferry::kernels::Release ferry::kernels::openblas_release() {
  return {cpu::blas().openblas_get_config(), cpu::blas().library.path()};
}
