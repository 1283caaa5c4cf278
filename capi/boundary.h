// What C's handles hold, and the boundary that no exception crosses.
#pragma once

#include <ferry/c_handles.h>
#include <ferry/files.h>
#include <ferry/group.h>
#include <ferry/optim.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/tensor/check.h"

struct ferry_tensor {
  ferry::Tensor value;
};

struct ferry_list {
  ferry_list() = default;
  explicit ferry_list(std::vector<ferry::Tensor> tensors) : tensors(std::move(tensors)) {}
  explicit ferry_list(const ferry::StateDict& state);

  /// Throws unless every tensor has a name of its own.
  ferry::StateDict by_name(std::string_view call) const;

  std::vector<ferry::Tensor> tensors;
  std::vector<std::string> names;  // may end early
};

struct ferry_group {
  ferry::comm::Group value;
};

struct ferry_optimizer {
  std::unique_ptr<ferry::optim::Optimizer> value;
};

namespace ferry::capi {

/// Leaves a message for `ferry_last_error`, without allocating.
ferry_status report(ferry_status status, std::string_view message) noexcept;

/// Likewise for the exception that is being handled.
ferry_status report_exception() noexcept;

/// Checks the arguments of one function of the C API.
class Checks {
 public:
  explicit Checks(const char* call) : call(call) {}

  template <class T>
  T& operator()(T* pointer, const char* name) const {
    if (pointer == nullptr) refuse_null(name);
    return *pointer;
  }

  template <class T>
  std::span<const T> array(const T* first, std::size_t count, const char* name) const {
    if (count > 0 && first == nullptr) refuse_null(name);
    return {first, count};
  }

  const Tensor& tensor(const ferry_tensor* handle) const { return (*this)(handle, "tensor").value; }
  std::string_view text(const char* text, const char* name) const { return &(*this)(text, name); }
  Device device(const char* name) const { return Device(text(name, "device")); }
  DType dtype(std::int64_t code) const;
  Shape shape(const std::int64_t* sizes, std::size_t dims, const char* name) const;

  [[noreturn]] void refuse_null(const char* name) const;

  const char* call;
};

/// Runs the body of the function `call`, which is given its `Checks`.
template <class Body>
ferry_status guarded(const char* call, const Body& body) noexcept {
  try {
    body(Checks(call));
    return FERRY_OK;
  } catch (...) {
    return report_exception();
  }
}

/// Null for an undefined tensor.
inline ferry_tensor* handle_of(const Tensor& tensor) { return tensor.defined() ? new ferry_tensor{tensor} : nullptr; }

}  // namespace ferry::capi
