// Runs a pointwise program on the CPU, a block of elements at a time: each instruction is one vectorised loop over
// registers that stay in the first-level cache, so memory is read and written once however long the program is.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "kernels/ops/map.h"

namespace ferry::kernels::cpu {

inline constexpr int64_t kBlock = 256;

/// `T` is the type that the program computes in. An interpreter belongs to one thread.
template <class T>
class Interpreter {
 public:
  /// `loop` iterates over `mapping.buffers()`; both must outlive the interpreter.
  Interpreter(const Mapping& mapping, const Loop& loop);

  /// Computes `count` iterations of the loop from `start`, at most kBlock.
  void evaluate(int64_t start, int64_t count);

  const T* result(std::size_t index) const { return values_[mapping_.program->results()[index]]; }

  /// Evaluates any number of iterations and writes the results to the outputs.
  void run(int64_t begin, int64_t end);

 private:
  /// An input that is not the same for every element.
  struct Varying {
    int input;
    bool in_place;  // it is read where it lies
    bool repeats;   // in each run of the innermost loop, as a bias does
    bool is_dense;  // each run is a stretch of T in memory
    int64_t held_from =
        -1;  // if it repeats, and its registers hold a whole block: the place in a run where that starts
  };

  T* registers(std::size_t value) { return registers_ + value * kBlock; }
  const T* block_of(Varying& varying, int64_t start, int64_t count);
  const T* load(std::size_t input, int64_t start, int64_t count);

  const Mapping& mapping_;
  const Loop& loop_;
  int64_t count_, run_;  // the iterations of the whole nest, and of its innermost loop
  SmallVector<const T*, 64> values_;
  SmallVector<Varying, 16> varying_;
  std::unique_ptr<T[]> spilled_;
  T* registers_;  // in `local_`, or else in `spilled_`
  alignas(64) std::array<T, 32 * kBlock> local_;
};

/// Converts `values` into `count` iterations of the loop over buffer `index`, from `start`.
template <class T>
void store(const T* values, const Buffer& buffer, const Loop& loop, std::size_t index, int64_t start, int64_t count);

}  // namespace ferry::kernels::cpu
