"""One layer on each of two devices, with a loss on each. Summed on either device, they train as on one.

python two_losses.py [DEVICE DEVICE]
"""

import sys

import ferry
from ferry import nn, optim
from ferry.nn import functional as F


def train(here, there, total):
    ferry.manual_seed(0)
    first, second = nn.Linear(10, 10).to(here), nn.Linear(10, 5).to(there)
    x, hidden_target, target = ferry.randn(20, 10), ferry.randn(20, 10), ferry.randn(20, 5)
    parameters = [*first.parameters(), *second.parameters()]
    sgd = optim.SGD(parameters, lr=0.1)
    for _ in range(3):
        sgd.zero_grad()
        hidden = first(x.to(here)).relu()
        near, far = F.mse_loss(hidden, hidden_target.to(here)), F.mse_loss(second(hidden.to(there)), target.to(there))
        (near.to(total) + far.to(total)).backward()
        sgd.step()
    return ferry.cat([parameter.detach().cpu().flatten() for parameter in parameters])


here, there = sys.argv[1:3] or ["cpu:0", "cpu:1"]
for total in (here, there):
    distance = (train(here, there, total) - train(here, here, here)).abs().max()
    print(f"Summed on {total}, the distance from one device is {distance:g}")
    assert distance < 1e-6
