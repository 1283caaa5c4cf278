#include "tests/pytorch/record.h"

namespace ferry::testing {

TEST_CASE("record ops", "[.]") {
  const Device device = record_device();
  for (const Row& row : op_table()) {
    if (row.torch.empty()) continue;
    std::vector<Sample> samples = row.samples;
    samples.insert(samples.end(), row.edges.begin(), row.edges.end());
    for (std::size_t i = 0; i < samples.size(); ++i) {
      for (const DType dtype : {f64, f32, i32}) {
        if (dtype == i32 && (i > 0 || !row.integers)) continue;
        Record{{{"name", row.name},
                {"case", "sample " + std::to_string(i)},
                {"dtype", std::string(to_string(dtype))},
                {"call", row.torch}}}
            .write([&](Record& record) {
              const List inputs = make_inputs(samples[i], dtype);
              record.add(samples[i], inputs, dtype, run_row(row, samples[i], inputs, dtype, device));
            });
      }
    }
  }
}

}  // namespace ferry::testing
