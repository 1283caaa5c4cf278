// What every test uses.
#pragma once

#include <ferry/ferry.h>

#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <limits>
#include <string>
#include <vector>

namespace ferry::testing {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

using List = std::vector<Tensor>;
using Devices = std::vector<Device>;

Devices cpu_devices();

/// Four devices, which repeat if there are fewer. Skips the test if there is no GPU.
Devices gpu_devices();

/// The outcome of a comparison, which Catch2 prints as the reason when it fails.
struct Verdict {
  std::string problem;
  explicit operator bool() const { return problem.empty(); }
  friend std::ostream& operator<<(std::ostream& out, const Verdict& verdict);
};

/// Whether each element is within `tolerance` * (1 + |wanted|). NaN matches NaN.
Verdict holds(const Tensor& got, const std::vector<double>& wanted, double tolerance = 1e-6);

/// Likewise, and of the same shape. The two may differ in dtype and device.
Verdict matches(const Tensor& got, const Tensor& wanted, double tolerance = 1e-6);

/// Whether `call` throws a ferry::Error whose message has all of `words`.
Verdict refuses(const std::function<void()>& call, const std::vector<std::string>& words);

inline bool is_channels_last(const Tensor& x) { return x.to(channels_last).is_same(x) && !x.is_contiguous(); }

/// A folder that is removed at the end of the scope.
struct TemporaryFolder {
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::string path;
};

}  // namespace ferry::testing

/// CHECK_ERROR(expression, "words", "that the message", "must have")
#define CHECK_ERROR(expression, ...) CHECK(::ferry::testing::refuses([&] { (void)(expression); }, {__VA_ARGS__}))

/// A test case that runs on the CPU and on the GPU. Its body sees `devices`, four of them, and `device`, the first.
#define DEVICE_TEST(name, tags) FERRY_DEVICE_TEST(name, tags, INTERNAL_CATCH_UNIQUE_NAME(device_test))
#define FERRY_DEVICE_TEST(name, tags, body)                                                          \
  static void body(const ::ferry::testing::Devices&, const ::ferry::Device&);                        \
  TEST_CASE(name " (CPU)", tags) { body(::ferry::testing::cpu_devices(), ::ferry::cpu()); }          \
  TEST_CASE(name " (GPU)", tags "[gpu]") { body(::ferry::testing::gpu_devices(), ::ferry::cuda()); } \
  static void body([[maybe_unused]] const ::ferry::testing::Devices& devices,                        \
                   [[maybe_unused]] const ::ferry::Device& device)
