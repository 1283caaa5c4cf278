// A short seeded run of the fuzzers' harnesses, which needs no libFuzzer.
#include "tests/fuzz/readers.h"

#include <random>

#include "tests/support/testing.h"

TEST_CASE("the fuzzers' seeds load, and changed ones load or are refused", "[files][fuzz]") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (const ferry::fuzz::Reader& reader : ferry::fuzz::readers()) {
    CAPTURE(reader.name);
    const std::vector<std::string> seeds = reader.seeds();
    for (const std::string& seed : seeds) CHECK(reader.loads(seed));

    constexpr int kTries = 60;
    int loaded = 0;
    for (int i = 0; i < kTries; ++i) {
      std::string bytes = seeds[i % seeds.size()];
      if (reader.alter != nullptr && i % 2 == 0) {
        bytes = reader.alter(bytes, random());
      } else {
        const std::size_t at = random() % bytes.size();
        bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      }
      loaded += reader.loads(bytes) ? 1 : 0;
    }
    CHECK(loaded > 0);
    CHECK(loaded < kTries);
  }
}
