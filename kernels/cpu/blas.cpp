#include "kernels/cpu/blas.h"

#include <cstdlib>
#include <string_view>

#include "kernels/cpu/simd.h"
#include "kernels/immortal.h"

namespace ferry::kernels::cpu {
namespace {

/// An OpenBLAS that is older than the processor falls back to SSE3 kernels, several times slower than those the
/// processor can run. Its one way to be told is a variable that it reads while it chooses, so it chooses again.
void correct_kernel_choice(const Blas& blas) {
  constexpr const char* kVariable = "OPENBLAS_CORETYPE";
  if (best_isa() == Isa::baseline || std::getenv(kVariable) != nullptr) return;
  if (std::string_view(blas.openblas_get_corename()) != "Prescott") return;
  const auto forget = reinterpret_cast<void (*)()>(blas.library.find("gotoblas_dynamic_quit"));
  const auto choose = reinterpret_cast<void (*)()>(blas.library.find("gotoblas_dynamic_init"));
  if (forget == nullptr || choose == nullptr) return;
  setenv(kVariable, best_isa() == Isa::avx512 ? "SkylakeX" : "Haswell", 1);
  forget();
  choose();
  unsetenv(kVariable);
}

}  // namespace

Blas::Blas()
    : library("OpenBLAS", {"libopenblas.so.0", FERRY_OPENBLAS_FILE},
              "install it (libopenblas0 on Debian and Ubuntu), or add its folder to LD_LIBRARY_PATH") {
  if (library.shared_with_host()) return;  // then its settings are the host's
  correct_kernel_choice(*this);
  openblas_set_num_threads(1);  // products are split over ferry's threads: two pools would fight for the cores
  // Its idle workers would spin for a while. It starts them again if anyone raises the count.
  if (const auto stop = reinterpret_cast<int (*)()>(library.find("blas_thread_shutdown_"))) stop();
}

const Blas& blas() {
  static const Blas& loaded = immortal<Blas>();
  return loaded;
}

}  // namespace ferry::kernels::cpu
