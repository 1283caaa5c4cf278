"""Run by two processes: ferry talks on mpi4py's communicators, and leaves them to it afterwards."""

import importlib.util
import sys

import ferry
from ferry import comm, nn

if importlib.util.find_spec("mpi4py") is None:
    print("skipped: there is no mpi4py")
    sys.exit(77)

from mpi4py import MPI  # noqa: E402

backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
group = comm.from_mpi(backwards)
assert (group.size(), group.rank()) == (2, 1 - MPI.COMM_WORLD.rank)

x = ferry.tensor(group.rank() + 1.0, dtype=ferry.float64, requires_grad=True)
(total,) = comm.all_reduce([x * x], group)
total.backward()
assert (total.item(), x.grad.item()) == (5, 4 * x.item())
assert ferry.autograd.gradcheck(lambda x: comm.all_reduce([x * x], group), x, group=group)

ferry.manual_seed(0)
layer, batch = nn.Linear(3, 2), ferry.randn(5, 3)
wanted = layer(batch).mean().item()
assert abs(layer.to(group)(comm.shard(batch, group)).mean().item() - wanted) < 1e-6
assert backwards.allreduce(1) == 2
