#include "engine/compile/replay/launchers.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "kernels/support/immortal.h"
#include "kernels/support/signals.h"

namespace ferry::compiler {
namespace {

/// It is never destroyed. Between steps its thread sleeps, and holds nothing.
class LaunchThread {
 public:
  LaunchThread() {
    kernels::quiet_thread([this] {
      while (true) take()();
    }).detach();
  }

  static LaunchThread& of(const Device& gpu) {
    static auto& mutex = immortal<std::mutex>();
    static auto& threads = immortal<std::map<int, LaunchThread>>();
    const std::lock_guard lock(mutex);
    return threads[gpu.index()];
  }

  std::future<void> post(std::function<void()> launch) {
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
    return queue_.emplace_back(std::move(launch)).get_future();
  }

 private:
  std::packaged_task<void()> take() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return !queue_.empty(); });
    std::packaged_task<void()> next = std::move(queue_.front());
    queue_.pop_front();
    return next;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<void()>> queue_;
};

}  // namespace

Launchers::~Launchers() {
  for (const std::future<void>& launch : posted_) launch.wait();
}

void Launchers::post(const Device& gpu, std::function<void()> launch) {
  uses_threads_ ? posted_.push_back(LaunchThread::of(gpu).post(std::move(launch))) : launch();
}

void Launchers::wait() {
  for (const std::future<void>& launch : posted_) launch.wait();
  for (std::future<void>& launch : std::exchange(posted_, {})) launch.get();
}

}  // namespace ferry::compiler
