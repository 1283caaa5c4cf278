#include "bench/scaling/timeline.h"

#include <ferry/create.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <stdexcept>

#ifdef FERRY_CUPTI_FILE
#include <cupti.h>
#include <dlfcn.h>
#endif

namespace bench {
namespace {

struct Kernel {
  std::uint64_t begin, end;  // nanoseconds
  std::uint64_t stream;
};

#ifdef FERRY_CUPTI_FILE

void* cupti() {
  static void* const library = dlopen(FERRY_CUPTI_FILE, RTLD_NOW);
  return library;
}

#define FERRY_CUPTI(function) reinterpret_cast<decltype(&(function))>(dlsym(cupti(), #function))

std::vector<Kernel> seen;

void lend_buffer(std::uint8_t** buffer, std::size_t* bytes, std::size_t* most_records) {
  *bytes = std::size_t{16} << 20;
  *buffer = static_cast<std::uint8_t*>(std::malloc(*bytes));
  *most_records = 0;
}

void read_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer, std::size_t /*bytes*/,
                 std::size_t filled) {
  const auto next = FERRY_CUPTI(cuptiActivityGetNextRecord);
  for (CUpti_Activity* activity = nullptr; next(buffer, filled, &activity) == CUPTI_SUCCESS;) {
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel9*>(activity);  // later versions only add fields
    seen.push_back({kernel.start, kernel.end, std::uint64_t{kernel.contextId} << 32 | kernel.streamId});
  }
  std::free(buffer);
}

std::vector<Kernel> watch(const std::function<void()>& work) {
  static const bool ready =
      cupti() != nullptr && FERRY_CUPTI(cuptiActivityRegisterCallbacks)(lend_buffer, read_buffer) == CUPTI_SUCCESS;
  if (!ready || FERRY_CUPTI(cuptiActivityEnable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) != CUPTI_SUCCESS) return {};
  seen.clear();
  work();
  FERRY_CUPTI(cuptiActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  FERRY_CUPTI(cuptiActivityFlushAll)(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  return seen;
}

#else

std::vector<Kernel> watch(const std::function<void()>& /*work*/) { return {}; }

#endif

/// `span` begins no earlier than any in the lane. It joins the last one if the gap is at most `gap`.
void append(Lane& lane, const Span& span, double gap = 0) {
  if (lane.empty() || span.begin > lane.back().end + gap) return lane.push_back(span);
  lane.back().end = std::max(lane.back().end, span.end);
}

}  // namespace

double total(const Lane& lane) {
  double seconds = 0;
  for (const Span& span : lane) seconds += span.end - span.begin;
  return seconds;
}

double overlap(const Lane& a, const Lane& b) {
  double seconds = 0;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end(); ++(i->end < j->end ? i : j)) {
    seconds += std::max(std::min(i->end, j->end) - std::max(i->begin, j->begin), 0.0);
  }
  return seconds;
}

std::optional<Timeline> record(const std::vector<ferry::Device>& devices, const std::function<void()>& work) {
  if (devices.front().is_cpu()) return std::nullopt;
  const auto wait = [&] {
    for (const ferry::Device& device : devices) synchronize(device);
  };
  wait();
  // A kernel on each device in turn comes first, and tells which streams are their compute streams.
  std::vector<Kernel> kernels = watch([&] {
    for (const ferry::Device& device : devices) {
      ferry::zeros({1}, {.device = device});
      wait();
    }
    work();
    wait();
  });
  if (kernels.size() <= devices.size()) return std::nullopt;
  std::sort(kernels.begin(), kernels.end(), [](const Kernel& a, const Kernel& b) { return a.begin < b.begin; });
  const auto first = kernels.begin() + std::ssize(devices);
  Timeline timeline{std::vector<Lane>(devices.size())};
  for (auto kernel = first; kernel != kernels.end(); ++kernel) {
    const Span span{static_cast<double>(kernel->begin - first->begin) / 1e9,
                    static_cast<double>(kernel->end - first->begin) / 1e9};
    const auto marker =
        std::find_if(kernels.begin(), first, [&](const Kernel& one) { return one.stream == kernel->stream; });
    append(marker == first ? timeline.communication : timeline.compute[marker - kernels.begin()], span);
    if (marker != first) append(timeline.any_compute, span);
    timeline.seconds = std::max(timeline.seconds, span.end);
  }
  return timeline;
}

void save_svg(const std::string& path, const Timeline& timeline, const std::string& title) {
  constexpr double kLeft = 110, kWidth = 800;
  constexpr std::size_t kTop = 34, kPitch = 26;
  const std::size_t lanes = timeline.compute.size() + 1, bottom = kTop + kPitch * lanes;
  const double scale = kWidth / timeline.seconds;
  std::ofstream out(path);
  out << std::fixed << std::setprecision(1) << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 920 "
      << bottom + 20 << "' font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='#fff'/>\n"
      << "<text x='10' y='20' font-size='14'>" << title << "</text>\n";
  for (std::size_t i = 0; i < lanes; ++i) {
    const bool computes = i < timeline.compute.size();
    const std::size_t top = kTop + kPitch * i;
    out << "<text x='10' y='" << top + 14 << "'>" << (computes ? "rank " + std::to_string(i) : "reductions")
        << "</text>\n<path fill='" << (computes ? "#0072b2" : "#d55e00") << "' d='";
    Lane drawn;
    for (const Span& span : computes ? timeline.compute[i] : timeline.communication) append(drawn, span, 0.5 / scale);
    for (const Span& span : drawn) {
      out << 'M' << kLeft + span.begin * scale << ' ' << top << "v20H" << kLeft + span.end * scale << "v-20z";
    }
    out << "'/>\n";
  }
  out << "<text x='" << kLeft << "' y='" << bottom + 10 << "'>0</text><text text-anchor='end' x='" << kLeft + kWidth
      << "' y='" << bottom + 10 << "'>" << timeline.seconds * 1e3 << " ms</text>\n</svg>\n";
  if (!out.flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace bench
