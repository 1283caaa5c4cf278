// Scopes that choose how the calling thread's ops compute. Other threads are not affected.
#pragma once

#include <ferry/dtype.h>

#include <optional>

namespace FERRY_PUBLIC ferry {

struct AutocastOptions {
  /// Runs the large matmuls of two matrices in FP8, forward and backward. docs/precision.md says which those are.
  bool fp8 = false;
};

/// In its scope, matmuls, convolutions and attention cast their floating inputs, other than f64, to bf16 or f16.
/// Weights and their gradients keep their own dtype. `Autocast exact(std::nullopt)` switches an outer scope off.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(std::optional<DType> dtype);
  [[nodiscard]] Autocast(std::optional<DType> dtype, const AutocastOptions& options);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  std::optional<DType> outer_;
  AutocastOptions outer_options_;
};

/// Empty where autocast is off.
std::optional<DType> autocast_dtype();

/// In its scope, a GPU may round the f32 operands of matmuls and convolutions to TF32, which has 11 significant bits,
/// for its tensor cores. An op's gradients follow the scope that the op ran in.
class AllowTf32 {
 public:
  [[nodiscard]] explicit AllowTf32(bool enabled = true);
  AllowTf32(const AllowTf32&) = delete;
  AllowTf32& operator=(const AllowTf32&) = delete;
  ~AllowTf32();

 private:
  bool outer_;
};

bool is_tf32_allowed();

/// In its scope, ops use only kernels that give the same bits on every run with the same hardware and libraries.
/// Keep it open over backward too.
class Deterministic {
 public:
  [[nodiscard]] explicit Deterministic(bool enabled = true);
  Deterministic(const Deterministic&) = delete;
  Deterministic& operator=(const Deterministic&) = delete;
  ~Deterministic();

 private:
  bool outer_;
};

bool is_deterministic();

}  // namespace ferry
