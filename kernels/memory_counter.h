#pragma once

#include <atomic>
#include <cstddef>
#include <string_view>

#include "kernels/backend.h"
#include "kernels/fail.h"

namespace ferry::kernels {

/// The bytes that a device has handed out, now and at most.
class MemoryCounter {
 public:
  void add(std::size_t bytes) {
    const std::size_t now = live_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    std::size_t peak = peak_.load(std::memory_order_relaxed);
    while (now > peak && !peak_.compare_exchange_weak(peak, now, std::memory_order_relaxed)) {
    }
  }
  void remove(std::size_t bytes) { live_.fetch_sub(bytes, std::memory_order_relaxed); }
  void reset_peak() { peak_ = live(); }
  std::size_t live() const { return live_.load(std::memory_order_relaxed); }
  std::size_t peak() const { return peak_.load(std::memory_order_relaxed); }

  [[noreturn]] void out_of_memory(std::string_view device, std::size_t wanted, std::size_t capacity) const {
    throw OutOfMemory(concat("out of memory on ", device, ": ", format_bytes(wanted), " were asked for, with ",
                             format_bytes(live()), " of its ", format_bytes(capacity),
                             " held by tensors; use a smaller batch, or drop tensors that are no longer needed"));
  }

 private:
  std::atomic<std::size_t> live_{0}, peak_{0};
};

}  // namespace ferry::kernels
