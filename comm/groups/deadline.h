// Bounds on waiting for other ranks.
#pragma once

#include <ferry/group.h>

#include <chrono>
#include <future>
#include <string>
#include <thread>

namespace ferry::comm {

/// The user's timeout, counted from now.
class Deadline {
 public:
  double seconds() const { return seconds_; }
  double elapsed() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }
  bool has_passed() const { return elapsed() > seconds_; }

  /// For a polling loop: yields or sleeps, and returns false once the time is up. It only yields for the first `spin`
  /// seconds, since a sleep would cost ranks that are in step more than the wait itself.
  /// An interrupt ends the time early.
  bool pause(double spin = 1e-3) const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  mutable double seconds_ = timeout();
};

/// For a vendor's call that can be neither polled nor interrupted: if the scope outlasts `seconds`, the process ends
/// with a message that completes "gave up after 5 s of ...".
class Alarm {
 public:
  explicit Alarm(std::string waiting, double seconds = timeout());
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;
  ~Alarm();

 private:
  std::promise<void> done_;
  std::thread watcher_;
};

}  // namespace ferry::comm
