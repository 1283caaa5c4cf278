// A host program, for what shows only in a process of its own: `host <scenario> <device>`. It prints nothing unless a
// check fails, and exits with 77 if it lacks the device.
#include <ferry/ferry.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

using namespace ferry;

#define EXPECT(condition) ((condition) ? void() : throw Error("line " + std::to_string(__LINE__) + ": " #condition))

namespace {

std::ptrdiff_t entries(const char* folder) { return std::distance(std::filesystem::directory_iterator(folder), {}); }
std::ptrdiff_t threads() { return entries("/proc/self/task"); }

bool has_loaded(std::initializer_list<const char*> libraries) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    for (const char* library : libraries) {
      if (line.find(library) != std::string::npos) return true;
    }
  }
  return false;
}

/// What the host has set for the process as a whole.
struct Settings {
  Settings() {
    for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGINT, SIGTERM, SIGPIPE, SIGCHLD, SIGUSR1}) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      handlers.emplace_back(action.sa_handler, action.sa_flags & (SA_SIGINFO | SA_ONSTACK | SA_RESTART));
    }
  }
  bool operator==(const Settings&) const = default;

  std::vector<std::pair<void (*)(int), int>> handlers;
  std::ios::fmtflags format = std::cout.flags();
  std::streamsize precision = std::cout.precision();
  std::streambuf *out = std::cout.rdbuf(), *err = std::cerr.rdbuf();
};

struct Job {
  explicit Job(const Device& device, std::int64_t width = 8)
      : model(nn::Linear(width, width), nn::ReLU(), nn::Linear(width, 4)),
        optimizer(model.to(device).parameters()),
        x(randn({width, width}).to(device)),
        y(randint(0, 4, {width}).to(device)) {}

  Tensor step() {
    optimizer.zero_grad();
    const Tensor loss = cross_entropy(model(dropout(x, 0.1)), y);
    loss.backward();
    optimizer.step();
    return loss.detach();
  }

  nn::Sequential model;
  optim::AdamW optimizer;
  Tensor x, y;
  std::function<Tensor()> compiled = compile([this] { return step(); });
};

void guest(const Device& device) {
  const auto environment = [] {
    std::vector<std::string> all;
    for (char** entry = environ; *entry != nullptr; ++entry) all.emplace_back(*entry);
    return all;
  };
  const Settings before;
  const std::vector<std::string> variables = environment();
  Job job(device, 512);
  set_num_threads(1);
  job.step().item();
  EXPECT(device.is_cuda() || threads() == 1);
  set_num_threads(3);
  job.compiled().item();
  EXPECT(Settings() == before);
  if (device.is_cuda()) return;
  EXPECT(threads() == 3);
  EXPECT(environment() == variables);
  EXPECT(!has_loaded({"libcuda", "libnvrtc", "libcublas", "libcudnn", "libnccl", "libmpi"}));

  // Were a worker to take it, it would end the process.
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
  kill(getpid(), SIGUSR1);
  job.step();
  EXPECT(sigwaitinfo(&awaited, nullptr) == SIGUSR1);
}

void joins(const Device& device) {
  const Settings before;
  const comm::Group world = comm::world({.devices = {device}});
  EXPECT(comm::all_reduce({ones({}, {.device = device})}, world)[0].item<int>() == 2);
  EXPECT(Settings() == before);
}

/// Uses ferry as it is destroyed.
struct Straggler {
  ~Straggler() {
    if (job == nullptr) return;
    const comm::Traffic traffic;
    try {
      job->step().item();
      job->compiled().item();
    } catch (const Error&) {
      if (job->x.device().is_cpu()) std::abort();  // a GPU's driver may have shut down by now
    }
  }

  std::unique_ptr<Job> job;
};

Straggler early;  // made before anything of ferry's, so destroyed after it
std::optional<data::Loader> loader;

void leave_things_behind(const Device& device) {
  thread_local Straggler of_thread;
  static Straggler late;
  const comm::Traffic traffic;
  for (Straggler* straggler : {&early, &of_thread, &late}) {
    straggler->job = std::make_unique<Job>(device);
    for (int call = 0; call < 3; ++call) straggler->job->compiled();
  }
  loader.emplace(std::vector{zeros({1000, 64})}, data::LoaderOptions{.device = device});
  loader->begin();
}

void exits_beside_a_thread(const Device& device) {
  static std::atomic<int> steps{0};
  std::thread([device] {
    try {
      for (Job job(device, 1024);; ++steps) job.step();  // so wide that it is mostly inside a vendor's product
    } catch (const Error&) {
      if (device.is_cpu() || steps < 3) std::abort();
    }
  }).detach();
  while (steps < 3) std::this_thread::yield();
}

void exits_from_a_thread(const Device& device) {
  std::thread([&] { leave_things_behind(device); }).join();
  std::thread([] { std::exit(0); }).join();
}

void stays_flat(const Device& device) {
  constexpr int kSteps = 100'000;
  constexpr std::size_t kSlack = 64 << 10;  // less than a byte a step
  Job job(device);
  for (const bool compiled : {false, true}) {
    const auto train = [&](int steps) {
      for (int i = 0; i < steps; ++i) compiled ? job.compiled() : job.step();
      synchronize(device);
      const struct mallinfo2 heap = mallinfo2();
      return std::pair(memory_stats(device), heap.uordblks + heap.hblkhd);
    };
    const auto [before, heap_before] = train(kSteps / 10);
    const auto [after, heap_after] = train(kSteps);
    EXPECT(after.live_bytes == before.live_bytes);
    EXPECT(after.reserved_bytes == before.reserved_bytes);
    EXPECT(heap_after < heap_before + kSlack);
  }
}

/// Work that cuDNN refuses, twice.
void falls_back(const Device& device) {
  const Tensor one = ones({1, 1, 1, 1}, {f32, device}), very_wide = ones({2, 2048}, {bf16, device, true});
  for (int call = 0; call < 2; ++call) {
    EXPECT(sum(conv_transpose2d(one, one, {}, {.output_padding = 1, .dilation = 2})).item() == 1);
    const Tensor attended = mean(scaled_dot_product_attention(very_wide, very_wide, very_wide));
    attended.backward();
    EXPECT(attended.item() == 1);
  }
}

/// Long enough for cuDNN to be asked.
void attends_quietly(const Device& device) {
  const Tensor x = ones({1, 2, 2048, 64}, {bf16, device, true});
  const Tensor attended = mean(scaled_dot_product_attention(x, x, x));
  attended.backward();
  EXPECT(attended.item() == 1);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(const Device&)> scenarios{{"guest", guest},
                                                                 {"joins", joins},
                                                                 {"exits_with_statics", leave_things_behind},
                                                                 {"exits_beside_a_thread", exits_beside_a_thread},
                                                                 {"exits_from_a_thread", exits_from_a_thread},
                                                                 {"stays_flat", stays_flat},
                                                                 {"falls_back", falls_back},
                                                                 {"attends_quietly", attends_quietly}};
  try {
    EXPECT(argc == 3 && scenarios.contains(argv[1]));
    EXPECT(threads() == 1 && !has_loaded({"libopenblas", "libcuda", "libz.so"}));  // nothing before the first call
    const Device device(argv[2]);
    if (device.is_cuda() && cuda_device_count() == 0) return 77;
    scenarios.at(argv[1])(device);
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
