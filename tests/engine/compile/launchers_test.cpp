// The threads that launch graphs. They need no GPU, only its number.
#include "engine/compile/replay/launchers.h"

#include <array>
#include <latch>
#include <thread>

#include "tests/support/testing.h"

namespace ferry::testing {

TEST_CASE("each GPU's graphs are launched in order, by a thread of its own", "[compile][threads]") {
  std::latch all_are_launching(3);
  std::array<std::vector<int>, 3> launched;
  compiler::Launchers launchers(true);
  for (const int graph : {0, 1}) {
    for (int gpu = 0; gpu < 3; ++gpu) {
      launchers.post(cuda(gpu), [&, graph, gpu] {
        if (graph == 0) all_are_launching.arrive_and_wait();
        launched[gpu].push_back(graph);
        if (gpu == 1) throw Error("graph " + std::to_string(graph));
      });
    }
  }
  CHECK_ERROR(launchers.wait(), "graph 0");
  for (const std::vector<int>& graphs : launched) CHECK(graphs == std::vector{0, 1});

  std::thread::id launcher;
  compiler::Launchers(false).post(cuda(), [&] { launcher = std::this_thread::get_id(); });
  CHECK(launcher == std::this_thread::get_id());
}

}  // namespace ferry::testing
