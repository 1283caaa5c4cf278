// The workloads' steps, eager and compiled, under Google Benchmark.
#include "bench/common/timing.h"
#include "bench/steps/workloads.h"

int main(int argc, char** argv) {
  for (const bench::Recipe& recipe : bench::recipes()) {
    for (const ferry::Device& device : {ferry::cpu(), ferry::cuda()}) {
      if (device.is_cpu() && recipe.name != "toy" && recipe.name != "mlp") continue;  // the others take minutes
      const auto eager = [=] { return [workload = recipe.make(device)] { workload.step(); }; };
      bench::add(recipe.name, device, recipe.calls, [=] { return bench::Case{eager()}; });
      bench::add("compiled_" + recipe.name, device, recipe.calls, [=] { return bench::Case{ferry::compile(eager())}; });
    }
  }
  return bench::run(argc, argv);
}
