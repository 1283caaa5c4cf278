// The sizes, numbers and draws that a fused kernel takes at run time. The host works them out, once for each shape.
#pragma once

#include <string>
#include <variant>

#include "kernels/ir/binding.h"

namespace ferry::kernels::cuda {

/// A size, divided and rounded up.
struct Quotient {
  int64_t size, divisor = 1;
  bool is_fixed = false;  // whatever its factors are, as for a count of blocks that fills the GPU

  int64_t under(const Binding& binding) const { return ceil_div(is_fixed ? size : binding(size), divisor); }
  bool operator==(const Quotient&) const = default;
};

class OpenValues {
 public:
  explicit OpenValues(Binding open) : open_(std::move(open)) {}

  const Binding& open() const { return open_; }
  std::size_t count() const { return values_.size(); }

  /// Device code for it, where `p` is the kernel's parameter: a literal, unless it is open.
  std::string spell(const Quotient& size);
  std::string spell(double number);

  /// Never a literal, so that layers which differ only in their draws share a kernel.
  std::string spell_draw(std::uint64_t draw) { return "u64(" + place_of(draw) + ')'; }

  /// Each value as the 8 bytes that the kernel reads.
  std::vector<std::uint64_t> under(const Binding& binding) const;

 private:
  using Value = std::variant<Quotient, double, std::uint64_t>;

  std::string place_of(const Value& value);

  Binding open_;
  std::vector<Value> values_;
};

}  // namespace ferry::kernels::cuda
