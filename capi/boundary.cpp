// Errors, lists, and the calls that concern the library as a whole.
#include "capi/boundary.h"

#include <ferry/host.h>
#include <ferry/random.h>

#include <array>
#include <new>
#include <tuple>

namespace ferry::capi {
namespace {

thread_local std::array<char, 2048> last_error{};

}  // namespace

ferry_status report(ferry_status status, std::string_view message) noexcept {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

ferry_status report_exception() noexcept {
  try {
    throw;
  } catch (const OutOfMemory& error) {
    return report(FERRY_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return report(FERRY_OUT_OF_MEMORY, "the host is out of memory; free some, and try again");
  } catch (const std::exception& error) {
    return report(FERRY_ERROR, error.what());
  } catch (...) {
    return report(FERRY_ERROR, "a callback threw an exception; return a status instead");
  }
}

DType Checks::dtype(std::int64_t code) const {
  static_assert(FERRY_BOOL == int(boolean) && FERRY_U8 == int(u8) && FERRY_I32 == int(i32) && FERRY_I64 == int(i64) &&
                FERRY_F16 == int(f16) && FERRY_BF16 == int(bf16) && FERRY_F32 == int(f32) && FERRY_F64 == int(f64) &&
                FERRY_I8 == int(DType::i8) && FERRY_I16 == int(DType::i16) && FERRY_U16 == int(DType::u16) &&
                FERRY_U32 == int(DType::u32) && FERRY_F8_E4M3 == int(DType::f8_e4m3) &&
                FERRY_F8_E5M2 == int(DType::f8_e5m2) && FERRY_F8_E5M2 + 1 == detail::kDTypeCount);
  if (code < 0 || code >= detail::kDTypeCount)
    fail(call, code, " is not a dtype; use one from FERRY_BOOL to FERRY_F8_E5M2");
  return static_cast<DType>(code);
}

Shape Checks::shape(const std::int64_t* sizes, std::size_t dims, const char* name) const {
  const std::span all = array(sizes, dims, name);
  return {all.begin(), all.end()};
}

void Checks::refuse_null(const char* name) const {
  fail(call, '`', name, "` is null; pass a valid pointer, and check the status of the call that was to give it");
}

}  // namespace ferry::capi

namespace ferry::detail {

const Tensor& CHandles::tensor(const ferry_tensor& handle) { return handle.value; }
ferry_tensor* CHandles::make(const Tensor& tensor) { return capi::handle_of(tensor); }
DType CHandles::dtype(const char* call, ferry_dtype code) { return capi::Checks(call).dtype(code); }
ferry_status CHandles::report_exception() noexcept { return capi::report_exception(); }

ferry_list* CHandles::make(const std::vector<std::pair<std::string, Tensor>>& named) {
  auto list = std::make_unique<ferry_list>();
  for (const auto& [name, tensor] : named) {
    list->names.push_back(name);
    list->tensors.push_back(tensor);
  }
  return list.release();
}

}  // namespace ferry::detail

using namespace ferry;
using namespace ferry::capi;

ferry_list::ferry_list(const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    names.push_back(name);
    tensors.push_back(tensor);
  }
}

StateDict ferry_list::by_name(std::string_view call) const {
  StateDict state;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (i >= names.size() || names[i].empty() || !state.emplace(names[i], tensors[i]).second) {
      fail(call, "entry ", i, " of the list has no name of its own; give each one with ferry_list_append");
    }
  }
  return state;
}

namespace {

const ferry_list& with_entry(const Checks& need, const ferry_list* list, std::size_t index) {
  const std::size_t size = need(list, "list").tensors.size();
  if (index >= size) fail(need.call, "the index is ", index, " and the list has ", size, " entries; use a lower one");
  return *list;
}

}  // namespace

const char* ferry_last_error() { return last_error.data(); }
const char* ferry_version() { return version().data(); }  // of a literal, so it ends in a zero

ferry_status ferry_set_num_threads(int count) {
  return guarded(__func__, [&](Checks /*need*/) { set_num_threads(count); });
}

ferry_status ferry_manual_seed(uint64_t seed) {
  return guarded(__func__, [&](Checks /*need*/) { manual_seed(seed); });
}

ferry_status ferry_cuda_device_count(int* count) {
  return guarded(__func__, [&](Checks need) {
    int& result = need(count, "count");
    result = cuda_device_count();
  });
}

ferry_status ferry_synchronize(const char* device) {
  return guarded(__func__, [&](Checks need) { synchronize(need.device(device)); });
}

ferry_status ferry_set_memory_limit(const char* device, size_t bytes) {
  return guarded(__func__, [&](Checks need) {
    set_memory_limit(need.device(device), bytes == SIZE_MAX ? std::nullopt : std::optional(bytes));
  });
}

ferry_status ferry_memory_stats(const char* device, size_t* live, size_t* peak, size_t* reserved) {
  return guarded(__func__, [&](Checks need) {
    const MemoryStats stats = memory_stats(need.device(device));
    std::tie(need(live, "live"), need(peak, "peak"), need(reserved, "reserved")) =
        std::tie(stats.live_bytes, stats.peak_bytes, stats.reserved_bytes);
  });
}

ferry_status ferry_empty_cache(const char* device) {
  return guarded(__func__, [&](Checks need) { empty_cache(need.device(device)); });
}

ferry_status ferry_list_new(ferry_tensor* const* tensors, size_t count, ferry_list** list) {
  return guarded(__func__, [&](Checks need) {
    ferry_list*& result = need(list, "list");
    std::vector<Tensor> held;
    for (const ferry_tensor* tensor : need.array(tensors, count, "tensors")) held.push_back(need.tensor(tensor));
    result = new ferry_list(std::move(held));
  });
}

ferry_status ferry_list_append(ferry_list* list, const char* name, const ferry_tensor* tensor) {
  return guarded(__func__, [&](Checks need) {
    ferry_list& grown = need(list, "list");
    const Tensor& added = need.tensor(tensor);
    grown.names.resize(grown.tensors.size());  // so it does no harm if only the name gets in
    grown.names.emplace_back(need.text(name, "name"));
    grown.tensors.push_back(added);
  });
}

ferry_status ferry_list_size(const ferry_list* list, size_t* size) {
  return guarded(__func__, [&](Checks need) { need(size, "size") = need(list, "list").tensors.size(); });
}

ferry_status ferry_list_get(const ferry_list* list, size_t index, ferry_tensor** tensor) {
  return guarded(__func__, [&](Checks need) {
    ferry_tensor*& result = need(tensor, "tensor");
    result = handle_of(with_entry(need, list, index).tensors[index]);
  });
}

ferry_status ferry_list_name(const ferry_list* list, size_t index, const char** name) {
  return guarded(__func__, [&](Checks need) {
    const std::vector<std::string>& names = with_entry(need, list, index).names;
    need(name, "name") = index < names.size() ? names[index].c_str() : "";
  });
}

void ferry_list_free(ferry_list* list) { delete list; }
