// The file readers as a fuzzer sees them: bytes in, and a promise kept or broken.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ferry::fuzz {

struct Reader {
  const char* name;

  /// Valid files to start from.
  std::vector<std::string> (*seeds)();

  /// Whether the file loads. It may be refused with a ferry::Error that is fit to print; any other exception is a
  /// fault, and so is a result that is larger than the file or cannot be used.
  bool (*loads)(const std::string& bytes);

  /// If set, gives a well-formed file that differs in one entry, which changing bytes seldom does.
  std::string (*alter)(const std::string& bytes, std::uint32_t seed) = nullptr;
};

std::span<const Reader> readers();

}  // namespace ferry::fuzz
