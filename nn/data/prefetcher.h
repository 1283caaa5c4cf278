// A bounded, ordered queue that background threads fill.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "engine/dispatch/interrupt.h"
#include "engine/dispatch/threads.h"

namespace ferry {

/// Makes items ahead of their use. The workers take turns to get the next task, and turn tasks into items side by side.
/// The items come out in the order of their tasks. With no workers, `take` does it all.
template <class Task, class Item>
class Prefetcher {
 public:
  /// `next_task` returns nothing at the end, and is not called after that or after it throws. At most `depth` items for
  /// each worker are ready or being made.
  Prefetcher(std::size_t workers, std::size_t depth, std::function<std::optional<Task>()> next_task,
             std::function<Item(Task)> make)
      : capacity_(workers * depth), next_task_(std::move(next_task)), make_(std::move(make)) {
    try {
      workers_.reserve(workers);
      while (workers_.size() < workers) workers_.push_back(quiet_thread([this] { work(); }));
    } catch (...) {
      stop();
      throw;
    }
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() { stop(); }

  /// Returns true once `take` will not wait for a worker, or false if the host has interrupted the wait.
  bool wait() {
    constexpr std::chrono::milliseconds kPollInterval(100);
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPollInterval, [this] { return workers_.empty() || ready_.contains(taken_); })) {
      if (is_interrupted()) return false;
    }
    return true;
  }

  /// The next item, or nothing at the end; do not ask again after that. An exception comes in its item's place.
  std::optional<Item> take() {
    if (workers_.empty()) {
      std::optional<Task> task = next_task_();
      return task ? std::optional(make_(std::move(*task))) : std::nullopt;
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return ready_.contains(taken_); });
    Outcome outcome = std::move(ready_.extract(taken_++).mapped());
    changed_.notify_all();
    if (outcome.error) std::rethrow_exception(outcome.error);
    return std::move(outcome.item);
  }

 private:
  struct Outcome {
    std::optional<Item> item;
    std::exception_ptr error;
  };

  template <class Change>
  void update(const Change& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  void stop() {
    update([this] { stopped_ = true; });
    for (std::thread& worker : workers_) worker.join();
  }

  /// The number of the next item, once there is room for it.
  std::optional<std::size_t> wait_for_room() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return begun_ - taken_ < capacity_ || stopped_; });
    return stopped_ ? std::nullopt : std::optional(begun_++);
  }

  void work() {
    while (true) {
      std::unique_lock turn(turn_);
      const std::optional<std::size_t> number = wait_for_room();
      if (!number) return;
      Outcome outcome;
      try {
        if (std::optional<Task> task = next_task_()) {
          turn.unlock();
          outcome.item = make_(std::move(*task));
        }
      } catch (...) {
        outcome.error = std::current_exception();
      }
      update([&] {
        stopped_ = stopped_ || !outcome.item;
        ready_.emplace(*number, std::move(outcome));
      });
    }
  }

  std::size_t capacity_;
  std::function<std::optional<Task>()> next_task_;
  std::function<Item(Task)> make_;
  std::mutex turn_;   // held while a worker gets its task
  std::mutex mutex_;  // for what follows
  std::condition_variable changed_;
  std::map<std::size_t, Outcome> ready_;
  std::size_t begun_ = 0, taken_ = 0;
  bool stopped_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace ferry
