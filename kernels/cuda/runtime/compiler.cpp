#include "kernels/cuda/runtime/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/runtime/driver.h"
#include "kernels/support/disk_cache.h"
#include "kernels/support/fail.h"
#include "kernels/support/immortal.h"
#include "kernels/support/shutdown_guard.h"
#include "kernels/support/signals.h"

namespace ferry::kernels::cuda {
namespace {

struct Nvrtc {
  Library library{"NVRTC", toolkit_files("nvrtc"),
                  "install the CUDA toolkit, or add its lib folder to LD_LIBRARY_PATH"};
  mutable ShutdownGuard guard{"NVRTC", ShutdownGuard::Closes::at_exit};
  FERRY_IMPORT(nvrtcVersion);
  FERRY_IMPORT(nvrtcGetNumSupportedArchs);
  FERRY_IMPORT(nvrtcGetSupportedArchs);
  FERRY_IMPORT(nvrtcGetErrorString);
  FERRY_IMPORT(nvrtcCreateProgram);
  FERRY_IMPORT(nvrtcDestroyProgram);
  FERRY_IMPORT(nvrtcAddNameExpression);
  FERRY_IMPORT(nvrtcCompileProgram);
  FERRY_IMPORT(nvrtcGetProgramLogSize);
  FERRY_IMPORT(nvrtcGetProgramLog);
  FERRY_IMPORT(nvrtcGetLoweredName);
  FERRY_IMPORT(nvrtcGetCUBINSize);
  FERRY_IMPORT(nvrtcGetCUBIN);

  /// NVRTC opens its built-ins by name, and the one in CUDA 13.0's wheel does not look beside itself for them.
  Nvrtc() {
    int major = 0, minor = 0;
    nvrtcVersion(&major, &minor);
    const std::string path = library.path(), folder = path.substr(0, path.rfind('/') + 1);
    dlopen(concat(folder, "libnvrtc-builtins.so.", major, '.', minor).c_str(), RTLD_LAZY);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc& loaded = immortal<Nvrtc>();
  return loaded;
}

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC", nvrtc().nvrtcGetErrorString(result));
}

std::string version() {
  int major = 0, minor = 0;
  check(nvrtc().nvrtcVersion(&major, &minor));
  return concat(major, '.', minor);
}

void check_architecture(int architecture) {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);  // in ascending order
  check(nvrtc().nvrtcGetSupportedArchs(known.data()));
  if (known.empty() || std::ranges::binary_search(known, architecture)) return;
  fail("NVRTC", "version ", version(), " does not know this GPU's architecture, sm_", architecture, " (it knows sm_",
       known.front(), " to sm_", known.back(), "); build and run ferry with ",
       architecture < known.front() ? "an older" : "a newer", " CUDA toolkit, or use a cpu device");
}

constexpr std::array kOptions{"--std=c++20", "--device-as-default-execution-space"};

/// Everything but the source and the architecture that decides what the compiler emits.
std::string describe_toolchain() {
  std::string text = "nvrtc " + version();
  for (const char* option : kOptions) text += concat(' ', option);
  for (const EmbeddedFile& file : embedded_files()) text += concat(' ', fingerprint(file.text));
  return text;
}

std::string log_of(nvrtcProgram program) {
  std::size_t size = 0;
  check(nvrtc().nvrtcGetProgramLogSize(program, &size));
  std::vector<char> log(size + 1);
  check(nvrtc().nvrtcGetProgramLog(program, log.data()));
  return log.data();
}

}  // namespace

KernelSource written_kernel(std::string_view file, std::string entry) {
  return {concat("#include \"kernels/cuda/device/", file, "\"\n"), std::move(entry)};
}

Cubin compile(const KernelSource& source, int architecture) {
  std::vector<const char*> names, texts;
  for (const EmbeddedFile& file : embedded_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  const std::string code = source.code + "using namespace ferry::device;\n";
  const std::lock_guard inside(nvrtc().guard);
  const SignalHandlers kept;
  check_architecture(architecture);
  nvrtcProgram program = nullptr;
  check(nvrtc().nvrtcCreateProgram(&program, code.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                                   names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(Nvrtc::nvrtcDestroyProgram)> owner(&program,
                                                                                  nvrtc().nvrtcDestroyProgram);
  const std::string entry = "ferry::device::" + source.entry;
  check(nvrtc().nvrtcAddNameExpression(program, entry.c_str()));

  // wgmma is not forward compatible, so only the architecture-specific target sm_90a has it.
  const std::string target = concat("--gpu-architecture=sm_", architecture, architecture == 90 ? "a" : "");
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(target.c_str());
  if (!source.contract) options.push_back("--fmad=false");
  if (nvrtc().nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()) != NVRTC_SUCCESS) {
    fail("NVRTC", source.entry, " does not compile for sm_", architecture, ":\n", log_of(program), '\n', source.code);
  }

  const char* symbol = nullptr;
  std::size_t size = 0;
  check(nvrtc().nvrtcGetLoweredName(program, entry.c_str(), &symbol));
  check(nvrtc().nvrtcGetCUBINSize(program, &size));
  Cubin cubin{symbol, std::string(size, '\0')};
  check(nvrtc().nvrtcGetCUBIN(program, cubin.image.data()));
  return cubin;
}

Cubin compile_cached(const KernelSource& source, int architecture, const std::string& directory) {
  static const std::string& toolchain = immortal<std::string>(describe_toolchain());
  const std::string key =
      concat(toolchain, " sm_", architecture, ' ', source.contract, '\n', source.entry, '\n', source.code);
  // The devices of a group ask for the same kernels at once. All but the first then find them in the cache.
  static auto& turns = immortal<std::array<std::mutex, 1024>>();
  const std::lock_guard turn(turns[std::hash<std::string>()(key) % turns.size()]);
  const DiskCache cache(directory);
  if (const auto stored = cache.read(key)) {
    const std::size_t split = stored->find('\n');
    return {stored->substr(0, split), stored->substr(split + 1)};
  }
  Cubin cubin = compile(source, architecture);
  cache.write(key, cubin.symbol + '\n' + cubin.image);
  return cubin;
}

}  // namespace ferry::kernels::cuda

ferry::kernels::Release ferry::kernels::nvrtc_release() { return {cuda::version(), cuda::nvrtc().library.path()}; }
