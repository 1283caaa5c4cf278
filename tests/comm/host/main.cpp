// A program with an MPI of its own hands ferry half of its processes, and goes on using MPI beside it.
#include <ferry/comm.h>
#include <ferry/create.h>
#include <ferry/ops.h>
#include <mpi.h>

#include <functional>
#include <iostream>
#include <string>

using namespace ferry;

namespace {

int failures = 0;

void expect(bool holds, const char* what) {
  if (!holds) std::cerr << "FAILED: " << what << '\n';
  failures += holds ? 0 : 1;
}

void expect_error(const std::function<void()>& call, const char* words) {
  std::string message;
  try {
    call();
  } catch (const Error& error) {
    message = error.what();
  }
  expect(message.find(words) != std::string::npos, words);
}

}  // namespace

int main(int argc, char** argv) {
  expect_error([] { comm::from_mpi(0); }, "MPI is not running");
  MPI_Init(&argc, &argv);
  int process = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &process);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, process % 2, process, &half);
  expect_error([] { comm::from_mpi(MPI_Comm_c2f(MPI_COMM_NULL)); }, "names no communicator");

  const comm::Group group = comm::from_mpi(MPI_Comm_c2f(half));
  expect(group.size() == 2 && group.rank() == process / 2, "the ranks are the communicator's");

  int heard = -1;
  MPI_Request listening = MPI_REQUEST_NULL;
  MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &listening);
  const Tensor x = full({}, process, {.dtype = f32, .requires_grad = true});
  const Tensor total = comm::all_reduce({x}, group)[0];
  total.backward();
  expect(total.item() == (process % 2 == 0 ? 2 : 4) && x.grad().item() == 2, "each half sums alone");
  MPI_Send(&process, 1, MPI_INT, 1 - group.rank(), 0, half);
  MPI_Wait(&listening, MPI_STATUS_IGNORE);
  expect(heard == (process ^ 2), "the host gets its own messages and none of ferry's");

  expect(comm::all_reduce({x.detach()}, comm::world())[0].item() == 6, "world() joins the running MPI");
  MPI_Finalize();
  expect_error([&] { comm::barrier(group); }, "MPI has been finalized");
  return failures == 0 ? 0 : 1;
}
