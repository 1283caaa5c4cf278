// What ferry::models needs to add functions to the C API. It is not for users.
#pragma once

#include <ferry/c.h>
#include <ferry/tensor.h>

#include <string>
#include <utility>
#include <vector>

namespace FERRY_PUBLIC ferry {
namespace detail {

struct CHandles {
  static const Tensor& tensor(const ferry_tensor& handle);
  static ferry_tensor* make(const Tensor& tensor);
  static ferry_list* make(const std::vector<std::pair<std::string, Tensor>>& named);
  static DType dtype(const char* call, ferry_dtype code);

  /// Leaves the exception that is being handled for `ferry_last_error`.
  static ferry_status report_exception() noexcept;
};

}  // namespace detail
}  // namespace ferry
