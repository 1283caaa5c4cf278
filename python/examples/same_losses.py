"""A DCGAN has the same losses, step for step, on any number of devices. Spare devices can instead try other learning
rates from threads of their own, and each of those runs is as if it were alone.

python same_losses.py [DEVICE...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import ferry
from ferry import comm, nn, optim
from ferry.nn import functional as F


def descend(optimizer, *verdicts):
    loss = sum(F.binary_cross_entropy_with_logits(logits, ferry.full_like(logits, real)) for logits, real in verdicts)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def losses_on(devices, lr=1e-3):
    ferry.manual_seed(0)
    group = comm.Group(devices)
    up = [nn.ConvTranspose2d(8, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 1, 4, 2, 1)]
    down = [nn.Conv2d(1, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 4)]
    generator, discriminator = nn.Sequential(*up, nn.Tanh()), nn.Sequential(*down)
    forger = optim.Adam(generator.to(group, ferry.float64).parameters(), lr, betas=(0.5, 0.999))
    critic = optim.Adam(discriminator.to(group, ferry.float64).parameters(), lr, betas=(0.5, 0.999))
    losses = []
    for _ in range(10):
        real = comm.shard(ferry.randn(7, 1, 8, 8, dtype=ferry.float64).cumsum(3).tanh(), group)
        fake = generator(comm.shard(ferry.randn(7, 8, 1, 1, dtype=ferry.float64), group))
        losses.append(descend(critic, (discriminator(real), 0.9), (discriminator(fake.detach()), 0)))
        losses.append(descend(forger, (discriminator(F.dropout(fake, 0.1)), 1)))
    return ferry.tensor(losses, dtype=ferry.float64)


devices = sys.argv[1:] or [f"cpu:{i}" for i in range(4)]
for count in range(2, len(devices) + 1):
    distance = (losses_on(devices[:count]) - losses_on(devices[:1])).abs().max()
    print(f"On {count} devices, the distance from one is {distance:g}")
    assert distance < 1e-9

rates = [1e-3 * (i + 1) for i in range(len(devices))]
with ThreadPoolExecutor() as threads:
    for lr, got in zip(rates, threads.map(losses_on, [[device] for device in devices], rates), strict=True):
        assert (got - losses_on(devices[:1], lr)).abs().max() < 1e-9
