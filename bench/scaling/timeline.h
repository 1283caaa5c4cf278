// When each GPU ran kernels, as CUPTI saw it.
#pragma once

#include <ferry/device.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace bench {

/// In seconds from the first kernel.
struct Span {
  double begin, end;
};

/// Spans in order that do not overlap.
using Lane = std::vector<Span>;

double total(const Lane& lane);

/// The time for which both are busy.
double overlap(const Lane& a, const Lane& b);

struct Timeline {
  std::vector<Lane> compute;  // for each device
  Lane any_compute = {};
  Lane communication = {};  // the kernels of all other streams
  double seconds = 0;
};

/// Empty on CPUs, and without CUPTI.
std::optional<Timeline> record(const std::vector<ferry::Device>& devices, const std::function<void()>& work);

void save_svg(const std::string& path, const Timeline& timeline, const std::string& title);

}  // namespace bench
