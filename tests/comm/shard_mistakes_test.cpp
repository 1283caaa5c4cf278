// What goes wrong in one process of a group is an error in all of them, and the group goes on working.
#include "tests/support/groups.h"

using namespace ferry;
using namespace ferry::testing;

PROCESS_TEST("a bad index in one process's piece throws in all", "[shard]") {
  if (group.devices()[0].is_cuda()) SKIP("a GPU reports it later, and to its own process");
  const Tensor table = reshape(arange(4, {f32, group}), {4, 1});
  const auto total = [&](double first, double rest) {
    const Tensor ids = where(arange(group.size()) == 0, first, rest).to(i64);
    return sum(embedding(comm::shard(ids, group), table));
  };
  CHECK_ERROR(total(9, 0), "on rank 0", "9");
  CHECK(holds(total(1, 1), {1.0 * group.size()}));
}

PROCESS_TEST("processes that differ in a shape, a number or a seed are told so", "[shard]") {
  const int rank = group.ranks()[0];
  const Tensor x = comm::shard(ones({8}), group), w = ones({8}, {.device = group, .requires_grad = true});
  CHECK_ERROR(sum(x + rank), "different ops, shapes or numbers");
  CHECK_ERROR(sum(slice(x, 0, 0, rank + 3)), "different ops, shapes or numbers");
  CHECK_ERROR(sum(x * sum(ones({rank + 2}, {.device = group}))), "different ops, shapes or numbers");
  CHECK_ERROR(nn::accumulate_gradients(sum(x * sum(w)), {.total = rank + 1, .last = true}), "different ops");
  data::Loader loader({arange(6)}, {.batch_size = 3, .shuffle = true, .seed = std::uint64_t(rank), .device = group});
  CHECK_ERROR(loader.begin(), "shuffled by seed 1");

  if (rank == 0) CHECK(holds(mean(w.detach() * 2), {2}));  // what one keeps to itself is its own affair
  CHECK(holds(sum(x * w.detach()), {8}));
}

GROUP_TEST("a half sum is rounded once, however it is split", "[shard]") {
  const Tensor x = cat({full({4}, 20000, {f16}), full({4}, -20000, {f16})});
  CHECK(holds(sum(comm::shard(x, group)), {0}));
  CHECK(holds(sum(comm::shard(tensor({1024, 1, -1024, 1, 0, 0}, {6}, {bf16}), group)), {2}));
}

TEST_CASE("DataParallel looks into a recurrent layer's result, and needs a batch dim", "[shard]") {
  const comm::Group group({cpu(0), cpu(1)});
  nn::DataParallel layer(nn::LSTM(2, 2), group, {.dim = 1, .output_device = cpu(1)});
  const nn::LSTMResult result = layer(ones({3, 4, 2}));
  CHECK(result.output.device() == cpu(1));
  CHECK(result.state.c.device() == cpu(1));
  CHECK_ERROR(nn::DataParallel(nn::Linear(2, 2), group, {.dim = 5})(ones({4, 2})), "batch dim 5");
}
