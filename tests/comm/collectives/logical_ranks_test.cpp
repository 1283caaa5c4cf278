// Groups of logical ranks, and their collectives.
#include <map>

#include "tests/comm/collectives/transport_spy.h"
#include "tests/support/groups.h"

namespace ferry::testing {
namespace {

/// Of very different sizes, so that any other order of adding shows.
Tensor rough_terms(int rank, const Shape& shape, DType dtype) {
  Generator generator{.seed = static_cast<std::uint64_t>(rank)};
  return (randn(shape, {f64}, generator) * exp(randn(shape, {f64}, generator) * 3)).to(dtype);
}

/// The results of every collective on the ranks that this process owns, and the gradients through them.
StateDict every_collective(const comm::Group& group, DType dtype) {
  StateDict found;
  const bool differentiable = is_floating(dtype);
  const List parts = for_own_ranks(group, [&](int rank) { return rough_terms(rank, {7, 3}, dtype); });
  for (const Tensor& part : parts) part.requires_grad_(differentiable);
  List strided;
  for (const Tensor& part : parts) strided.push_back(transpose(part, 0, 1));

  const auto note = [&](const std::string& name, const List& results) {
    List weights;
    for (std::size_t i = 0; i < results.size(); ++i) {
      found[name + std::to_string(group.ranks()[i])] = results[i].detach();
      weights.push_back(rough_terms(100 + group.ranks()[i], results[i].shape(), dtype).to(results[i].device()));
    }
    if (!results[0].requires_grad()) return;
    const List gradients = grad(results, parts, {.grad_outputs = weights, .retain_graph = false, .allow_unused = true});
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (gradients[i].defined()) found[name + "gradient " + std::to_string(group.ranks()[i])] = gradients[i];
    }
  };
  const comm::Reduce reduce = differentiable ? comm::Reduce::mean : comm::Reduce::max;
  note("all_reduce ", comm::all_reduce(strided, group));
  note("other reduction ", comm::all_reduce(parts, group, reduce));
  note("reduce_scatter ", comm::reduce_scatter(parts, group, 0, reduce));
  note("all_gather ", comm::all_gather(parts, group, 1));
  note("all_to_all ", comm::all_to_all(parts, group, 0, 1));
  const NoGrad no_grad;
  const int root = group.size() - 1;
  note("broadcast ", comm::broadcast(parts.back(), group, root));
  note("scatter ", comm::scatter(parts.back(), group, 0, root));
  const Tensor total = comm::reduce_add(parts, group, root), joined = comm::gather(parts, group, 0, root);
  if (group.ranks().back() == root) found.insert({{"reduce_add", total}, {"gather", joined}});
  return found;
}

void check_same_results(const StateDict& got, const StateDict& wanted) {
  for (const auto& [name, values] : got) {
    CAPTURE(name);
    CHECK(matches(values, wanted.at(name), 0));
  }
}

}  // namespace

TEST_CASE("logical ranks lie on the devices in runs", "[comm][same-bits]") {
  const comm::Group group(cpus(3), {.logical_ranks = 8});
  CHECK(group.devices() == Devices{cpu(0), cpu(0), cpu(0), cpu(1), cpu(1), cpu(1), cpu(2), cpu(2)});
  CHECK(group == comm::world({.devices = cpus(3), .logical_ranks = 8}));
  CHECK(group != comm::Group(group.devices()));
  CHECK(group.subgroup({0, 7}).devices() == Devices{cpu(0), cpu(2)});
  CHECK(group.subgroup({7, 1, 0}).subgroup({2, 1}) == comm::Group(cpus(1), {.logical_ranks = 2}));
  CHECK(group.subgroup({0}) != group.subgroup({1}));
  CHECK_ERROR(comm::Group(cpus(3), {.logical_ranks = 2}), "3 devices", "2 logical ranks");
  CHECK_ERROR(comm::Group(cpus(1), {.logical_ranks = -1}), "logical_ranks is -1");
  CHECK_ERROR(comm::Group({cpu(), cuda()}, {.logical_ranks = 2}), "only GPUs or only CPUs");
}

TEST_CASE("a sum over logical ranks is pairwise, and rounded once", "[comm][same-bits]") {
  const comm::Group group(cpus(3), {.logical_ranks = 4});
  const auto total = [&](const std::vector<double>& terms, DType dtype) {
    return comm::all_reduce(for_own_ranks(group, [&](int rank) { return full({1}, terms[rank], {dtype}); }), group);
  };
  CHECK(holds(total({0x1p24, 0, 1, 1}, f32).back(), {0x1p24 + 2}, 0));
  CHECK(holds(total({256, 1, 0.5, 0.5}, bf16).back(), {258}, 0));

  const List results = total({1, 2, 3, 4}, f32);
  results[0].zero_();
  CHECK(holds(results[1], {10}));
}

TEST_CASE("collectives of logical ranks have the same bits on any number of devices", "[comm][same-bits]") {
  for (const auto& [ranks, dtype] : std::map<int, DType>{{3, i32}, {6, bf16}, {7, f64}, {8, f32}}) {
    const StateDict wanted = every_collective(comm::Group(cpus(1), {.logical_ranks = ranks}), dtype);
    for (const auto& [name, values] : every_collective(comm::Group(cpus(ranks)), dtype)) {
      CAPTURE(ranks, name);
      CHECK(matches(wanted.at(name), values, dtype == bf16 ? 1e-2 : 1e-4));
    }
    for (const int devices : {2, 3, ranks}) {
      CAPTURE(ranks, devices);
      check_same_results(every_collective(comm::Group(cpus(devices), {.logical_ranks = ranks}), dtype), wanted);
    }
  }
}

TEST_CASE("logical ranks may be many, and out of order", "[comm][same-bits]") {
  const auto total = [](const comm::Group& group) {
    return comm::all_reduce(for_own_ranks(group, [](int rank) { return rough_terms(rank, {40}, f32); }), group).back();
  };
  const Tensor wanted = total(comm::Group(cpus(1), {.logical_ranks = 37}));
  CHECK(matches(wanted, total(comm::Group(Devices(37, cpu()))), 1e-4));
  for (const int devices : {2, 5}) CHECK(matches(total(comm::Group(cpus(devices), {.logical_ranks = 37})), wanted, 0));

  const comm::Group shuffled = comm::Group(cpus(3), {.logical_ranks = 8}).subgroup({6, 0, 3, 1, 7});
  check_same_results(every_collective(shuffled, f32),
                     every_collective(comm::Group(cpus(1), {.logical_ranks = 5}), f32));
}

GROUP_TEST("collectives of logical ranks have the same bits over each transport", "[comm][same-bits]") {
  const comm::Group logical = group.ranks().size() == static_cast<std::size_t>(group.size())
                                  ? comm::Group(group.devices(), {.transport = group.transport(), .logical_ranks = 7})
                                  : comm::world({.logical_ranks = 7});
  const comm::Group alone({logical.devices()[0]}, {.logical_ranks = 7});
  check_same_results(every_collective(logical, f32), every_collective(alone, f32));
}

PROCESS_TEST("processes must ask for the same logical ranks, and for enough", "[comm][same-bits]") {
  CHECK_ERROR(comm::world({.logical_ranks = 20 + group.rank()}), "20 in process 0", "21 in process 1");
  CHECK_ERROR(comm::world({.logical_ranks = 1}), "devices for 1 logical ranks");
}

TEST_CASE("logical ranks send no more than a ring, and keep one sum a device", "[comm][same-bits]") {
  constexpr std::size_t kBytes = 1000 * sizeof(float);
  for (const int ranks : {8, 11}) {
    for (const int devices : {1, 2, 4, 8}) {
      CAPTURE(ranks, devices);
      const comm::Group group(cpus(devices), {.logical_ranks = ranks});
      const List terms = for_own_ranks(group, [](int rank) { return full({1000}, rank, {f32}); });
      const Tensor x = comm::from_local(terms, group, comm::Placement::partial());
      const TransportSpy spy{comm::Group(cpus(devices))};
      reset_peak_memory(cpu());
      const std::size_t before = memory_stats(cpu()).live_bytes;
      CHECK(x[999].item() == ranks * (ranks - 1) / 2.0);
      CHECK(spy.sent_bytes == 2 * kBytes * (devices - 1));
      CHECK(memory_stats(cpu()).peak_bytes - before <= (devices == 1 ? 1.1 : 5) * kBytes);
    }
  }
}

}  // namespace ferry::testing
