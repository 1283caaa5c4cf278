#include <atomic>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/threads.h"
#include "tests/support/testing.h"

using namespace ferry::kernels;

TEST_CASE("OpenBLAS runs this processor's kernels", "[cpu]") {
  if (cpu::best_isa() == cpu::Isa::baseline) SKIP("the processor has no AVX2");
  CHECK(std::string(cpu::blas().openblas_get_corename()) != "Prescott");
}

TEST_CASE("parallel_for covers its range once, nests, and passes errors on", "[cpu][threads]") {
  std::atomic<std::int64_t> total = 0;
  cpu::parallel_for(100, 7, [&](std::int64_t begin, std::int64_t end) {
    cpu::parallel_for(end - begin, 2, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t i = first; i < last; ++i) total += begin + i;
    });
  });
  CHECK(total == 4950);
  const auto failing = [](std::int64_t begin, std::int64_t /*end*/) {
    if (begin == 50) throw ferry::Error("from a task");
  };
  CHECK_ERROR(cpu::parallel_for(100, 1, failing), "from a task");
}
