#include "tests/fuzz/readers.h"

#include <ferry/ferry.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>

#include "kernels/runtime/buffer.h"
#include "kernels/support/fail.h"
#include "tests/support/zip.h"

namespace ferry::fuzz {
namespace {

using namespace std::string_literals;
using Files = std::vector<std::string>;

constexpr std::array kEveryDType = kernels::all_dtypes();

const std::string& scratch_path() {
  static const struct File {
    std::string path = std::filesystem::temp_directory_path() / concat("ferry-fuzz-", getpid());
    ~File() { unlink(path.c_str()); }
  } file;
  return file.path;
}

const std::string& file_of(const std::string& bytes) {
  std::ofstream(scratch_path(), std::ios::binary) << bytes;
  return scratch_path();
}

std::string last_written() {
  std::ostringstream bytes;
  bytes << std::ifstream(scratch_path(), std::ios::binary).rdbuf();
  return bytes.str();
}

std::string saved(const StateDict& tensors, const Metadata& metadata = {}) {
  save_safetensors(scratch_path(), tensors, metadata);
  return last_written();
}

std::string gzipped(const std::string& bytes) {
  gzFile stream = gzopen(scratch_path().c_str(), "wb1");
  gzfwrite(bytes.data(), 1, bytes.size(), stream);
  gzclose(stream);
  return last_written();
}

void promise(bool kept, std::string_view what) {
  if (!kept) throw std::logic_error(concat("a promise is broken: ", what));
}

/// What `load` gives, unless it refuses the file.
template <class Load>
auto attempt(const Load& load, const std::string& bytes) -> std::optional<decltype(load(""))> {
  try {
    return load(file_of(bytes));
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto is_control = [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7F; };
    promise(message.find(scratch_path()) != std::string_view::npos, concat("the file is not named in: ", message));
    promise(std::none_of(message.begin(), message.end(), is_control), "a message has control characters");
    promise(message.size() < 10'000, "a message is as long as the file makes it");
    return std::nullopt;
  }
}

/// Reads every element. NaN is made comparable.
std::vector<double> elements_of(const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = std::isnan(value) ? 0.5 : value;
  return values;
}

bool are_same(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() && elements_of(a) == elements_of(b);
}

bool are_same(const StateDict& a, const StateDict& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const auto& x, const auto& y) { return x.first == y.first && are_same(x.second, y.second); });
}

Tensor counting(DType dtype) { return reshape(arange(6), {2, 3}).to(dtype); }

Files safetensors_seeds() {
  Files seeds{saved({}), saved({{"scalar", ones({})}, {"empty", ones({0, 3})}}, {{"naïve", "line\nbreak"}})};
  for (const DType dtype : kEveryDType) seeds.push_back(saved({{"a", counting(dtype)}, {"b.c", ones({1})}}));
  return seeds;
}

bool safetensors_loads(const std::string& bytes) {
  const std::optional<Metadata> metadata = attempt(load_safetensors_metadata, bytes);
  const std::optional<StateDict> tensors = attempt(load_safetensors, bytes);
  if (!tensors) return false;
  promise(metadata.has_value(), "the tensors load and the metadata does not");
  std::size_t held = 0;
  for (const auto& [name, x] : *tensors) held += x.numel() * itemsize(x.dtype());
  promise(held < bytes.size(), "the tensors are larger than the file");
  save_safetensors(scratch_path(), *tensors, *metadata);
  promise(are_same(load_safetensors(scratch_path()), *tensors) && load_safetensors_metadata(scratch_path()) == metadata,
          "saved again, it loads differently");
  return true;
}

Files npy_seeds() {
  const std::string header = R"({"shape": (2L, 1L), "fortran_order": True, "descr": ">i4"})";
  Files seeds{"\x93NUMPY\2\0"s + static_cast<char>(header.size()) + "\0\0\0"s + header + "12345678"};
  const auto add = [&](const Tensor& x) {
    save_npy(scratch_path(), x);
    seeds.push_back(last_written());
  };
  for (const DType dtype : kEveryDType) {
    if (!kernels::is_float8(dtype)) add(dtype == bf16 ? ones({0, 4000000000}) : counting(dtype));
  }
  add(ones({}));
  seeds.push_back(seeds[0] + seeds[1]);
  return seeds;
}

bool npy_loads(const std::string& bytes) {
  const std::optional<Tensor> x = attempt(load_npy, bytes);
  if (!x) return false;
  promise(x->numel() * itemsize(x->dtype()) < bytes.size(), "the tensor is larger than the file");
  save_npy(scratch_path(), *x);
  promise(are_same(load_npy(scratch_path()), *x), "saved again, it loads differently");
  return true;
}

Files npz_seeds() {
  const Files arrays = npy_seeds();
  return {testing::zipped({{"a.npy", arrays[0]}, {"b.npy", arrays[1]}}), testing::zipped({{"c/d", arrays[2]}})};
}

bool npz_loads(const std::string& bytes) {
  const std::optional<StateDict> tensors = attempt(load_npz, bytes);
  if (!tensors) return false;
  for (const auto& [name, x] : *tensors) promise(std::ssize(elements_of(x)) == x.numel(), "a tensor cannot be read");
  return true;
}

Files idx_seeds() {
  const Files plain{"\0\0\x08\3\0\0\0\1\0\0\0\2\0\0\0\2abcd"s, "\0\0\x0C\1\0\0\0\2abcdefgh"s, "\0\0\x0D\0abcd"s,
                    "\0\0\x0E\2\0\0\0\0\xFF\xFF\xFF\xFF"s};
  Files seeds = plain;
  for (const std::string& file : plain) seeds.push_back(gzipped(file));
  seeds.push_back(gzipped(plain[0].substr(0, 6)) + gzipped(plain[0].substr(6)));
  return seeds;
}

/// Changed gzip data seldom passes its checksum, so a plain file is also read gzipped.
bool idx_loads(const std::string& bytes) {
  const std::optional<Tensor> x = attempt(load_idx, bytes);
  if (bytes.starts_with("\x1F\x8B")) return x && std::ssize(elements_of(*x)) == x->numel();
  const std::optional<Tensor> inflated = attempt(load_idx, gzipped(bytes));
  promise(x ? inflated && are_same(*x, *inflated) : !inflated, "gzipped, it loads differently");
  return x.has_value();
}

/// One part of every kind.
struct Training {
  nn::Sequential net{nn::Linear(2, 2, {.bias = false}), nn::BatchNorm1d(2, {.momentum = {}, .affine = false})};
  optim::Adam adam{net.parameters()};
  optim::CosineAnnealingLR schedule{adam, {.T_max = 4, .warmup_steps = 2}};
  GradScaler scaler;
  data::Loader loader{{reshape(arange(8.0), {4, 2})}, {.batch_size = 2, .shuffle = true, .prefetch = 0}};
  std::int64_t count = 0;
  double best = 1;
  const CheckpointParts parts{{"m", net},    {"o", adam},  {"s", schedule}, {"g", scaler},
                              {"d", loader}, {"c", count}, {"b", best}};

  void step() {
    for (const data::Batch& batch : loader) {
      adam.zero_grad();
      scaler.scale(sum(net(dropout(batch[0])))).backward();
      scaler.step(adam);
      scaler.update();
      schedule.step();
      break;
    }
  }

  std::string checkpoint() const {
    save_checkpoint(scratch_path(), parts);
    return last_written();
  }
};

const Metadata kCheckpointMark{{"ferry.checkpoint", "1"}};

Files checkpoint_seeds() {
  Training training;
  Files seeds{training.checkpoint()};
  training.step();
  seeds.push_back(training.checkpoint());
  return seeds;
}

bool checkpoint_loads(const std::string& bytes) {
  static Training training;
  manual_seed(0);
  static const std::string start = training.checkpoint();
  const auto load = [](const std::string& path) { return load_checkpoint(path, training.parts), true; };
  if (!attempt(load, bytes)) {
    promise(training.checkpoint() == start, "a checkpoint was refused and changed the state");
    return false;
  }
  try {
    training.step();
  } catch (const Error&) {
    // Ignored: a position may leave one sample for the batch norm, and a rate may grow beyond all bounds.
  }
  load(file_of(start));
  return true;
}

std::string with_an_entry_altered(const std::string& bytes, std::uint32_t seed) {
  using Real = std::numeric_limits<double>;
  using Whole = std::numeric_limits<std::int64_t>;
  std::optional<StateDict> entries = attempt(load_safetensors, bytes);
  if (!entries || entries->empty()) return bytes;
  std::mt19937 random(seed);
  const auto one_of = [&]<class T>(std::initializer_list<T> list) { return list.begin()[random() % list.size()]; };
  auto entry = entries->extract(std::next(entries->begin(), static_cast<int>(random() % entries->size())));
  Tensor& x = entry.mapped();
  switch (random() % 8) {
    case 0: return saved(*entries, kCheckpointMark);
    case 1: entry.key().insert(random() % (entry.key().size() + 1), one_of({".", "0", "\x1B"})); break;
    case 2: x = ones(one_of({Shape{}, Shape{0}, Shape{1}, Shape{2}, Shape{2, 2}}), {x.dtype()}); break;
    case 3:
    case 4: x = x.to(kEveryDType[random() % std::size(kEveryDType)]); break;
    case 5: x = full(x.shape(), one_of({-1.0, 0.5, Real::max(), Real::infinity(), Real::quiet_NaN()}), {f64}); break;
    default: x = full(x.shape(), one_of({Whole::min(), Whole::max(), Whole::max() / 2, -1L, 0L, 3L, 5L}), {i64});
  }
  entries->insert(std::move(entry));
  return saved(*entries, kCheckpointMark);
}

/// A folder as one string: its files in the order of `names`, with this between them.
constexpr std::string_view kBetweenFiles = "<next file>";

/// Calls `load` on a folder of those files, which lies in the place of the scratch file.
template <class Load>
auto attempt_folder(const Load& load, const Files& names, const std::string& bytes) {
  return attempt(
      [&](const std::string& path) {
        const struct Folder {
          std::filesystem::path path;
          ~Folder() { std::filesystem::remove_all(path); }
        } folder{path};
        std::filesystem::remove(path);
        std::size_t start = 0;
        for (std::size_t i = 0; i < names.size() && start <= bytes.size(); ++i) {
          const std::size_t end = std::min(bytes.find(kBetweenFiles, start), bytes.size());
          std::filesystem::create_directories((folder.path / names[i]).parent_path());
          std::ofstream(folder.path / names[i], std::ios::binary) << bytes.substr(start, end - start);
          start = end + kBetweenFiles.size();
        }
        return load(path);
      },
      "");
}

/// Reads every element of each, and checks that the distinct ones are no larger than their files.
bool can_be_read(const StateDict& tensors, const std::string& bytes) {
  for (const auto& [name, x] : tensors) {
    promise(x.numel() * itemsize(x.dtype()) < bytes.size(), "a tensor is larger than the files");
    promise(std::ssize(elements_of(x)) == x.numel(), "a tensor cannot be read");
  }
  return true;
}

Files index_seeds() {
  return {concat(R"({"metadata": {"total_size": 28, "more": [null]}, "weight_map": {"a": "one", "b.c": "two"}})",
                 kBetweenFiles, saved({{"a", counting(f64)}}), kBetweenFiles, saved({{"b.c", counting(f32)}}))};
}

bool index_loads(const std::string& bytes) {
  const auto tensors = attempt_folder(open_safetensors, {"model.safetensors.index.json", "one", "two"}, bytes);
  return tensors && can_be_read(*tensors, bytes);
}

Files sharded_seeds() {
  const auto shape = [](const std::vector<std::int64_t>& sizes) { return tensor(sizes, {std::ssize(sizes)}); };
  const StateDict shapes{{"p.rows", shape({4, 3})},
                         {"p.columns", shape({2, 6})},
                         {"p.none", shape({0, 2})},
                         {"random.seed", shape({})},
                         {"random.counter", shape({})}};
  const Metadata notes{{"ferry.checkpoint", "1"},
                       {"ferry.sharded.version", "1"},
                       {"ferry.sharded.save", "1"},
                       {"ferry.sharded.shards", "2"},
                       {"ferry.sharded.tied.p.tied", "p.rows"}};
  const Tensor zero = zeros({}, {i64});
  const StateDict first{{"p.rows@0", counting(f64)}, {"p.columns@3", counting(f64)}, {"random.seed@0", zero}};
  const StateDict second{{"p.rows@6", counting(f64)},
                         {"p.columns@0", counting(f64)},
                         {"p.none@0", ones({0, 2})},
                         {"random.counter@0", zero}};
  return {concat(saved(shapes, notes), kBetweenFiles, saved(first), kBetweenFiles, saved(second))};
}

bool sharded_loads(const std::string& bytes) {
  struct {
    StateDict state_dict() const { return tensors; }
    void load_state_dict(const StateDict& state) { tensors = state; }
    StateDict tensors;
  } part;
  const auto load = [&](const std::string& path) { return load_checkpoint(path, {{"p", part}}), true; };
  if (attempt_folder(load, {"index.safetensors", "shards-1/0.safetensors", "shards-1/1.safetensors"}, bytes)) {
    return can_be_read(part.tensors, bytes);
  }
  promise(part.tensors.empty(), "a checkpoint was refused and changed the state");
  return false;
}

}  // namespace

std::span<const Reader> readers() {
  static constexpr Reader kAll[] = {{"safetensors", safetensors_seeds, safetensors_loads},
                                    {"npy", npy_seeds, npy_loads},
                                    {"idx", idx_seeds, idx_loads},
                                    {"checkpoint", checkpoint_seeds, checkpoint_loads, with_an_entry_altered},
                                    {"index", index_seeds, index_loads},
                                    {"sharded", sharded_seeds, sharded_loads},
                                    {"npz", npz_seeds, npz_loads}};
  return std::span(kAll).first(std::size(kAll) - (testing::why_no_npz().empty() ? 0 : 1));
}

}  // namespace ferry::fuzz
