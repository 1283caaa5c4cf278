#include "comm/transports/watchdog.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <thread>

#include "kernels/cuda/gpu.h"
#include "kernels/immortal.h"

namespace ferry::comm {
namespace {

class Watchdog {
 public:
  struct Entry {
    Watched* work;
    std::string_view call;
    kernels::Fence done;
    Deadline deadline = {};
  };

  void add(Entry entry) {
    const std::lock_guard lock(mutex_);
    arrived_.push_back(std::move(entry));
  }

  /// Peers may still need what this process has queued, and the thread must be gone before the driver shuts down.
  void drain() {
    if (getpid() != owner_) return;  // a forked child has no such thread
    const Alarm alarm("waiting at exit for NCCL to finish or abort", 2 * timeout());
    draining_ = true;
    thread_.join();
  }

 private:
  static bool is_over(const Entry& entry) {
    const kernels::cuda::Current current(entry.done->stream.gpu());
    return kernels::cuda::driver().cuEventQuery(entry.done->handle) != CUDA_ERROR_NOT_READY ||
           !entry.work->look_after(entry.call, entry.deadline);
  }

  void patrol() {
    std::list<Entry> watched;
    for (bool last = false; !last || !watched.empty();) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      last = draining_;
      {
        const std::lock_guard lock(mutex_);
        watched.splice(watched.end(), arrived_);
      }
      watched.remove_if(is_over);
    }
  }

  std::mutex mutex_;
  std::list<Entry> arrived_;
  std::atomic<bool> draining_{false};
  pid_t owner_ = getpid();
  std::thread thread_{[this] { patrol(); }};
};

}  // namespace

void watch(Watched& work, std::string_view call, kernels::Fence done) {
  static auto& watchdog = immortal<Watchdog>();
  [[maybe_unused]] static const int registered = std::atexit([] { watchdog.drain(); });
  watchdog.add({&work, call, std::move(done)});
}

}  // namespace ferry::comm
