"""A factor model whose data is too large for one device. The rows are scattered and the two factors broadcast, and
summing the devices' likelihoods with reduce_add gives the loss curve of one device.

python factor_model.py [DEVICE...]
"""

import sys

import ferry
from ferry import comm, optim

ROWS, COLUMNS, RANK = 1001, 200, 4
data = ferry.randn(ROWS, RANK) @ ferry.randn(RANK, COLUMNS) + 0.1 * ferry.randn(ROWS, COLUMNS)


def train(devices):
    ferry.manual_seed(0)
    left = (0.3 * ferry.randn(ROWS, RANK, device=devices[0])).requires_grad_()
    right = (0.3 * ferry.randn(RANK, COLUMNS, device=devices[0])).requires_grad_()
    values, rows = comm.scatter(data, devices), comm.scatter(ferry.arange(ROWS), devices)
    sgd = optim.SGD([left, right], lr=150)
    losses = []
    for _ in range(40):
        sgd.zero_grad()
        shares = zip(values, rows, comm.broadcast(left, devices), comm.broadcast(right, devices), strict=True)
        parts = [(u[ids] @ v - seen).square().sum() / (2 * data.numel()) for seen, ids, u, v in shares]
        loss = comm.reduce_add(parts, devices[0])
        loss.backward()
        sgd.step()
        losses.append(loss.item())
    return ferry.tensor(losses)


devices = sys.argv[1:] or [f"cpu:{i}" for i in range(4)]
got, wanted = train(devices), train(devices[:1])
print(f"The loss falls from {got[0]:.4f} to {got[-1]:.4f}, and on one device to {wanted[-1]:.4f}")
assert ferry.allclose(got, wanted, rtol=1e-4) and got[-1] < got[0]
