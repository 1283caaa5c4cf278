// cuDNN, opened on first use, and its graph API's descriptors.
#pragma once

#include <cudnn.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/runtime/may_tune.h"
#include "kernels/support/fail.h"
#include "kernels/support/immortal.h"
#include "kernels/support/shutdown_guard.h"

namespace ferry::kernels::cudnn {

inline constexpr const char* kAdvice =
    "install cuDNN 9 for this CUDA version and add its folder to LD_LIBRARY_PATH, or set FERRY_CUDNN=off to use slower "
    "kernels";

struct Api {
  Library library{"cuDNN", cuda::toolkit_files("cudnn", CUDNN_MAJOR), kAdvice};
  mutable ShutdownGuard guard{"cuDNN", ShutdownGuard::Closes::at_exit};
  FERRY_IMPORT(cudnnCreate);
  FERRY_IMPORT(cudnnSetStream);
  FERRY_IMPORT(cudnnGetVersion);
  FERRY_IMPORT(cudnnGetErrorString);
  FERRY_IMPORT(cudnnBackendCreateDescriptor);
  FERRY_IMPORT(cudnnBackendDestroyDescriptor);
  FERRY_IMPORT(cudnnBackendSetAttribute);
  FERRY_IMPORT(cudnnBackendGetAttribute);
  FERRY_IMPORT(cudnnBackendFinalize);
  FERRY_IMPORT(cudnnBackendExecute);
};

/// Throws if it cannot be loaded.
const Api& api();

/// A call into cuDNN failed. While a plan is being made, that only means "not this way".
struct Refusal : Error {
  using Error::Error;
};

/// `what` completes "cuDNN failed while ...".
void check(cudnnStatus_t status, const char* what);

/// The use of a device's handle: for its life the device is current, other threads wait, and work goes to `stream`.
class Session {
 public:
  explicit Session(CudaStream& stream);

  /// Null if the user has switched cuDNN off, which is noted as a refusal.
  cudnnHandle_t handle() const { return handle_; }
  CudaStream& stream() const { return stream_; }

 private:
  CudaStream& stream_;
  cuda::Current current_;
  std::unique_lock<ShutdownGuard> inside_;
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_ = nullptr;
};

/// The session's device's plan for `problem`. If it is new, `make()` gives a pointer to one or throws a Refusal; either
/// is remembered. Null if there is no plan. It lasts as long as the session.
template <class Plan, class Problem, class Make>
const Plan* find_plan(const Session& session, const Problem& problem, const Make& make) {
  constexpr std::size_t kMostPlans = 4096;
  struct Entry {
    std::unique_ptr<Plan> plan;
    std::string refusal;
    bool is_passing = true;  // only shapes of a shared plan have used it, and no graph has
  };
  if (session.handle() == nullptr) return nullptr;
  static auto& devices = immortal<std::array<std::map<Problem, Entry>, kMaxDevices>>();
  auto& known = devices[session.stream().gpu().index()];
  Stream& compute = session.stream().gpu().compute();
  auto found = known.find(problem);
  if (found == known.end()) {
    if (known.size() >= kMostPlans) {
      compute.synchronize();  // a plan may own the code of a queued kernel
      std::erase_if(known, [](const auto& entry) { return entry.second.is_passing; });
      if (known.size() > kMostPlans / 2) known.clear();
    }
    Entry entry;
    try {
      entry.plan = make();
    } catch (const Refusal& refusal) {
      entry.refusal = concat(refusal.what(), "; a newer cuDNN may take it, or try other sizes or options");
    }
    found = known.emplace(problem, std::move(entry)).first;
  }
  if (may_tune || &session.stream() != &compute) found->second.is_passing = false;
  if (found->second.plan == nullptr) activity().refuse(found->second.refusal);
  return found->second.plan.get();
}

/// An object of the graph API. Copies share it, and it keeps alive the descriptors that it was given.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  Descriptor& set_all(Name name, Type type, std::size_t count, const void* values);
  Descriptor& set(Name name, const Descriptor& part);
  Descriptor& set(Name name, std::span<const std::int64_t> values) {
    return set_all(name, CUDNN_TYPE_INT64, values.size(), values.data());
  }
  template <class T>
  Descriptor& set(Name name, Type type, const T& value) {
    return set_all(name, type, 1, &value);
  }
  Descriptor& finalize();

  /// Reads up to `most` values, and returns how many there were.
  std::size_t get_all(Name name, Type type, std::size_t most, void* values) const;
  std::int64_t get(Name name) const;
  std::vector<Descriptor> get_parts(Name name, cudnnBackendDescriptorType_t type, std::size_t most) const;

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> raw_;
};

}  // namespace ferry::kernels::cudnn
