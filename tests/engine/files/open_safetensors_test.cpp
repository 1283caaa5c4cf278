// Safetensors that are opened and not read, so that a module takes only its shares.
#include <filesystem>
#include <fstream>

#include "tests/support/groups.h"

namespace ferry::testing {
namespace {

/// How many bytes this thread has asked the system for.
int64_t bytes_read_so_far() {
  std::string name;
  int64_t bytes = 0;
  if (!(std::ifstream("/proc/thread-self/io") >> name >> bytes)) SKIP("the system does not count reads");
  return bytes;
}

}  // namespace

GROUP_TEST("a rank reads only its share, of tensors that are renamed, transposed and joined", "[files]") {
  const TemporaryFolder folder;
  const Tensor top = randn({96, 60}).to(bf16), bottom = randn({96, 36}).to(bf16), bias = randn({96});
  save_safetensors(folder.path + "/1.safetensors", {{"top", top}, {"b", bias}});
  save_safetensors(folder.path + "/2.safetensors", {{"bottom", bottom}});
  std::ofstream(folder.path + "/model.safetensors.index.json")
      << R"({"metadata": {"total_size": 1}, "weight_map": {"top": "1.safetensors", "b": "1.safetensors",)"
      << R"("bottom": "2.safetensors"}})";
  const StateDict stored = open_safetensors(folder.path);
  const Tensor weight = nn::deferred([&] { return transpose(cat({stored.at("top"), stored.at("bottom")}, 1), 0, 1); });

  for (const bool places_first : {false, true}) {
    for (const int64_t dim : {0, 1}) {
      nn::Linear net = nn::deferred([] { return nn::Linear(96, 96); });
      nn::split_parameter(net.weight, group, dim);
      if (places_first) nn::fully_shard(net, group);
      const int64_t before = bytes_read_so_far();
      net.load_state_dict({{"weight", weight}, {"bias", stored.at("b")}}, {.lean = dim == 0});
      nn::fully_shard(net, group);
      const auto share = (96 * 96 * 2 + 96 * 4) * std::ssize(group.ranks()) / group.size();
      if (group.devices().front().is_cpu()) CHECK(bytes_read_so_far() - before < share + 400);
      CHECK(matches(net.weight, transpose(cat({top, bottom}, 1), 0, 1), 0));
      CHECK(matches(net.bias, bias, 0));
    }
  }
}

PROCESS_TEST("processes must open the same weights, or copies of them", "[files]") {
  const TemporaryFolder folder;  // each process has its own
  const auto stored = [&](const std::string& name, int seed) {
    manual_seed(seed);
    save_safetensors(folder.path + name, nn::Linear(6, 6).state_dict());
    manual_seed(0);
    return open_safetensors(folder.path + name);
  };
  const StateDict copies = stored("/same", 7), different = stored("/own", group.rank());
  nn::Linear placed(6, 6), deferred = nn::deferred([] { return nn::Linear(6, 6); });
  nn::fully_shard(placed, group);
  placed.load_state_dict(copies);
  for (const bool lean : {false, true})
    CHECK_ERROR(placed.load_state_dict(different, {.lean = lean}), "process 1 has other stored values");
  CHECK(matches(placed.weight, copies.at("weight"), 0));

  deferred.load_state_dict(different);
  CHECK_ERROR(nn::fully_shard(deferred, group), "other values in process 1");
}

TEST_CASE("an index names only files beside it, which hold what it says", "[files]") {
  const TemporaryFolder folder;
  std::filesystem::create_directory(folder.path + "/model");
  save_safetensors(folder.path + "/outside", {{"a", ones({2})}});
  save_safetensors(folder.path + "/model/inside", {{"a", ones({2})}});
  const auto open = [&](const std::string& map) {
    std::ofstream(folder.path + "/model/index.json") << R"({"weight_map": )" << map << '}';
    return open_safetensors(folder.path + "/model/index.json");
  };
  CHECK(holds(open(R"({"a": "inside"})").at("a"), {1, 1}));
  CHECK_ERROR(open(R"({"a": "../outside"})"), "beside the index");
  CHECK_ERROR(open(R"({"a": ")" + folder.path + R"(/outside"})"), "beside the index");
  CHECK_ERROR(open(R"({"a": "inside\u0000"})"), "beside the index");
  CHECK_ERROR(open(R"({"a": ".."})"), "a folder");
  CHECK_ERROR(open(R"({"a": "absent"})"), "model/absent");
  CHECK_ERROR(open(R"({"b": "inside"})"), "\"b\"", "lacks it");
  CHECK_ERROR(open(R"({"a": 1})"), "weight_map");
  CHECK_ERROR(open("{}"), "weight_map");
}

TEST_CASE("an index that is taken for a file of tensors names the call that opens it", "[files]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/model.safetensors.index.json";
  std::ofstream(path) << R"({"weight_map": {"a": "shard"}})";
  CHECK_ERROR(load_safetensors(path), "an index of shards", "open_safetensors");
}

TEST_CASE("a file that shrinks once it is open changes nothing", "[files]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/model.safetensors";
  save_safetensors(path, nn::Linear(3, 3).state_dict());
  const StateDict stored = open_safetensors(folder.path);
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  nn::Linear net(3, 3);
  const Tensor bias = net.bias.clone(), weight = net.weight.clone();
  CHECK_ERROR(net.load_state_dict(stored), path, "shrank");
  CHECK(matches(net.bias, bias, 0));
  CHECK(matches(net.weight, weight, 0));
}

TEST_CASE("a tied weight is compared under both its names in an open file", "[files]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/model.safetensors";
  nn::Linear net(1, 1);
  net.bias = net.weight;
  save_safetensors(path, {{"weight", ones({1, 1})}, {"bias", zeros({1, 1})}});
  CHECK_ERROR(net.load_state_dict(open_safetensors(path)), "tied");
  save_safetensors(path, {{"weight", ones({1, 1})}, {"bias", ones({1, 1})}});
  net.load_state_dict(open_safetensors(path));
  CHECK(holds(net.weight, {1}));
}

}  // namespace ferry::testing
