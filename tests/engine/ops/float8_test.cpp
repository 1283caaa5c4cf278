// Tensors of 8-bit floats.
#include <cmath>
#include <numeric>

#include "tests/support/testing.h"

namespace ferry::testing {
namespace {

struct Float8Format {
  DType dtype;
  int mantissa_bits, bias, largest_code;

  /// From the format's definition, for a code from 0 to the largest.
  double value(int code) const {
    const int exponent = code >> mantissa_bits, mantissa = code % (1 << mantissa_bits);
    return std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  }
};

constexpr Float8Format kFloat8Formats[] = {{DType::f8_e4m3, 3, 7, 0x7E}, {DType::f8_e5m2, 2, 15, 0x7B}};

DEVICE_TEST("every code of an 8-bit float has its value, and numbers round to the nearest even one", "[fp8]") {
  for (const Float8Format& format : kFloat8Formats) {
    CAPTURE(format.dtype);
    std::vector<std::uint8_t> codes(format.largest_code + 1);
    std::iota(codes.begin(), codes.end(), 0);
    std::vector<double> values, given, wanted;
    for (const int code : codes) values.push_back(format.value(code));
    CHECK(holds(from_host(codes.data(), format.dtype, {std::ssize(codes)}, {.device = device}), values, 0));

    for (int code = 0; code < format.largest_code; ++code) {
      const double low = values[code], high = values[code + 1], middle = (low + high) / 2;
      given.insert(given.end(), {low, middle * (1 - 1e-6), middle, middle * (1 + 1e-6), -middle});
      wanted.insert(wanted.end(), {low, low, values[code + code % 2], high, -values[code + code % 2]});
    }
    const Tensor x = tensor(given, {std::ssize(given)}, {f32, device});
    CHECK(holds(x.to(format.dtype), wanted, 0));
    const auto round_trip = compile([&](const Tensor& v) { return v.to(format.dtype).to(f32); });
    CHECK(holds(round_trip(x), wanted, 0));
  }
}

DEVICE_TEST("what is too large for an 8-bit float becomes what it does in PyTorch", "[fp8]") {
  const Tensor x = tensor(std::vector{465.0, 61439.0, 61440.0, -kInf, kNan}, {5}, {f32, device});
  CHECK(holds(x.to(DType::f8_e4m3), {448, 448, 448, -448, kNan}, 0));
  CHECK(holds(x.to(DType::f8_e5m2), {448, 57344, kInf, -kInf, kNan}, 0));
}

DEVICE_TEST("8-bit floats move and take pointwise math, and the other kernels refuse them", "[fp8]") {
  const Tensor wide = reshape(arange(8, {f32, device}), {2, 4}), x = wide.to(DType::f8_e4m3);
  const auto moved = [](const Tensor& v) {
    return cat({flip(v, 1), index_select(v, 0, zeros({1}, {i64, v.device()})) * 2});
  };
  CHECK(moved(x).dtype() == x.dtype());
  CHECK(matches(moved(x), moved(wide), 0));
  CHECK(matches(comm::shard(x, comm::Group({devices[0], devices[1]})).to(device), wide, 0));
  CHECK(promote_types(DType::f8_e4m3, DType::f8_e5m2) == f16);
  CHECK(promote_types(DType::f8_e5m2, bf16) == bf16);
  CHECK(all(full({1}, 0.3, {x.dtype(), device}) == 0.3).item<bool>());
  CHECK(max(rand({200}, {DType::f8_e5m2, device})).item() == 0.875);

  CHECK_ERROR(linear(x, x), "linear", "f8_e4m3", ".to(bf16)");
  CHECK_ERROR(softmax(x, 1), "softmax", "f8_e4m3");
  CHECK_ERROR(Autocast(x.dtype()), "f8_e4m3", ".fp8 = true");
  const Autocast mixed(bf16);
  CHECK(matches(linear(x, x), linear(wide, wide), 0));
}

}  // namespace
}  // namespace ferry::testing
