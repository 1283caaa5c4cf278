// What shapes that vary cost in calls of the driver.
#include <dlfcn.h>

#include <cstdlib>

#include "tests/driver/controls.h"
#include "tests/support/testing.h"

using namespace ferry;
using namespace ferry::testing;

namespace {

int driver_calls(const char* name) {
  if (std::getenv("FERRY_TEST_MACHINE") == nullptr) SKIP("this needs the stand-in driver; run ctest -R driver");
  void* count = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_driver_count");
  REQUIRE(count != nullptr);
  return reinterpret_cast<decltype(&stand_in_driver_count)>(count)(name);
}

int loaded_modules() { return driver_calls("cuModuleLoadData") - driver_calls("cuModuleUnload"); }

Tensor centred_rows(const Tensor& x) { return (x - mean(x, 0, true)) / x.size(0); }

}  // namespace

TEST_CASE("after the first shapes, a new one loads no kernel and does not wait", "[.][driver-shapes]") {
  (void)loaded_modules();
  const auto step = compile(centred_rows);
  const Tensor x = zeros({1000, 8}, {.device = cuda()});
  for (const std::int64_t rows : {1000, 301}) step(narrow(x, 0, 0, rows));
  const int loads = driver_calls("cuModuleLoadData"), waits = driver_calls("cuStreamSynchronize");
  for (std::int64_t rows = 2; rows < 1000; rows += 7) step(narrow(x, 0, 0, rows));
  CHECK(driver_calls("cuModuleLoadData") == loads);
  CHECK(driver_calls("cuStreamSynchronize") == waits);
  synchronize(cuda());
}

TEST_CASE("the kernels of evicted traces are unloaded, and those of kept ones are not", "[.][driver-shapes]") {
  const int before = loaded_modules();
  const Deterministic own_kernels;
  const auto kept = compile(centred_rows);
  const auto step = compile([](const Tensor& x) { return x + 1; });
  const Tensor x = zeros({700, 2}, {.device = cuda()});
  kept(x);
  for (std::int64_t rows = 1; rows < 700; ++rows) step(narrow(x, 0, 0, rows));
  CHECK(loaded_modules() - before < 300);
  CHECK_NOTHROW(kept(x));
  CHECK_NOTHROW(step(narrow(x, 0, 0, 1)));
  synchronize(cuda());
}
