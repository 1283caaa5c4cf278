// Finds a kernel, compiling it if it is new, and queues it.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>

#include "kernels/cuda/device/params/loop.cuh"
#include "kernels/cuda/runtime/compiler.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/ir/loop.h"

struct CUfunc_st;

namespace ferry::kernels::cuda {

using Kernel = CUfunc_st*;

/// Null unless this process has loaded a kernel under `key`.
Kernel find_kernel(CudaStream& stream, const std::string& key);
Kernel add_kernel(CudaStream& stream, const std::string& key, const Cubin& cubin);

/// The kernel that this process knows under `key`. `source` is called only if it is new.
Kernel load_kernel(CudaStream& stream, const std::string& key, const std::function<KernelSource()>& source);

/// The struct from device/params/ that a launch passes.
struct ParamsType {
  const std::type_info* type;
  std::size_t bytes;

  template <class Params>
  static ParamsType of() {
    static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= 32764, "no kernel can take this");
    return {.type = &typeid(Params), .bytes = sizeof(Params)};
  }

  /// `source`, which now compiles only if its kernel's one parameter is this struct, at the size that it has here.
  KernelSource required_of(KernelSource source) const;

  /// Makes a kernel's key differ by struct, so that no launch finds a kernel that was checked against another.
  void add_to(std::string& key) const;
};

/// A kernel of cuda/device/`file`.
Kernel load_kernel(CudaStream& stream, std::string_view file, const std::string& entry, ParamsType params);

/// One template argument as text: a dtype, an integer, a bool or a string.
class TemplateArgument {
 public:
  template <class T>
  explicit TemplateArgument(const T& argument) {
    if constexpr (std::is_same_v<T, DType>) {
      text_ = to_string(argument);
    } else if constexpr (std::is_same_v<T, bool>) {
      text_ = argument ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
      text_ = {digits_, std::to_chars(digits_, std::end(digits_), argument).ptr};
    } else {
      text_ = argument;
    }
  }
  TemplateArgument(const TemplateArgument&) = delete;

  std::string_view text() const { return text_; }

 private:
  char digits_[20];
  std::string_view text_;
};

std::string instance_of(std::string_view name, std::initializer_list<TemplateArgument> arguments);

/// Spells `name<arguments...>`.
template <class... Arguments>
std::string instance(std::string_view name, const Arguments&... arguments) {
  return instance_of(name, {TemplateArgument(arguments)...});
}

struct Extent {
  int64_t x = 1, y = 1;
};

/// Blocks that wait for one another must all be on the GPU together.
enum class Blocks { independent, together };

/// When a kernel in a graph starts. One that may start early calls device::wait_for_earlier_kernels.
enum class Start {
  in_order,     // after the kernels before it have ended
  early,        // as soon as they let it, since it has memory to fetch
  among_early,  // likewise, but only so that early kernels behind it can: that is, if the graph has had one
};

struct Placement {
  Start start = Start::in_order;
  int cluster = 1;  // neighbouring blocks along x that reach one another's shared memory, from sm_90 on
};

/// What Start means for this thread's launches. Only the recording of a graph changes it.
struct EarlyStarts {
  bool allowed = false, begun = false;

  static EarlyStarts& of_thread();
};

/// An empty grid launches nothing.
void launch_with(CudaStream& stream, Kernel kernel, Extent grid, Extent block, void** arguments,
                 Blocks blocks = Blocks::independent, std::size_t shared_bytes = 0, Placement placement = {});

struct LaunchConfig {
  Extent grid, block;
  Blocks blocks = Blocks::independent;
  std::size_t shared_bytes = 0;
  Placement placement = {};
};

/// Queues `entry` of cuda/device/`file`, which must take exactly `Params`.
template <class Params>
void launch(CudaStream& stream, std::string_view file, const std::string& entry, const LaunchConfig& config,
            const Params& params) {
  void* argument = const_cast<Params*>(&params);
  launch_with(stream, load_kernel(stream, file, entry, ParamsType::of<Params>()), config.grid, config.block, &argument,
              config.blocks, config.shared_bytes, config.placement);
}

/// An address for a kernel's parameters, after strict mode's check.
template <class T>
device::Pointer<T> checked(const CudaStream& stream, T* data) {
  return device::Pointer<T>(stream.checked(data));
}

[[noreturn]] void fail_nest_too_large(std::size_t buffers, std::size_t rank);

/// Calls `visit.operator()<Class>()` with the first size class that holds such a loop nest. Throws if none does.
template <class Visit>
void with_size_class(std::size_t buffers, std::size_t rank, const Visit& visit) {
  const int wanted = device::size_class(static_cast<int>(buffers), static_cast<int>(rank));
  if (wanted == device::kSizeClasses) fail_nest_too_large(buffers, rank);
  device::visit_size_class(wanted, visit);
}

/// `loop` for a kernel whose innermost loop advances `width` elements at a time.
template <int Class>
device::LoopNest<Class> loop_nest(const Loop& loop, int64_t width = 1) {
  device::LoopNest<Class> nest{.count = loop.count() / width, .sizes = {}, .strides = {}};
  std::copy(loop.sizes.begin(), loop.sizes.end(), nest.sizes);
  nest.sizes[0] /= width;
  for (std::size_t b = 0; b < loop.strides.size(); ++b)
    std::copy(loop.strides[b].begin(), loop.strides[b].end(), nest.strides[b]);
  return nest;
}

/// How many kernels of ferry's own this thread has queued.
std::uint64_t launch_count();

/// The narrowest type that holds every position and offset of `loops`, nested: "i32" or "i64".
const char* index_type(std::initializer_list<const Loop*> loops);

inline bool aligned(const void* data, std::size_t bytes) { return reinterpret_cast<std::uintptr_t>(data) % bytes == 0; }

}  // namespace ferry::kernels::cuda
