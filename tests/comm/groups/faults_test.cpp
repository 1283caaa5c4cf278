// Calls that are wrong, ranks that disagree, and ranks that die or stall: each is an error, and none is a hang.
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <future>
#include <iostream>
#include <thread>

#include "comm/collectives/collective.h"
#include "kernels/runtime/late_errors.h"
#include "tests/comm/collectives/transport_spy.h"
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;
using comm::Group;
using comm::Reduce;

namespace {

void check_still_works(const Group& group) {
  const List parts = for_own_ranks(group, [](int) { return ones({}); });
  const double total = comm::all_reduce(parts, group)[0].item();  // outside CHECK, which would swallow an error
  CHECK(total == group.size());
}

}  // namespace

TEST_CASE("bad lists of devices and ranks are refused", "[comm]") {
  const Tensor x = ones({4});
  const Group pair({cpu(0), cpu(1)});
  CHECK_ERROR(Group(Devices{}), "Group", "empty");
  CHECK_ERROR(Group({cpu()}, {.transport = comm::TransportKind::nccl}), "Group", "NCCL was asked for");
  CHECK_ERROR(Group({cpu()}, {.transport = comm::TransportKind::mpi}), "Group", "comm::world()");
  CHECK_ERROR(pair.subgroup({0, 0}), "subgroup", "rank 0 is repeated");
  CHECK_ERROR(pair.subgroup({2}), "subgroup", "from 0 to 1");
  CHECK_ERROR(pair.rank(), "owns 2", "use ranks()");
  CHECK_ERROR(comm::broadcast(x, Devices{}), "broadcast", "empty");
  CHECK_ERROR(comm::broadcast(Tensor(), pair), "broadcast", "undefined");
  CHECK_ERROR(comm::reduce_add({}, cpu()), "reduce_add", "empty");
  CHECK_ERROR(comm::reduce_add({x, Tensor()}, cpu()), "reduce_add", "undefined");
  CHECK_ERROR(comm::all_reduce({x, x}, pair), "all_reduce", "rank 1 is on cpu:0", ".to(cpu(1))");
  CHECK_ERROR(comm::send(x, pair, 0, 0), "send", "two different ranks");
  CHECK_ERROR(comm::receive(pair, 0, 1), "receive", "call send");
  CHECK_ERROR(comm::set_timeout(0), "set_timeout", "positive");
  CHECK_ERROR(comm::average_gradients({x}, pair), "average_gradients", "one for each");
}

GROUP_TEST("a wrong call throws on every rank, and the group goes on", "[comm]") {
  const auto filled = [&](const Shape& shape, const Options& options = {}) {
    return for_own_ranks(group, [&](int) { return ones(shape, options); });
  };
  CHECK_ERROR(comm::reduce_add(filled({2}), group, group.size()), "reduce_add", "pass a rank from 0");
  CHECK_ERROR(comm::broadcast(filled({2})[0], group, -1), "broadcast", "the root is -1");
  CHECK_ERROR(comm::all_gather(filled({2}), group, 1), "all_gather", "dim 1");
  CHECK_ERROR(comm::all_gather(filled({}), group), "all_gather", "unsqueeze");
  CHECK_ERROR(comm::all_reduce({}, group), "all_reduce", "one for each");
  CHECK_ERROR(comm::all_reduce(filled({2}, {i64}), group, Reduce::mean), "all_reduce", ".to(f32)");
  CHECK_ERROR(comm::all_reduce(filled({2}, {.requires_grad = true}), group, Reduce::max), "all_reduce", "detach()");
  check_still_works(group);
  if (group.size() == 1) return;

  const auto first_differs = [&](const Tensor& first, const Tensor& others) {
    return for_own_ranks(group, [&](int rank) { return rank == 0 ? first : others; });
  };
  CHECK_ERROR(comm::all_reduce(first_differs(ones({6}), ones({4})), group), "shapes differ", "rank 0: ", "f32[6]",
              "rank 1: ", "f32[4]");
  CHECK_ERROR(comm::all_reduce(first_differs(ones({4}), ones({4}, {f64})), group), "dtypes differ", "f32[4]", "f64[4]");
  CHECK_ERROR(comm::all_gather(first_differs(ones({2, 2}), ones({2, 3})), group), "in every dim but 0");
  CHECK_ERROR(comm::average_gradients(std::vector<List>(group.ranks().size(), {Tensor()}), group), "not a leaf");
  check_still_works(group);
}

PROCESS_TEST("ranks that disagree all throw, naming each one's call", "[comm]") {
  const bool first = group.rank() == 0;
  const Options here{.device = group.device()};
  const Tensor x = ones({4}, here);
  CHECK_ERROR(comm::all_reduce({first ? ones({6}, here) : x}, group), "rank 0: all_reduce(sum) of f32[6]",
              "rank 1: all_reduce(sum) of f32[4]");
  CHECK_ERROR(comm::broadcast(x, group, first ? 0 : 1), "rank 0: broadcast(root 0)", "rank 1: broadcast(root 1)");
  CHECK_ERROR(comm::all_reduce({x}, group, first ? Reduce::sum : Reduce::max), "rank 0: all_reduce(sum)",
              "rank 1: all_reduce(max)");
  CHECK_ERROR(first ? comm::all_gather({x}, group) : comm::all_reduce({x}, group), "rank 0: all_gather(dim 0)",
              "rank 1: all_reduce(sum)");
  CHECK_ERROR(first ? comm::barrier(group) : comm::average_gradients({x}, group), "rank 0: barrier",
              "rank 1: average_gradients");
  CHECK_ERROR(comm::all_reduce({first ? Tensor() : x}, group), "on rank 0", "undefined");
  CHECK_ERROR(comm::average_gradients({first ? ones({6}, here) : x}, group), "parameter 0", "same model");
  if (group.rank() < 2) {
    CHECK_ERROR(comm::send(x, group, group.rank(), 1 - group.rank()), "send(from 0, to 1)", "send(from 1, to 0)");
  } else {
    CHECK_ERROR(comm::receive(group, 0, 1), "owns no rank");
  }

  const Tensor w = ones({}, here).requires_grad_();
  {
    const GradMode only_the_others(!first);
    CHECK_ERROR(comm::all_reduce({w}, group), "rank 0 is under NoGrad");
  }
  const Tensor total = comm::all_reduce({w}, group)[0];
  CHECK_ERROR(first ? total.backward() : comm::barrier(group), "rank 0: backward at all_reduce", "rank 1: barrier");
  total.backward();
  CHECK(w.grad().item() == group.size());
}

// ---- Jobs that fail. Each scenario is a case that three processes run, of which the last is at fault.

namespace {

constexpr double kTimeout = 5, kAnswerWithin = 10, kStall = 60;
constexpr const char* kStart = "the fault begins";

void stall() { std::this_thread::sleep_for(std::chrono::duration<double>(kStall)); }

void announce() {
  comm::set_timeout(kTimeout);
  std::cout << kStart << '\n' << std::flush;
}

void scenario(const std::function<void()>& fault, const std::function<void(const Group&)>& others) {
  const Group world = comm::world();
  check_still_works(world);
  comm::barrier(world);
  announce();
  if (world.rank() == 2) return fault();
  try {
    others(world);
  } catch (const Error& error) {
    std::cout << concat("rank ", world.rank(), " caught: ", error.what(), '\n') << std::flush;
  }
}

/// A collective with no agreement before it, as a compiled step replays one.
void replay_all_reduce(const Group& group, int64_t length = 1) {
  const Tensor x = ones({length}, {.device = group.device()});
  const comm::Ranks all{0, group.size()};
  (void)comm::apply_collective(group, {all, all, f32, x.shape()}, {&x, 1}, false)[0].to_vector<float>();
}

struct Ending {
  std::string output;
  int status = 0;
  double answered = kInf, ended = kInf;  // seconds after the fault began
};

struct Job {
  std::string scenario;
  std::vector<std::string> answer;  // words that the output must come to hold
};

Ending run(const Job& job, const std::string& kind) {
  using Clock = std::chrono::steady_clock;
  const std::string command = concat(std::filesystem::path(FERRY_SOURCE_DIR) / "tests/comm/launch", " 3 ", kind, ' ',
                                     std::filesystem::read_symlink("/proc/self/exe"), " 'scenario: ", job.scenario,
                                     "' --colour-mode none 2>&1");
  Ending ending;
  std::FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) return ending;
  std::optional<Clock::time_point> start;
  const auto elapsed = [&] { return start ? std::chrono::duration<double>(Clock::now() - *start).count() : kInf; };
  const auto said = [&](const std::string& words) { return ending.output.find(words) != std::string::npos; };
  for (std::array<char, 1024> line{}; std::fgets(line.data(), line.size(), pipe) != nullptr;) {
    ending.output += line.data();
    if (!start && said(kStart)) start = Clock::now();
    if (std::all_of(job.answer.begin(), job.answer.end(), said)) ending.answered = std::min(ending.answered, elapsed());
  }
  ending.status = pclose(pipe);
  ending.ended = elapsed();
  return ending;
}

void check_endings(const std::string& kind, const std::vector<Job>& jobs) {
  std::vector<std::future<Ending>> endings;
  endings.reserve(jobs.size());
  for (const Job& job : jobs) endings.push_back(std::async(std::launch::async, run, job, kind));
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Ending ending = endings[i].get();
    INFO(jobs[i].scenario << ":\n" << ending.output);
    CHECK(ending.answered < kAnswerWithin);
    CHECK(ending.ended < kStall / 2);
    CHECK(ending.status != 0);
  }
}

}  // namespace

TEST_CASE("scenario: exits", "[.]") {
  scenario([] { std::exit(0); }, check_still_works);
}

TEST_CASE("scenario: exits on a bad index", "[.]") {
  const auto exit_as_a_gpu_rank = [] {
    kernels::note_late_error(backend_of(comm::world().device()), "embedding: index 9");
    std::exit(1);
  };
  scenario(exit_as_a_gpu_rank, check_still_works);
}

TEST_CASE("scenario: is killed", "[.]") {
  scenario([] { std::raise(SIGKILL); }, [](const Group& world) { replay_all_reduce(world); });
}

TEST_CASE("scenario: stalls", "[.]") { scenario(stall, check_still_works); }

TEST_CASE("scenario: stalls in a replay", "[.]") {
  scenario(stall, [](const Group& world) { replay_all_reduce(world); });
}

TEST_CASE("scenario: stalls before its graph", "[.]") {
  const Group world = comm::world();
  const auto step = compile([&](const Tensor& x) { return comm::all_reduce({x}, world)[0]; });
  const auto call = [&] { step(ones({1}, {.device = world.device()})).item(); };
  call();
  TransportSpy spy(world);
  if (world.rank() == 2) spy.on_graph = stall;
  scenario(call, [&](const Group&) { call(); });
}

TEST_CASE("scenario: replays another size", "[.]") {
  scenario([] { replay_all_reduce(comm::world(), 1); }, [](const Group& world) { replay_all_reduce(world, 2); });
}

TEST_CASE("scenario: stalls at the end", "[.]") {
  scenario(stall, [](const Group&) {});
}

TEST_CASE("scenario: never joins", "[.]") {
  announce();
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    const char* rank = std::getenv(name);
    if (rank != nullptr && rank == std::string("2")) stall();
  }
  comm::world();
}

TEST_CASE("a dead or stalled process ends the job with a message", "[.][cpu-faults]") {
  const auto both_caught = [](const std::string& error) {
    return std::vector{"rank 0 caught: " + error, "rank 1 caught: " + error};
  };
  check_endings("cpu", {{"exits", both_caught("all_reduce: rank 2 has exited")},
                        {"exits on a bad index", both_caught("all_reduce: on rank 2, embedding: index 9")},
                        {"is killed", {"signal 9"}},
                        {"stalls", {"rank 0 waited 5 s for rank 2", "rank 1 waited 5 s for rank 2", "set_timeout"}},
                        {"stalls in a replay", {"rank 0 waited 5 s for rank 2", "rank 1 waited 5 s for rank 2"}},
                        {"replays another size", {"rank 2 sent 4 bytes where"}},
                        {"stalls at the end", {"ferry: exit: ", "waited 5 s for rank 2"}},
                        {"never joins", {"gave up after 5 s of waiting for the other processes"}}});
}

TEST_CASE("a dead or stalled GPU rank ends the job with a message", "[.][gpu-faults]") {
  if (cuda_device_count() == 0) SKIP("there is no GPU");
  check_endings("gpu", {{"is killed", {"signal 9"}},
                        {"stalls in a replay", {"caught: all_reduce: NCCL did not finish in 5 s"}},
                        {"stalls before its graph", {"caught: a compiled step: NCCL did not finish in 5 s"}}});
}
