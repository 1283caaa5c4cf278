// Collectives as programs use them, with the values that other engines have got wrong.
#include <algorithm>
#include <fstream>
#include <future>

#include "comm/collectives/collective.h"
#include "engine/autograd/collective_node.h"
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;
using comm::Group;
using comm::Reduce;

namespace {

List leaves(const Group& group, const std::function<Tensor(int)>& make) {
  List tensors = for_own_ranks(group, make);
  for (Tensor& x : tensors) x = x.detach().requires_grad_();
  return tensors;
}

/// Runs `body` on a subgroup, in the processes that have a part in it. A group that is too small runs nothing.
void on_ranks(const Group& group, const std::vector<int>& ranks, const std::function<void(const Group&)>& body) {
  if (*std::max_element(ranks.begin(), ranks.end()) >= group.size()) return;
  if (const Group part = group.subgroup(ranks); !part.ranks().empty()) body(part);
}

/// Backward from the sum over the ranks of weights[rank] x sum(output).
void backward_weighted(const List& outputs, const Group& group, const std::vector<double>& weights) {
  List losses;
  for (std::size_t i = 0; i < outputs.size(); ++i) losses.push_back(weights.at(group.ranks()[i]) * sum(outputs[i]));
  backward(losses);
}

}  // namespace

// ---- Among the devices of one process

DEVICE_TEST("a likelihood over scattered rows and a broadcast factor passes gradcheck", "[comm]") {
  const Devices three(devices.begin(), devices.begin() + 3);
  const auto likelihood = [&](const List& in) {
    const List rows = comm::scatter(in[0], three, 0), factors = comm::broadcast(in[1], three);
    List terms;
    for (std::size_t i = 0; i < three.size(); ++i) terms.push_back(sum(tanh(matmul(rows[i], factors[i]))));
    return comm::reduce_add(terms, device);
  };
  manual_seed(0);
  const List inputs{randn({7, 4}, {f64, device, true}), randn({4, 2}, {f64, device, true})};
  CHECK(matches(likelihood(inputs), sum(tanh(matmul(inputs[0], inputs[1]))), 1e-12));
  const GradcheckReport report = gradcheck(likelihood, inputs);
  INFO(report);
  CHECK(report.ok);
}

DEVICE_TEST("lists hold one tensor for each rank", "[comm]") {
  const Group pair({devices[0], devices[1]});
  const List parts{tensor({1, 2}).to(devices[0]), tensor({3, 4}).to(devices[1])};
  CHECK(holds(comm::all_reduce(parts, pair)[1], {4, 6}));
  CHECK(holds(comm::all_gather(parts, pair, 0)[0], {1, 2, 3, 4}));
  CHECK(holds(comm::reduce_scatter(parts, pair, 0)[1], {6}));
  CHECK(holds(comm::gather(parts, devices[1], 0), {1, 2, 3, 4}));
}

DEVICE_TEST("the source or destination may be outside the list, and devices may repeat", "[comm]") {
  const Devices others{devices[1], devices[2], devices[1]};
  const auto there_and_back = [&](const List& in) {
    List pieces = comm::scatter(in[0], others, -1), copies = comm::broadcast(in[0], others);
    for (Tensor& piece : pieces) piece = sin(piece);
    return comm::gather(pieces, devices[3], -1) * comm::reduce_add(copies, devices[3]);
  };
  for (const Device& home : {device, cpu(7)}) {
    const Tensor x = tensor({1, 2, 3, 4}, {2, 2}, {f64, home, true});
    CHECK(matches(there_and_back({x}), 3 * x * sin(x), 1e-12));
    CHECK(gradcheck(there_and_back, {x}).ok);
  }
  List many;
  for (int i = 0; i < 70; ++i) many.push_back(full({3}, i, {f32, devices[i % 4]}));
  CHECK(holds(comm::reduce_add(many, device), {2415, 2415, 2415}));
}

DEVICE_TEST("reduce_add takes no memory but its result's, and keeps the stride order", "[comm]") {
  if (Group(devices).transport() != comm::TransportKind::copies) SKIP("NCCL's buffers are dense and row-major");
  List parts;
  for (const Device& each : devices) parts.push_back(ones({2, 8, 16, 16}, {.device = each}).to(channels_last));
  for (const Device& each : devices) reset_peak_memory(each);
  const Tensor total = comm::reduce_add(parts, device);
  for (const Device& each : devices) CHECK(memory_stats(each).peak_bytes == memory_stats(each).live_bytes);
  CHECK(total.strides() == parts[0].strides());
  CHECK(mean(total).item() == 4);
}

DEVICE_TEST("threads may use one group at once", "[comm][threads]") {
  const Group group(devices);
  const auto work = [&](int value) {
    double total = 0;
    for (int round = 0; round < 50; ++round) {
      total += comm::all_reduce(for_own_ranks(group, [&](int) { return full({}, value); }), group)[round % 4].item();
    }
    return total;
  };
  auto other = std::async(std::launch::async, work, 1);
  CHECK(work(2) == 400);
  CHECK(other.get() == 200);
}

TEST_CASE("run alone, the world is a group of one and MPI is not loaded", "[comm]") {
  const Group world = comm::world({.devices = {cpu()}});
  CHECK(concat(world) == "1 rank in 1 process, over copies: there is one rank");
  CHECK(world == Group({cpu()}));
  CHECK(holds(comm::all_reduce({ones({})}, world, Reduce::mean)[0], {1}));
  std::ifstream maps("/proc/self/maps");
  CHECK(concat(maps.rdbuf()).find("libmpi") == std::string::npos);
}

PROCESS_TEST("the world says how it moves data, and why", "[comm]") {
  const bool on_gpus = cuda_device_count() > 0;
  CHECK(group == comm::world());
  CHECK(group.device() == (on_gpus ? cuda(group.rank() % cuda_device_count()) : cpu()));
  CHECK(group.transport() == (on_gpus ? comm::TransportKind::nccl : comm::TransportKind::mpi));
  CHECK(concat(group).starts_with(concat(group.size(), " ranks in ", group.size(), " processes, over ")));
  CHECK(concat(group).ends_with(on_gpus ? "GPUs in several processes" : "CPUs in several processes"));
}

// ---- Over every transport

GROUP_TEST("the loss is the sum of the ranks' losses", "[comm]") {
  on_ranks(group, {0, 1}, [](const Group& pair) {
    List x = leaves(pair, [](int) { return ones({2, 2}); }), transposed;
    for (const Tensor& each : x) transposed.push_back(transpose(each, 0, 1));
    backward_weighted(comm::all_gather(transposed, pair), pair, {1, 2});
    for (const Tensor& each : x) CHECK(holds(each.grad(), {3, 3, 3, 3}));

    for (const Reduce how : {Reduce::mean, Reduce::sum}) {
      x = leaves(pair, [](int rank) { return full({}, rank + 1.0); });
      const List y = comm::all_reduce(x, pair, how);
      backward_weighted(y, pair, {1, 3});
      for (const Tensor& each : y) CHECK(each.item() == (how == Reduce::mean ? 1.5 : 3));
      for (const Tensor& each : x) CHECK(each.grad().item() == (how == Reduce::mean ? 2 : 4));
    }
  });
  on_ranks(group, {1, 2}, [](const Group& pair) {
    const List x = leaves(pair, [](int) { return ones({1}); });
    backward_weighted(comm::broadcast(x[0], pair), pair, {1, 1});
    for (std::size_t i = 0; i < x.size(); ++i) {
      CHECK((pair.ranks()[i] == 0 ? bool(holds(x[i].grad(), {2})) : !x[i].grad().defined()));
    }
  });
  CHECK(group.subgroup({group.size() - 1}).size() == 1);
}

GROUP_TEST("a rank without a result calls backward on its token", "[comm]") {
  const List x = leaves(group, [](int rank) { return full({}, rank + 1.0); });
  List squares;
  for (const Tensor& each : x) squares.push_back(each * each);
  (5 * comm::reduce_add(squares, group)).backward();
  for (const Tensor& each : x) CHECK(each.grad().item() == 10 * each.item());
}

PROCESS_TEST("a rank takes part in backward even if its loss is a constant", "[comm]") {
  const Options here{.device = group.device()};
  const Tensor x = ones({2}, here).requires_grad_(group.rank() == 1);
  Tensor loss = sum(comm::all_reduce({x}, group)[0]);
  if (group.rank() != 0) loss = zeros({}, here);
  loss.backward();
  CHECK((group.rank() == 1 ? bool(holds(x.grad(), {1, 1})) : !x.grad().defined()));
}

GROUP_TEST("a pipeline of sends has the gradients of one device", "[comm]") {
  const List w = leaves(group, [](int rank) { return full({}, rank + 2.0); });
  const auto place = [&](int rank) { return std::find(group.ranks().begin(), group.ranks().end(), rank); };
  const auto owns = [&](int rank) { return place(rank) != group.ranks().end(); };
  List losses;
  for (const double input : {1, 10}) {
    Tensor x = full({}, input);
    for (int rank = 0; rank < group.size(); ++rank) {
      if (!owns(rank)) continue;
      const Tensor& weight = w[place(rank) - group.ranks().begin()];
      if (rank > 0 && !owns(rank - 1)) x = comm::receive(group, rank - 1, rank);
      x = x.to(weight.device()) * weight;
      if (rank + 1 < group.size()) x = comm::send(x, group, rank, rank + 1);
      if (!owns(rank + 1)) losses.push_back(x);
    }
  }
  backward(losses);
  double product = 11;
  for (int rank = 0; rank < group.size(); ++rank) product *= rank + 2;
  for (const Tensor& weight : w) CHECK(weight.grad().item() == product / weight.item());
}

GROUP_TEST("a collective may be inside a checkpoint, and a graph may be kept", "[comm]") {
  const List x = leaves(group, [](int) { return ones({1}); });
  const auto squared_total = [group](const List& in) {
    List totals = comm::all_reduce(in, group);
    for (Tensor& total : totals) total = total * total;
    return totals;
  };
  const List losses = checkpoint(squared_total, x);
  backward(losses, {}, {.retain_graph = true});
  backward(losses);
  for (const Tensor& each : x) CHECK(each.grad().item() == 4 * group.size() * group.size());
  CHECK_ERROR(backward(losses), "an earlier backward");
}

PROCESS_TEST("graphs that no rank keeps are freed", "[comm]") {
  const Tensor w = ones({}, {.device = group.device(), .requires_grad = true});
  for (int step = 0; step < 10; ++step) comm::all_reduce(comm::all_reduce({w * w}, group), group);
  CHECK(open_collective_nodes().size() <= 4);
  comm::barrier(group);
  CHECK(open_collective_nodes().empty());
  if (group.rank() == 0) (w * w).backward();  // and so a rank may run backward alone
}

GROUP_TEST("gradients are averaged without a flag for those that are unused", "[comm]") {
  on_ranks(group, {0, 1}, [](const Group& pair) {
    std::vector<List> replicas;
    for (std::size_t i = 0; i < pair.ranks().size(); ++i) {
      const Options options{.device = pair.devices()[i], .requires_grad = true};
      const Tensor a = ones({}, options), b = ones({}, options), c = ones({}, options);
      (pair.ranks()[i] == 0 ? 2 * a : 4 * a + 6 * b).backward();
      replicas.push_back({a, b, c});
    }
    comm::average_gradients(replicas, pair);
    for (const List& replica : replicas) {
      CHECK(holds(stack({replica[0].grad(), replica[1].grad()}), {3, 3}));
      CHECK_FALSE(replica[2].grad().defined());
      optim::SGD(replica, {.lr = 0.1, .weight_decay = 1}).step();
      CHECK(holds(stack(replica), {0.6, 0.6, 1}));
    }
  });
  CHECK_NOTHROW(comm::average_gradients(std::vector<List>(group.ranks().size()), group));
}

GROUP_TEST("the size of the buckets does not change the average", "[comm]") {
  const List models{randn({3}), randn({2, 3, 2, 2}).to(channels_last), zeros({0, 2}), randn({5}, {f64}), randn({})};
  for (const std::size_t bucket_bytes : {0, 64, 1 << 20}) {
    std::vector<List> replicas(group.ranks().size());
    for (const Tensor& model : models) {
      const List copies = leaves(group, [&](int) { return model; });
      for (std::size_t i = 0; i < copies.size(); ++i) {
        copies[i].set_grad(copies[i].detach() * (2 * group.ranks()[i] + 1));
        replicas[i].push_back(copies[i]);
      }
    }
    comm::average_gradients(replicas, group, {bucket_bytes});
    for (const List& replica : replicas) {
      for (std::size_t p = 0; p < models.size(); ++p) CHECK(matches(replica[p].grad(), models[p] * group.size()));
    }
  }
}

GROUP_TEST("half types are rounded once, and deterministic sums go in the order of the ranks", "[comm]") {
  const List halves = for_own_ranks(group, [](int rank) { return full({1}, rank == 0 ? 256 : 1, {bf16}); });
  CHECK(matches(comm::all_reduce(halves, group)[0], full({1}, 255 + group.size()).to(bf16), 0));
  const List large = for_own_ranks(group, [](int) { return full({1}, 60000, {f16}); });
  CHECK(holds(comm::all_reduce(large, group, Reduce::mean)[0], {60000}, 0));

  const Deterministic exact;
  for (const int64_t size : {100, 10000}) {
    const Tensor all = randn({group.size(), size});
    Tensor wanted = all[0];
    for (int rank = 1; rank < group.size(); ++rank) wanted = wanted + all[rank];
    const List parts = for_own_ranks(group, [&](int rank) { return all[rank]; });
    for (const Tensor& total : comm::all_reduce(parts, group)) CHECK(matches(total, wanted, 0));
  }
}

GROUP_TEST("inputs may be overwritten or dropped as soon as the call returns", "[comm]") {
  List results;
  for (int round = 0; round < 10; ++round) {
    List parts = for_own_ranks(group, [&](int) { return full({4096}, round, {f32}); });
    results.push_back(comm::all_gather(parts, group).back());
    for (const Tensor& part : parts) part.fill_(-1);
  }
  for (int round = 0; round < 10; ++round) CHECK(all(results[round] == round).item<bool>());
}

GROUP_TEST("a collective runs again on other tensors, as a compiled step needs", "[comm]") {
  const comm::Ranks everyone{0, group.size()};
  const auto op =
      std::make_shared<const comm::Collective>(group, std::vector{comm::Pattern{everyone, everyone, f32, {1}}});
  for (const double value : {1, 2, 3}) {
    const List inputs = for_own_ranks(group, [&](int) { return full({1}, value); });
    const List outputs = for_own_ranks(group, [](int) { return full({1}, kNan); });
    apply_into(op, inputs, outputs);
    for (const Tensor& output : outputs) CHECK(holds(output, {value * group.size()}));
  }
}

GROUP_TEST("a large sum may go to a rank that gives no part of it", "[comm]") {
  const int last = group.size() - 1;
  if (last == 0) return;
  List parts = for_own_ranks(group, [](int rank) { return full({20001}, rank + 1, {bf16}); });
  if (group.ranks().back() == last) parts.pop_back();
  const Tensor total = comm::apply_collective(group, {{0, last}, {last}, bf16, {20001}}, parts, false)[0];
  CHECK(all(total == (group.ranks().back() == last ? last * (last + 1) / 2 : 0)).item<bool>());
}
