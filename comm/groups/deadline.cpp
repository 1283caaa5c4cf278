#include "comm/groups/deadline.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "engine/dispatch/interrupt.h"
#include "kernels/support/fail.h"
#include "kernels/support/signals.h"

namespace ferry::comm {
namespace {

std::atomic<double> timeout_seconds{600};

}  // namespace

void set_timeout(double seconds) {
  if (!(seconds > 0)) fail("set_timeout", "the timeout is ", seconds, " seconds; pass a positive number");
  timeout_seconds = seconds;
}

double timeout() { return timeout_seconds; }

bool Deadline::pause(double spin) const {
  constexpr double kOversleep = 0.02, kLongestNap = 5e-3, kUninterrupted = 0.1;
  const double waited = elapsed();
  if (waited < spin) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(kOversleep * waited, kLongestNap)));
  }
  if (waited > kUninterrupted && is_interrupted()) {
    seconds_ = waited;
    return false;
  }
  return waited <= seconds_;
}

Alarm::Alarm(std::string waiting, double seconds)
    : watcher_(kernels::quiet_thread([done = done_.get_future(), waiting = std::move(waiting), seconds] {
        constexpr double kYear = 3e7;  // an infinite timeout must not overflow the clock
        if (done.wait_for(std::chrono::duration<double>(std::min(seconds, kYear))) == std::future_status::ready) return;
        std::fprintf(stderr, "ferry: gave up after %g s of %s\n", seconds, waiting.c_str());
        std::fflush(stdout);
        std::_Exit(EXIT_FAILURE);
      })) {}

Alarm::~Alarm() {
  done_.set_value();
  watcher_.join();
}

}  // namespace ferry::comm
