// Padding and the ops of <ferry/rearrange.h>: their values, their memory and what they refuse.
#include "tests/support/testing.h"

namespace ferry::testing {

DEVICE_TEST("pad reflects, replicates and wraps", "[rearrange]") {
  const Tensor x = tensor({1, 2, 3}).to(device);
  CHECK(holds(pad(x, {2, 1}, PadMode::constant), {0, 0, 1, 2, 3, 0}));
  CHECK(holds(pad(x, {2, 1}, PadMode::reflect), {3, 2, 1, 2, 3, 2}));
  CHECK(holds(pad(x, {2, 1}, PadMode::replicate), {1, 1, 1, 2, 3, 3}));
  CHECK(holds(pad(x, {2, 1}, PadMode::circular), {2, 3, 1, 2, 3, 1}));
  CHECK(holds(pad(x, {-2, 2}, PadMode::reflect), {3, 2, 1}));
  CHECK(holds(pad(x, {-1, 2}, PadMode::circular), {2, 3, 2, 3}));
  const Tensor image = ones({2, 3, 4, 4}, {.device = device}).to(channels_last);
  for (const PadMode mode : {PadMode::reflect, PadMode::replicate, PadMode::circular}) {
    CHECK(is_channels_last(pad(image, {1, 1, 1, 1}, mode)));
    CHECK_ERROR(pad(slice(x, 0, 3), {0, 1}, mode), "pad", "has 0");
  }
  CHECK_ERROR(pad(x, {3, 0}, PadMode::reflect), "pad", "takes 4 entries", "has 3");
  CHECK_ERROR(pad(x, {0, 4}, PadMode::circular), "pad", "takes 4 entries");
  CHECK_ERROR(pad(x, {1}, PadMode::reflect), "pad", "pair");
}

DEVICE_TEST("padding only the width keeps an image channels-last", "[rearrange]") {
  const Tensor image = reshape(arange(8, {f32, device}), {1, 2, 2, 2}).to(channels_last);
  for (const Shape& widths : {Shape{1, 0}, Shape{1, 0, 0, 0}}) {
    const Tensor padded = pad(image, widths, PadMode::reflect);
    CHECK(is_channels_last(padded));
    CHECK(holds(padded, {1, 0, 1, 3, 2, 3, 5, 4, 5, 7, 6, 7}));
  }
}

DEVICE_TEST("a diagonal is a view, and the other rearrangements are copies", "[rearrange]") {
  const Tensor x = reshape(arange(6, {f32, device}), {2, 3});
  const List copies{diag(x), roll(x, 0), tile(x, {}), unfold(x, 1, 3, 1), pad(x, {0, 0}, PadMode::reflect)};
  for (const Tensor& copy : copies) copy.fill_(-1);
  diagonal(transpose(x, 0, 1), -1) += 10;
  CHECK(holds(x, {0, 11, 2, 3, 4, 15}));
  CHECK(holds(diag(x[0], -1), {0, 0, 0, 0, 0, 0, 0, 0, 0, 11, 0, 0, 0, 0, 2, 0}));
  CHECK(holds(roll(x, 1), {15, 0, 11, 2, 3, 4}));
  CHECK(holds(unfold(x[0], 0, 2, 1), {0, 11, 11, 2}));
  CHECK(holds(rectangular_eye(1, 3, {.device = device}), {1, 0, 0}));
  const List grid = meshgrid({x[0], select(x, 1, 0)}, GridIndexing::xy);
  CHECK((grid[0].shape() == Shape{2, 3} && holds(grid[1], {0, 0, 0, 3, 3, 3})));
  const List pieces = tensor_split(x[0], 4);
  CHECK((pieces.size() == 4 && holds(pieces[2], {2}) && pieces[3].numel() == 0));
}

TEST_CASE("extreme offsets, shifts and steps do not overflow", "[rearrange][sizes]") {
  const Tensor x = reshape(arange(6), {2, 3});
  for (const std::int64_t far : {INT64_MAX, INT64_MIN}) CHECK(diagonal(x, far).numel() == 0);
  CHECK(holds(roll(x[0], INT64_MAX, 0), {2, 0, 1}));
  CHECK(holds(roll(x[0], INT64_MIN, 0), {2, 0, 1}));
  CHECK(holds(unfold(x[0], 0, 2, INT64_MAX), {0, 1}));
  CHECK(diff(x, INT64_MAX).shape() == Shape{2, 0});
}

TEST_CASE("the rearrangements refuse bad dims and sizes, by name", "[rearrange][errors]") {
  const Tensor x = ones({2, 3});
  CHECK_ERROR(movedim(x, {0, 1}, 0), "movedim", "as many");
  CHECK_ERROR(movedim(x, {0, -2}, {0, 1}), "movedim", "twice");
  CHECK_ERROR(diagonal(x, 0, 1, -1), "diagonal", "different");
  CHECK_ERROR(diagonal(x[0]), "diagonal", "out of range");
  CHECK_ERROR(diag_embed(ones({})), "diag_embed", "0-d");
  CHECK_ERROR(diag(ones({1, 1, 1})), "diag", "1 or 2 dims");
  CHECK_ERROR(tensor_split(x, 0), "tensor_split", "1 or more");
  CHECK_ERROR(meshgrid({x}), "meshgrid", "[2, 3]");
  CHECK_ERROR(tile(x, {-1}), "tile", "negative");
  CHECK_ERROR(roll(x, {1, 1}), "roll", "a shift for each dim");
  CHECK_ERROR(unfold(x, 1, 4, 1), "unfold", "0 to 3");
}

}  // namespace ferry::testing
