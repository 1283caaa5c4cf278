#include "examples/common/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace example {

Progress::Progress(std::string label, std::int64_t steps)
    : label_(std::move(label)), steps_(std::max<std::int64_t>(steps, 1)), terminal_(isatty(STDOUT_FILENO) != 0) {}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Progress::step(const ferry::Tensor& loss) {
  constexpr std::int64_t kWidth = 30, kLines = 5;
  const bool last = ++done_ == steps_;
  const bool due = terminal_ ? seconds() - drawn_at_ > 0.1 : done_ * kLines / steps_ != (done_ - 1) * kLines / steps_;
  if (!due && !last) return;
  const double value = loss.item();
  drawn_at_ = seconds();
  std::string bar(std::min(kWidth * done_ / steps_, kWidth), '#');
  bar.resize(kWidth, '.');
  std::printf("%s%s [%s] %lld/%lld  loss %.4f  %.1f s%s", terminal_ ? "\r" : "", label_.c_str(), bar.c_str(),
              static_cast<long long>(done_), static_cast<long long>(steps_), value, drawn_at_,
              terminal_ && !last ? " " : "\n");
  std::fflush(stdout);
}

}  // namespace example
