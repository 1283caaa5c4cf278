// Whole models trained over groups, against the same on one device.
#include <map>

#include "examples/models/dcgan.h"
#include "examples/models/gpt.h"
#include "examples/models/resnet.h"
#include "examples/models/seq2seq.h"
#include "examples/models/unet.h"
#include "tests/support/groups.h"

namespace ferry::testing {
namespace {

using comm::Group;
using comm::Placement;

/// Where a run's model and batches go.
struct Place {
  Device device;
  std::optional<Group> group = {};
  bool fully_sharded = false, compiled = false;

  void operator()(nn::Module& model) const {
    model.to(f64);
    fully_sharded ? nn::fully_shard(model, *group) : void(model.to(device));
  }

  Tensor operator()(const Tensor& batch, int64_t dim = 0) const {
    return group ? comm::shard(batch, *group, dim) : batch.to(device);
  }
};

Place on(const Group& group, bool fully_sharded = false) { return {group, group, fully_sharded}; }

/// Trains from one seed, and gives the parameters and buffers.
StateDict train(nn::Module& model, const Place& place, int steps, const std::function<Tensor()>& loss) {
  place(model);
  // Where a true gradient is zero, as that of a bias before a batch norm, a tiny eps would blow rounding up to a step.
  optim::AdamW optimizer(model.parameters(), {.lr = 3e-3, .eps = 1e-4});
  const auto step = [&] {
    optimizer.zero_grad();
    loss().backward();
    clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
  };
  const auto fast_step = compile(step);
  for (int i = 0; i < steps; ++i) place.compiled ? fast_step() : step();
  CHECK(fast_step.traces() == (place.compiled ? 1 : 0));
  return model.state_dict();
}

nn::Sequential small_mlp() {
  using namespace nn;
  return Sequential(Linear(6, 9), BatchNorm1d(9), ReLU(), Dropout(0.2), Linear(9, 4));
}

StateDict mlp(const Place& place, int steps) {
  nn::Sequential model = small_mlp();
  return train(model, place, steps, [&] {
    const Tensor labels = tensor({0, 3, -100, 1, 2, 2, -100}, {7}, {i64});
    const Tensor weight = tensor({1, 2, 0.5, 3}, {4}, {f64, place.device});
    return cross_entropy(model(place(randn({7, 6}, {f64}))), place(labels), {.weight = weight});
  });
}

StateDict resnet(const Place& place, int steps) {
  example::ResNet model({.blocks = {1, 1, 1, 1}, .width = 2, .classes = 3});
  model.to(channels_last);
  return train(model, place, steps, [&] {
    const Tensor images = place(randn({5, 3, 36, 36}, {f64}));
    return cross_entropy(model(dropout(images, 0.1)), place(randint(0, 3, {5})));
  });
}

StateDict dcgan(const Place& place, int steps) {
  struct Both : nn::Module {
    example::DcganOptions sizes{.noise = 5, .width = 2, .channels = 1, .doublings = 2};
    example::DcganGenerator forger{sizes};
    example::DcganDiscriminator critic{sizes};
    void list_members(nn::Members& members) override { members.add_all("forger, critic", forger, critic); }
  } model;
  const auto judged = [&](const Tensor& images, double realness) {
    const Tensor logits = model.critic(dropout(images, 0.1));
    return binary_cross_entropy_with_logits(logits, full_like(logits, realness));
  };
  return train(model, place, steps, [&] {
    const Tensor fake = model.forger(place(randn({5, 5}, {f64})));
    const Tensor of_real = judged(place(randn({5, 1, 16, 16}, {f64})), 0.9), of_fake = judged(fake.detach(), 0);
    return of_real + of_fake + judged(fake, 1);
  });
}

StateDict lstm(const Place& place, int steps) {
  example::Seq2Seq model(7, 6, 4);
  return train(model, place, steps, [&] {
    const Tensor source = place(randint(1, 7, {4, 5}), 1), lengths = place(randint(1, 5, {5}));
    const Tensor target = place(randint(0, 6, {4, 5}), 1);
    const Tensor logits = dropout(model(source, lengths, slice(target, 0, 0, -1)), 0.1);
    return cross_entropy(flatten(logits, 0, 1), flatten(slice(target, 0, 1)), {.ignore_index = 0});
  });
}

StateDict unet(const Place& place, int steps) {
  example::UNet model(1, 2);
  return train(model, place, steps, [&] {
    const Tensor clean = place(randn({3, 1, 8, 8}, {f64})), noisy = clean + randn_like(clean);
    return mse_loss(model(noisy, dropout(clean, 0.3)), clean);
  });
}

constexpr example::GptOptions kTinyGpt{
    .vocabulary = 11, .context = 6, .width = 8, .heads = 2, .layers = 2, .dropout = 0.1};

Tensor next_token_loss(example::Gpt& model, const Tensor& tokens) {
  return cross_entropy(flatten(model(slice(tokens, 1, 0, -1)), 0, 1), flatten(slice(tokens, 1, 1)));
}

StateDict gpt(const Place& place, int steps) {
  example::Gpt model(kTinyGpt);
  return train(model, place, steps, [&] { return next_token_loss(model, place(randint(0, 11, {5, 6}))); });
}

using Run = StateDict (*)(const Place&, int);

StateDict seeded(Run run, const Place& place, int steps) {
  manual_seed(3);
  return run(place, steps);
}

void check_states(const StateDict& got, const StateDict& wanted) {
  REQUIRE(got.size() == wanted.size());
  for (const auto& [name, values] : wanted) {
    CAPTURE(name);
    const Tensor gap = abs(got.at(name).to(cpu()) - values.to(cpu()));
    CHECK(max(gap).item() <= 1e-9);
  }
}

/// Twenty steps data parallel, and three fully sharded.
void check_model(Run run, const Group& given) {
  std::vector groups{given};
  if (given.size() == 1) groups.insert(groups.end(), {Group({cpu(0), cpu(1)}), Group(cpu_devices())});
  const StateDict wanted = seeded(run, {cpu()}, 20);
  for (const Group& group : groups) {
    CAPTURE(group.size());
    const comm::Traffic traffic;
    const StateDict got = seeded(run, on(group), 20);
    INFO(traffic);
    CHECK(traffic.fallbacks.empty());
    CHECK(traffic.collectives.size() == (group.size() > 1 ? 1 : 0));  // nothing but all_reduce
    CHECK((group.size() == 1 || traffic.collectives.at("all_reduce").at("gradients").calls == 20));
    check_states(got, wanted);
  }
  check_states(seeded(run, on(given, true), 3), seeded(run, {cpu()}, 3));
}

std::size_t bytes_of(const List& tensors) {
  std::size_t bytes = 0;
  for (const Tensor& x : tensors) bytes += x.numel() * itemsize(x.dtype());
  return bytes;
}

void check_gradients(const nn::Module& got, const nn::Module& wanted) {
  const List own = got.parameters(), other = wanted.parameters();
  for (std::size_t i = 0; i < own.size(); ++i) CHECK(matches(own[i].grad(), other[i].grad(), 1e-11));
}

/// Two equal models in f64.
template <class Make>
auto twins(const Make& make) {
  const auto one = [&] {
    manual_seed(5);
    auto model = make();
    model.to(f64);
    return model;
  };
  return std::pair(one(), one());
}

auto twin_gpts() {
  return twins([] { return example::Gpt(kTinyGpt); });
}

auto twin_mlps() {
  return twins([] { return nn::Sequential(nn::Linear(6, 10), nn::ReLU(), nn::Linear(10, 4)); });
}

}  // namespace

GROUP_TEST("an MLP trains as on one device", "[shard][models]") { check_model(mlp, group); }
GROUP_TEST("a ResNet trains as on one device", "[shard][models]") { check_model(resnet, group); }
GROUP_TEST("a DCGAN trains as on one device", "[shard][models]") { check_model(dcgan, group); }
GROUP_TEST("an LSTM whose batch is dim 1 trains as on one device", "[shard][models]") { check_model(lstm, group); }
GROUP_TEST("a UNet trains as on one device", "[shard][models]") { check_model(unet, group); }
GROUP_TEST("GPT-2 trains as on one device", "[shard][models]") { check_model(gpt, group); }

GROUP_TEST("compiled steps train as eager ones do on one device", "[compile][models]") {
  // A GPU compiles kernels for each shape, and ranks that share one are slow, so only CPUs take every model each way.
  const bool on_cpus = group.devices().front().is_cpu();
  for (const Run run : on_cpus ? std::vector{mlp, resnet, dcgan, lstm, unet, gpt} : std::vector{mlp, gpt}) {
    const StateDict wanted = seeded(run, {cpu()}, 3);
    check_states(seeded(run, {group, group, false, true}, 3), wanted);
    if (on_cpus || run == mlp) check_states(seeded(run, {group, group, true, true}, 3), wanted);
  }
}

PROCESS_TEST("when one process must trace again, all do", "[compile]") {
  const auto step = compile([&](const Tensor& x) { return comm::all_gather({x * 2}, group, 0)[0]; });
  for (const int length : {1, 1, 1, 3, 3, 3, 1}) {
    const Tensor x = ones({group.ranks()[0] == 0 ? length : 1}, {.device = group.devices()[0]});
    CHECK(holds(step(x), std::vector<double>(length + group.size() - 1, 2)));
  }
  CHECK(step.traces() == (group.size() > 1 ? 3 : 2));
}

#define COMPILED_MODEL_TEST(name, run)                                                \
  DEVICE_TEST(name " trains compiled as it does eager", "[compile][models]") {        \
    check_states(seeded(run, {device, {}, false, true}, 4), seeded(run, {cpu()}, 4)); \
  }
COMPILED_MODEL_TEST("a ResNet", resnet)
COMPILED_MODEL_TEST("a DCGAN", dcgan)
COMPILED_MODEL_TEST("an LSTM", lstm)
COMPILED_MODEL_TEST("a UNet", unet)
COMPILED_MODEL_TEST("GPT-2", gpt)

TEST_CASE("each gradient is reduced once, tied or not, in buckets while backward goes on", "[shard]") {
  const Group group({cpu(0), cpu(1)});
  example::Gpt model(kTinyGpt);
  const Tensor loss =
      next_token_loss(static_cast<example::Gpt&>(model.to(group)), comm::shard(randint(0, 11, {5, 6}), group));
  const comm::Traffic traffic;
  loss.backward();
  CHECK(traffic.total("all_reduce").calls == 1);
  CHECK(traffic.total("all_reduce").bytes == bytes_of(model.parameters()));

  nn::Sequential wide(nn::Linear(2, 2000), nn::Linear(2000, 2000), nn::Linear(2000, 2000));
  const Tensor x = comm::shard(ones({2, 2}), group).requires_grad_(), early = x * 2;
  const Tensor total = sum(static_cast<nn::Sequential&>(wide.to(group))(early));
  const comm::Traffic of_wide;
  std::size_t reduced_early = 0;
  early.register_hook([&](const Tensor&) {
    reduced_early = of_wide.total("all_reduce").calls;
    return Tensor();
  });
  total.backward();
  CHECK(reduced_early == 1);
  CHECK(of_wide.total("all_reduce").calls == 2);
}

GROUP_TEST("micro-batches weigh every sample alike and reduce once", "[shard]") {
  const Tensor w = ones({2}, {.device = group, .requires_grad = true});
  const auto summed = [&](const Tensor& losses) { return sum(comm::shard(unsqueeze(losses, 1), group) * w) / 2; };
  const comm::Traffic traffic;
  const Tensor first = nn::accumulate_gradients(summed(tensor({4})), {.total = 4, .last = false});
  const Tensor second = nn::accumulate_gradients(summed(tensor({1, 1, 1})), {.total = tensor({4}), .last = true});
  CHECK((group.size() == 1 || traffic.collectives.at("all_reduce").at("gradients").calls == 1));
  CHECK(traffic.total("all_reduce").calls == (group.size() == 1 ? 0 : 3));  // with the two losses
  CHECK(comm::placement_of(w.grad()) == Placement::replicated());
  CHECK(holds(first + second, {1.75}));
  CHECK(holds(w.grad(), {0.875, 0.875}));

  // On top of a gradient that is already reduced, and read before the last one.
  summed(tensor({1, 1})).backward();
  nn::accumulate_gradients(summed(tensor({2, 2})), {.total = 1, .last = false});
  CHECK(holds(w.grad(), {3.875, 3.875}));
  CHECK_ERROR(nn::accumulate_gradients(w * 2, {.total = 4, .last = true}), "[2]", "Reduction::sum");
  CHECK_ERROR(nn::accumulate_gradients(sum(w), {.total = 0, .last = true}), "the total is 0");
}

GROUP_TEST("a Linear split by columns and one by rows need one reduction between them", "[shard]") {
  auto [model, plain] = twin_mlps();
  model.to(group);
  nn::split_parameter(model.at<nn::Linear>(0).weight, group, 0);
  nn::split_parameter(model.at<nn::Linear>(0).bias, group, 0);
  nn::split_parameter(model.at<nn::Linear>(2).weight, group, 1);
  const Tensor x = randn({3, 5, 6}, {f64});
  {
    const comm::Traffic traffic;
    mean(tanh(model(x))).backward();
    INFO(traffic);
    CHECK(traffic.collectives.size() == (group.size() > 1 ? 1 : 0));
    CHECK(traffic.total("all_reduce").calls == (group.size() > 1 ? 1 : 0));
  }
  mean(tanh(plain(x))).backward();
  check_gradients(model, plain);
}

DEVICE_TEST("attention follows its projections onto split heads", "[shard]") {
  const Group group({devices[0], devices[1]});
  const Tensor x = randn({3, 5, 8}, {f64, cpu(), true}), weights = randn({4, 8, 8}, {f64});
  const auto attend = [&](const std::function<Tensor(const Tensor&, int64_t)>& place) {
    List heads;
    for (int i = 0; i < 3; ++i) heads.push_back(transpose(unflatten(linear(x, place(weights[i], 0)), 2, {4, 2}), 1, 2));
    const Tensor mixed = scaled_dot_product_attention(heads[0], heads[1], heads[2], {.is_causal = true});
    return grad(sum(tanh(linear(flatten(transpose(mixed, 1, 2), 2), place(weights[3], 1)))), x);
  };
  const comm::Traffic traffic;
  const Tensor got = attend([&](const Tensor& weight, int64_t dim) { return comm::shard(weight, group, dim); });
  INFO(traffic);
  CHECK(traffic.collectives.size() == 1);  // nothing but all_reduce
  CHECK(traffic.fallbacks.empty());
  CHECK(matches(got, attend([](const Tensor& weight, int64_t) { return weight; }), 1e-10));
}

GROUP_TEST("split weights, full sharding and checkpointed activations combine", "[shard]") {
  auto [model, plain] = twin_gpts();
  nn::split_parameter(model.h[0].mlp.c_fc.weight, group, 0);
  nn::split_parameter(model.h[0].mlp.c_proj.weight, group, 1);
  nn::split_parameter(model.h[1].attn.c_attn.weight, group, 0);
  nn::fully_shard(model, group);
  const Tensor tokens = randint(0, 11, {5, 6});
  manual_seed(1);
  checkpoint([&, gpt = &model](const Tensor& x) { return next_token_loss(*gpt, x); }, comm::shard(tokens, group))
      .backward();
  manual_seed(1);
  next_token_loss(plain, tokens).backward();
  check_gradients(model, plain);
}

DEVICE_TEST("in mixed precision, the fused kernels give the gradients of one device", "[shard]") {
  const auto gradients = [](const Place& place) {
    manual_seed(4);
    example::Gpt model({.vocabulary = 32, .context = 16, .width = 32, .heads = 2, .layers = 1});
    place.fully_sharded ? nn::fully_shard(model, *place.group) : void(model.to(place.device));
    const Autocast mixed(bf16);
    next_token_loss(model, place(randint(0, 32, {5, 17}))).backward();
    List all = model.parameters();
    for (Tensor& parameter : all) parameter = parameter.grad().to(cpu());
    return all;
  };
  const List wanted = gradients({device});
  const Group group({devices[0], devices[1], devices[2]});
  for (const bool fully_sharded : {false, true}) {
    const List got = gradients(on(group, fully_sharded));
    for (std::size_t i = 0; i < got.size(); ++i)
      CHECK(norm(got[i] - wanted[i]).item() <= 2e-2 * norm(wanted[i]).item());
  }
}

DEVICE_TEST("checkpointed batch norm updates its statistics once", "[shard]") {
  auto [model, plain] = twins(small_mlp);
  const Group group(devices);
  model.to(group);
  const Tensor x = randn({7, 6}, {f64});
  manual_seed(1);
  sum(square(checkpoint([net = &model](const Tensor& in) { return (*net)(in); }, comm::shard(x, group)))).backward();
  manual_seed(1);
  sum(square(plain(x))).backward();
  check_gradients(model, plain);
  check_states(model.state_dict(), plain.state_dict());
}

GROUP_TEST("an overflow on one rank skips the step on all", "[shard]") {
  const Tensor w = comm::shard(ones({3}), group).requires_grad_();
  optim::Adam adam({w}, {.lr = 0.5});
  GradScaler scaler({.init_scale = 8});
  for (const double last : {kInf, 1.0}) {
    adam.zero_grad();
    scaler.scale(sum(w * tensor({1, 1, last}))).backward();
    scaler.step(adam);
    scaler.update();
  }
  CHECK(scaler.get_scale() == 4);
  CHECK(holds(w, {0.5, 0.5, 0.5}));
}

DEVICE_TEST("fully sharded, a rank holds its share of weights, gradients and state", "[shard]") {
  if (devices[1] == devices[0]) SKIP("this needs four devices");
  const auto held_after_a_step = [&](const Place& place) {
    const std::size_t before = memory_stats(devices[1]).live_bytes;
    nn::Sequential model(nn::Linear(256, 512), nn::ReLU(), nn::Linear(512, 256));
    place(model);
    optim::Adam adam(model.parameters());
    mean(square(model(place(randn({8, 256}, {f64}))))).backward();
    adam.step();
    synchronize(place.device);
    return static_cast<double>(memory_stats(devices[1]).live_bytes - before);
  };
  CHECK(held_after_a_step(on(Group(devices), true)) <= 0.26 * held_after_a_step({devices[1]}));
}

DEVICE_TEST("a run saved on four devices goes on on one or three", "[shard]") {
  const TemporaryFolder folder;
  const std::string path = folder.path + "/run.safetensors";
  const auto run = [&](const Place& place, bool loads, int steps) {
    manual_seed(2);
    nn::Sequential model = small_mlp();
    optim::Adam adam(model.parameters(), {.eps = 1e-4});  // made first, so its state has to follow
    place(model);
    const CheckpointParts parts{{"model", model}, {"optimizer", adam}};
    if (loads) load_checkpoint(path, parts);
    for (int step = 0; step < steps; ++step) {
      adam.zero_grad();
      mean(square(model(place(randn({7, 6}, {f64}))))).backward();
      adam.step();
    }
    if (!loads) save_checkpoint(path, parts);
    return model.state_dict();
  };
  const StateDict wanted = run({device}, false, 5);
  run(on(Group(devices), true), false, 2);
  const Group three({devices[0], devices[1], devices[2]});
  for (const Place& place : {Place{device}, on(three), on(three, true)}) check_states(run(place, true, 3), wanted);
}

PROCESS_TEST("processes save one checkpoint together, and all hear if that fails", "[shard]") {
  const TemporaryFolder own;
  std::vector<std::uint8_t> name(own.path.begin(), own.path.end());
  name = comm::broadcast(tensor(name, {std::ssize(name)}).to(group.device()), group)[0].to_vector<std::uint8_t>();
  const std::string folder(name.begin(), name.end());
  auto [model, plain] = twin_mlps();
  nn::fully_shard(model, group);
  CHECK_ERROR(save_checkpoint(folder + "/none/run", {{"model", model}}), "save_checkpoint", "none/run");
  save_checkpoint(folder + "/run", {{"model", model}});
  nn::Sequential loaded = twin_mlps().first;
  for (const Tensor& parameter : loaded.to(group).parameters()) parameter.detach().zero_();
  load_checkpoint(folder + "/run", {{"model", loaded}});
  check_states(loaded.state_dict(), plain.state_dict());
}

GROUP_TEST("the loader shares out each batch, even a last one that leaves ranks empty", "[shard]") {
  const Tensor samples = randn({5, 6}, {f64});
  int fetched = 0;
  const data::Dataset counted{5, [&](int64_t index) { return ++fetched, data::Sample{samples[index]}; }};
  data::Dataset transposed = counted;
  transposed.collate = [](const std::vector<data::Sample>& all) {
    List columns;
    for (const data::Sample& sample : all) columns.push_back(sample[0]);
    return data::Batch{stack(columns, 1)};
  };
  const auto trained = [&](const data::Dataset& dataset, const Device& device, int64_t batch_dim) {
    nn::Sequential model = twin_mlps().first;
    optim::SGD sgd(model.to(device).parameters(), {.lr = 0.1});
    for (const data::Batch& batch :
         data::Loader(dataset, {.batch_size = 2, .shuffle = true, .device = device, .batch_dim = batch_dim})) {
      CHECK((!device.is_group() || group.size() == 1 || comm::placement_of(batch[0]) == Placement::split(batch_dim)));
      sgd.zero_grad();
      mean(square(model(transpose(batch[0], 0, batch_dim)))).backward();
      sgd.step();
    }
    return model.state_dict();
  };
  const StateDict got = trained(counted, group, 0);
  CHECK(fetched == (group.size() == 1 ? 5 : 3 * std::ssize(group.ranks())));  // one a batch for each own rank
  const StateDict wanted = trained(counted, cpu(), 0);
  check_states(got, wanted);
  check_states(trained(transposed, group, 1), wanted);
  CHECK_ERROR(data::Loader(counted, {.batch_dim = 1}), "batch_dim is 1", "collate");
}

namespace {

/// Takes and gives tensors in containers, with the batch as dim 1.
struct Nested : nn::Module {
  using Inputs = std::map<std::string, std::vector<Tensor>>;

  std::pair<Tensor, std::optional<Tensor>> forward(const Inputs& in, const Tensor& scale, const nn::Linear& other) {
    seen = comm::placement_of(in.at("x")[1]);
    const Tensor y = linear(in.at("x")[0] + in.at("x")[1]) * scale;
    return {y, other.forward(y)};
  }

  nn::Linear linear{3, 3};
  Placement seen;
  FERRY_MEMBERS(linear)
};

}  // namespace

GROUP_TEST("DataParallel splits any structure of inputs along any dim", "[shard]") {
  auto [inner, plain] = twins([] { return Nested(); });
  nn::DataParallel wrapped(std::move(inner), group, {.dim = 1, .output_device = cpu()});
  const nn::Linear other = twins([] { return nn::Linear(3, 2); }).first;
  const Nested::Inputs in{{"x", {randn({2, 5, 3}, {f64}), randn({2, 5, 3}, {f64})}}};
  const Tensor scale = randn({3}, {f64});
  const auto got = wrapped(in, scale, other), wanted = plain(in, scale, other);
  CHECK(wrapped.module.seen == (group.size() > 1 ? Placement::split(1) : Placement::replicated()));
  CHECK(got.first.device() == cpu());
  CHECK(got.second.value_or(Tensor()).device() == cpu());
  CHECK(wrapped.state_dict().contains("linear.weight"));
  for (const auto& [first, second] : {got, wanted}) (sum(square(first)) + sum(second.value_or(Tensor()))).backward();
  check_gradients(wrapped, plain);
}

}  // namespace ferry::testing
