// One fusion can stand for many shapes. A size that is left open is written as a *placeholder*, a prime that divides no
// other size, so each count, stride and offset shows by its factors how it depends on that size. A number that is left
// open, such as a mean's divisor, has a placeholder too.
#pragma once

#include <functional>

#include "kernels/ir/fusion.h"

namespace ferry::kernels {

/// The values that the placeholders have in one shape. No size is larger than its placeholder.
struct Binding {
  template <class T>
  struct Pair {
    T placeholder, value;
  };

  std::vector<Pair<int64_t>> sizes = {};
  std::vector<Pair<double>> numbers = {};

  bool is_open(int64_t size) const;
  bool is_open(double number) const;
  bool is_open(const StridedAccess& access) const;

  int64_t operator()(int64_t size) const;
  double operator()(double number) const;
  StridedAccess operator()(const StridedAccess& access) const;

  /// Puts the values in the place of the placeholders.
  void apply(Fusion& fusion) const;
};

using AccessPairs = std::vector<std::pair<StridedAccess, StridedAccess>>;

/// If set, `may_overlap` adds each pair in one block that it finds disjoint. With placeholders that is only a guess.
inline thread_local constinit AccessPairs* found_disjoint = nullptr;

/// A kernel that takes its open sizes and numbers at run time. Given a binding, and its bundle with that applied, it
/// returns the kernel of that shape, and compiles nothing.
using OpenKernel = std::function<std::unique_ptr<const FusedKernel>(const Binding&, const Bundle&)>;

/// `build_fused` for bundles with the placeholders of `open`. The CPU's interpreter needs no such thing.
std::vector<OpenKernel> build_open(CudaStream& stream, std::span<const Bundle* const> bundles, const Binding& open);

}  // namespace ferry::kernels
