#include "kernels/signals.h"

#include <pthread.h>

namespace ferry::kernels {
namespace {

/// Those that MPI and its network libraries take over.
constexpr std::array kTaken{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGINT, SIGTERM, SIGHUP};

}  // namespace

SignalHandlers::SignalHandlers() {
  static_assert(kTaken.size() == std::tuple_size_v<decltype(before_)>);
  for (std::size_t i = 0; i < kTaken.size(); ++i) sigaction(kTaken[i], nullptr, &before_[i]);
}

SignalHandlers::~SignalHandlers() {
  for (std::size_t i = 0; i < kTaken.size(); ++i) {
    struct sigaction now {};
    sigaction(kTaken[i], nullptr, &now);
    if (now.sa_handler != before_[i].sa_handler) sigaction(kTaken[i], &before_[i], nullptr);
  }
}

SignalsBlocked::SignalsBlocked() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF}) sigdelset(&blocked, own);
  pthread_sigmask(SIG_BLOCK, &blocked, &outer_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &outer_, nullptr); }

}  // namespace ferry::kernels
