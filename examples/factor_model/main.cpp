// A factor model whose data is too large for one device. The rows are scattered, the two factors are broadcast, and
// each device computes the likelihood of its rows. Summing those with reduce_add gives the loss curve of copying and
// summing, and of one device. Under mpirun, each process takes one share of the rows.
#include <ferry/ferry.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <stdexcept>

#include "examples/common/program.h"

using namespace ferry;

namespace {

using List = std::vector<Tensor>;

constexpr std::int64_t kRows = 1001, kColumns = 200, kRank = 4;
std::int64_t steps = 40;

/// Observations, and the number of the row that each is.
struct Data {
  Tensor values, rows;
};

/// On a CPU device that computes nothing, as a stand-in for the disk.
Data make_data() {
  const Options store{.device = cpu(255)};
  Generator generator{.seed = 1};
  const Tensor left = randn({kRows, kRank}, store, generator), right = randn({kRank, kColumns}, store, generator);
  return {matmul(left, right) + 0.1 * randn({kRows, kColumns}, store, generator), arange(kRows, store)};
}

/// The negative Gaussian log-likelihood of some rows, as their part of the mean over all.
Tensor likelihood(const Data& data, const Tensor& left, const Tensor& right) {
  return sum(square(matmul(index_select(left, 0, data.rows), right) - data.values)) / (2 * kRows * kColumns);
}

struct Run {
  std::string name;
  std::vector<double> losses;
};

/// Plain SGD, in which a gradient that is lost or counted twice bends the curve.
Run train(std::string name, const Device& home, const std::function<Tensor(const Tensor&, const Tensor&)>& loss_of) {
  manual_seed(0);
  const Tensor left = (0.3 * randn({kRows, kRank}, {.device = home})).requires_grad_();
  const Tensor right = (0.3 * randn({kRank, kColumns}, {.device = home})).requires_grad_();
  optim::SGD sgd({left, right}, {.lr = 150});
  Run run{std::move(name), {}};
  for (std::int64_t step = 0; step < steps; ++step) {
    sgd.zero_grad();
    const Tensor loss = loss_of(left, right);
    loss.backward();
    sgd.step();
    run.losses.push_back(loss.item());
  }
  return run;
}

Run on_one_device(const Data& data, const Device& device) {
  const Data whole{data.values.to(device), data.rows.to(device)};
  return train("one device", device,
               [&](const Tensor& left, const Tensor& right) { return likelihood(whole, left, right); });
}

std::vector<Run> on_devices(const Data& data, const std::vector<Device>& devices) {
  const List values = comm::scatter(data.values, devices), rows = comm::scatter(data.rows, devices);
  for (const Device& device : devices) {
    const std::size_t held = memory_stats(device).peak_bytes, whole = data.values.numel() * sizeof(float);
    std::cout << device << " holds " << held << " of the data's " << whole << " bytes\n";
    const bool has_every_share = std::count(devices.begin(), devices.end(), device) == std::ssize(devices);
    if (held >= whole && !has_every_share) throw std::runtime_error("one device holds all of the data");
  }
  const auto terms = [&](const Tensor& left, const Tensor& right) {
    const List lefts = comm::broadcast(left, devices), rights = comm::broadcast(right, devices);
    List parts;
    for (std::size_t i = 0; i < devices.size(); ++i) {
      parts.push_back(likelihood({values[i], rows[i]}, lefts[i], rights[i]));
    }
    return parts;
  };
  const Device home = devices.front();
  const auto reduced = [&](const Tensor& left, const Tensor& right) {
    return comm::reduce_add(terms(left, right), home);
  };
  const auto copied = [&](const Tensor& left, const Tensor& right) {
    Tensor total = zeros({}, {.device = home});
    for (const Tensor& part : terms(left, right)) total = total + part.to(home);
    return total;
  };
  return {train("reduce_add", home, reduced), train("copy-then-sum", home, copied)};
}

/// Only rank 0's factors are read and trained, and only its losses mean anything: the others' are tokens.
Run on_processes(const Data& data, const comm::Group& world) {
  const auto share = [&](const Tensor& all) {
    return slice(all, 0, world.rank(), kRows, world.size()).to(world.device());
  };
  const Data own{share(data.values), share(data.rows)};
  return train(std::to_string(world.size()) + " processes", world.device(),
               [&](const Tensor& left, const Tensor& right) {
                 const Tensor own_left = comm::broadcast(left, world)[0], own_right = comm::broadcast(right, world)[0];
                 return comm::reduce_add({likelihood(own, own_left, own_right)}, world);
               });
}

/// Prints the curves, and throws unless they are the last one's.
void compare(const std::vector<Run>& runs) {
  constexpr int kWidth = 15;
  const std::vector<double>& wanted = runs.back().losses;
  std::cout << "step";
  for (const Run& run : runs) std::cout << std::setw(kWidth) << run.name;
  for (std::size_t step = 0; step < wanted.size(); ++step) {
    const bool shown = step % 5 == 0 || step + 1 == wanted.size();
    if (shown) std::cout << '\n' << std::setw(4) << step;
    for (const Run& run : runs) {
      if (shown) std::cout << std::setw(kWidth) << run.losses[step];
      if (std::abs(run.losses[step] - wanted[step]) <= 1e-4 * wanted[step]) continue;
      throw std::runtime_error(run.name + " leaves the curve of one device at step " + std::to_string(step));
    }
  }
  if (!(wanted.back() < wanted.front())) throw std::runtime_error("the loss did not fall");
  std::cout << "\nThe curves are the same.\n";
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Device> devices;
  example::Program program("A factor model over several devices, or over the processes of mpirun");
  return program.devices(devices, 4).flag("--steps", steps, "Steps of SGD", 2).run(argc, argv, [&] {
    const Data data = make_data();
    const comm::Group world = comm::world();
    const bool alone = world.size() == 1;
    std::vector<Run> runs = alone ? on_devices(data, devices) : std::vector{on_processes(data, world)};
    if (world.rank() != 0) return;
    std::cout << (alone ? comm::Group(devices) : world) << '\n';
    runs.push_back(on_one_device(data, alone ? devices.front() : world.device()));
    compare(runs);
  });
}
