#include "kernels/cuda/codegen/open_values.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/codegen/pointwise.h"

namespace ferry::kernels::cuda {

std::string OpenValues::place_of(const Value& value) {
  const auto place = static_cast<std::size_t>(std::ranges::find(values_, value) - values_.begin());
  if (place == values_.size()) values_.push_back(value);
  return "p[kAddresses + " + std::to_string(place) + ']';
}

std::string OpenValues::spell(const Quotient& size) {
  return !size.is_fixed && open_.is_open(size.size) ? "u64(" + place_of(size) + ')' : std::to_string(size.under({}));
}

std::string OpenValues::spell(double number) {
  return open_.is_open(number) ? "open_number<T>(" + place_of(number) + ')' : cuda::spell({.constant = number});
}

std::vector<std::uint64_t> OpenValues::under(const Binding& binding) const {
  std::vector<std::uint64_t> words;
  words.reserve(values_.size());
  for (const Value& value : values_) {
    if (const auto* size = std::get_if<Quotient>(&value)) {
      words.push_back(size->under(binding));
    } else if (const auto* number = std::get_if<double>(&value)) {
      words.push_back(std::bit_cast<std::uint64_t>(binding(*number)));
    } else {
      words.push_back(std::get<std::uint64_t>(value));
    }
  }
  return words;
}

}  // namespace ferry::kernels::cuda
