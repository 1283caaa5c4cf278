// The libFuzzer program: ferry_fuzz --reader=NAME [--seeds=FOLDER] [libFuzzer's flags and folders].
// It first writes the reader's seeds into FOLDER. libFuzzer passes over arguments with two dashes.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "tests/fuzz/readers.h"

namespace {

const ferry::fuzz::Reader* chosen = nullptr;

std::string flag(std::span<char*> arguments, std::string_view prefix) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return std::string(argument.substr(prefix.size()));
  }
  return "";
}

}  // namespace

extern "C" {

std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t most);

int LLVMFuzzerInitialize(int* count, char*** values) {
  const std::span arguments(*values, *count);
  for (const ferry::fuzz::Reader& reader : ferry::fuzz::readers()) {
    if (flag(arguments, "--reader=") == reader.name) chosen = &reader;
  }
  if (chosen == nullptr) {
    for (const ferry::fuzz::Reader& reader : ferry::fuzz::readers()) std::cerr << "--reader=" << reader.name << '\n';
    std::cerr << "ferry_fuzz: give one of these\n";
    std::exit(2);
  }
  const std::filesystem::path folder = flag(arguments, "--seeds=");
  if (folder.empty()) return 0;
  std::filesystem::create_directories(folder);
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    std::ofstream(folder / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  }
  return 0;
}

int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  chosen->loads({data, size});
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most, unsigned seed) {
  if (chosen->alter != nullptr && seed % 2 == 0) {
    const std::string given(data, size), altered = chosen->alter(given, seed);
    if (altered != given) return altered.copy(data, most);
  }
  return LLVMFuzzerMutate(data, size, most);
}
}
