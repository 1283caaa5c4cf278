// OpenBLAS, loaded by the first matmul.
#pragma once

#include <cblas.h>

#include "kernels/support/library.h"
#include "kernels/support/shutdown_guard.h"

namespace ferry::kernels::cpu {

/// The build in the wheel scipy-openblas32 has a prefix on its symbols.
struct BlasLibrary : Library {
  using Library::Library;

  template <class Pointer>
  Pointer get(const char* symbol) const {
    const std::string prefixed = std::string("scipy_") + symbol;
    return Library::get<Pointer>(find(prefixed.c_str()) != nullptr ? prefixed.c_str() : symbol);
  }
};

struct Blas {
  Blas();

  BlasLibrary library;
  FERRY_IMPORT(cblas_sgemm);
  FERRY_IMPORT(cblas_dgemm);
  FERRY_IMPORT(openblas_get_config);
  FERRY_IMPORT(openblas_get_corename);
  FERRY_IMPORT(openblas_get_num_threads);
  FERRY_IMPORT(openblas_set_num_threads);
};

const Blas& blas();

/// To be locked around each GEMM call.
ShutdownGuard& blas_guard();

}  // namespace ferry::kernels::cpu
