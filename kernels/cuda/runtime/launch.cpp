#include "kernels/cuda/runtime/launch.h"

#include <cxxabi.h>

#include <array>
#include <cstdlib>
#include <limits>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/cuda/runtime/rehearsal.h"
#include "kernels/support/immortal.h"

namespace ferry::kernels::cuda {
namespace {

struct LoadedKernels {
  std::shared_mutex mutex;
  std::array<std::unordered_map<std::string, Kernel>, kMaxDevices> by_gpu;
};

LoadedKernels& loaded() {
  static auto& kernels = immortal<LoadedKernels>();
  return kernels;
}

thread_local std::uint64_t launches = 0;

struct PlacedLaunch {
  const Library& library = driver().library;
  FERRY_IMPORT(cuLaunchKernelEx);
};

bool starts_early(const Gpu& gpu, Start start) {
  EarlyStarts& starts = EarlyStarts::of_thread();
  starts.begun = starts.begun || start == Start::early;
  return gpu.architecture() >= 90 && starts.allowed && starts.begun && start != Start::in_order;
}

void launch_placed(Kernel kernel, CUlaunchConfig config, void** arguments, bool early, int cluster) {
  static const auto& calls = immortal<PlacedLaunch>();
  std::array<CUlaunchAttribute, 2> attributes{};
  config.attrs = attributes.data();
  if (early) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  check(calls.cuLaunchKernelEx(&config, kernel, arguments, nullptr), "launching a kernel");
}

}  // namespace

Kernel find_kernel(CudaStream& stream, const std::string& key) {
  const auto& kernels = loaded().by_gpu[stream.gpu().ordinal()];
  const std::shared_lock lock(loaded().mutex);
  const auto found = kernels.find(key);
  return found == kernels.end() ? nullptr : found->second;
}

Kernel add_kernel(CudaStream& stream, const std::string& key, const Cubin& cubin) {
  auto& kernels = loaded().by_gpu[stream.gpu().ordinal()];
  const Current current(stream.gpu());
  const std::lock_guard lock(loaded().mutex);
  if (const auto found = kernels.find(key); found != kernels.end()) return found->second;
  CUmodule module = nullptr;
  Kernel kernel = nullptr;
  check(driver().cuModuleLoadData(&module, cubin.image.data()), "loading a kernel");
  check(driver().cuModuleGetFunction(&kernel, module, cubin.symbol.c_str()), "loading a kernel");
  return kernels[key] = kernel;
}

// No lock is held while compiling, so other threads go on. Two that want one new kernel both compile it.
Kernel load_kernel(CudaStream& stream, const std::string& key, const std::function<KernelSource()>& source) {
  if (const Kernel known = find_kernel(stream, key)) return known;
  const std::optional<Cubin> cubin = cubin_of(source(), stream.gpu().architecture());
  return cubin ? add_kernel(stream, key, *cubin) : nullptr;
}

KernelSource ParamsType::required_of(KernelSource source) const {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr),
                                                    std::free);
  source.code +=
      concat("namespace ferry::device {\nusing Passed = ", name.get(), ";\n", "static_assert(scalar::kSame<decltype(&",
             source.entry, "), void (*)(Passed)> && sizeof(Passed) == ", bytes,
             ", \"the kernel does not take the struct that the host passes\");\n}\n");
  return source;
}

void ParamsType::add_to(std::string& key) const {
  const auto address = reinterpret_cast<std::uintptr_t>(type);
  key.append(reinterpret_cast<const char*>(&address), sizeof address);
}

Kernel load_kernel(CudaStream& stream, std::string_view file, const std::string& entry, ParamsType params) {
  std::string key;
  key.reserve(entry.size() + sizeof(std::uintptr_t));
  params.add_to(key.append(entry));
  const auto make = [&] { return params.required_of(written_kernel(file, entry)); };
  return load_kernel(stream, key, std::cref(make));
}

// Every launch spells its kernel's name, so this sizes the string once and then only copies.
std::string instance_of(std::string_view name, std::initializer_list<TemplateArgument> arguments) {
  std::size_t length = name.size() + 1;
  for (const TemplateArgument& argument : arguments) length += 1 + argument.text().size();
  std::string text(length, ',');
  auto end = std::ranges::copy(name, text.begin()).out;
  *end = '<';
  for (const TemplateArgument& argument : arguments) end = std::ranges::copy(argument.text(), end + 1).out;
  *end = '>';
  return text;
}

void fail_nest_too_large(std::size_t buffers, std::size_t rank) {
  fail("launch", buffers, " operands over ", rank,
       " dims that do not merge are more than a GPU kernel takes; make the operands contiguous, or use fewer at once");
}

EarlyStarts& EarlyStarts::of_thread() {
  thread_local EarlyStarts starts;
  return starts;
}

void launch_with(CudaStream& stream, Kernel kernel, Extent grid, Extent block, void** arguments, Blocks blocks,
                 std::size_t shared_bytes, Placement placement) {
  if (grid.x == 0 || grid.y == 0 || is_rehearsing()) return;
  if (grid.x > std::numeric_limits<int>::max() || grid.y > std::numeric_limits<std::uint16_t>::max()) {
    fail("launch", "a grid of ", grid.x, " x ", grid.y, " blocks is more than a GPU takes; split the tensor");
  }
  const Current current(stream.gpu());
  stream.gpu().check_launch(kernel, block.x * block.y, shared_bytes, blocks == Blocks::together ? grid.x * grid.y : 1);
  stream.maybe_stall();
  ++launches;
  if (shared_bytes > 0) {
    check(driver().cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      static_cast<int>(shared_bytes)),
          "asking for shared memory");
  }
  if (const bool early = starts_early(stream.gpu(), placement.start); early || placement.cluster > 1) {
    const auto count = [](auto number) { return static_cast<unsigned>(number); };
    return launch_placed(kernel,
                         {count(grid.x), count(grid.y), 1, count(block.x), count(block.y), 1, count(shared_bytes),
                          stream.handle(), nullptr, 0},
                         arguments, early, placement.cluster);
  }
  const auto queue = [&](auto call, auto... more) {
    check(call(kernel, grid.x, grid.y, 1, block.x, block.y, 1, shared_bytes, stream.handle(), arguments, more...),
          "launching a kernel");
  };
  blocks == Blocks::together ? queue(driver().cuLaunchCooperativeKernel) : queue(driver().cuLaunchKernel, nullptr);
}

std::uint64_t launch_count() { return launches; }

const char* index_type(std::initializer_list<const Loop*> loops) {
  constexpr int64_t kLimit = int64_t{1} << 30;  // leaves room for threads that step past the end
  int64_t reach = 0;
  for (const Loop* loop : loops) {
    int64_t furthest = loop->count();
    for (const Strides& strides : loop->strides) {
      int64_t offset = 0;
      for (std::size_t d = 0; d < loop->rank(); ++d) offset += (loop->sizes[d] - 1) * std::abs(strides[d]);
      furthest = std::max(furthest, offset);
    }
    reach += furthest;
  }
  return reach < kLimit ? "i32" : "i64";
}

}  // namespace ferry::kernels::cuda
