"""A residual net of which only the trunk is parallel. Another net is passed into its forward, and a scalar that is
averaged over all devices steers an update that is written by hand.

python partly_parallel.py [DEVICE...]
"""

import sys

import ferry
from ferry import comm, nn
from ferry.nn import functional as F

FEATURES, CLASSES, BATCH = 6, 3, 11


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, FEATURES, 3)
        self.block = nn.Sequential(nn.Conv2d(FEATURES, FEATURES, 3, padding=1), nn.BatchNorm2d(FEATURES), nn.ReLU())

    def forward(self, images, critic):
        x = self.stem(images)
        features = (x + self.block(x)).mean((2, 3))
        return features, critic(features)


def train(wrap, home):
    ferry.manual_seed(0)
    trunk, head, critic = wrap(Trunk().double()), nn.Linear(FEATURES, CLASSES), nn.Linear(FEATURES, 1)
    parameters = [*trunk.parameters(), *nn.ModuleList([head, critic]).to(home, ferry.float64).parameters()]
    balance = ferry.ones((), dtype=ferry.float64, device=home)
    for _ in range(5):
        images = ferry.randn(BATCH, 1, 12, 12, dtype=ferry.float64, device=home)
        features, scores = trunk(images, critic)
        penalty = scores.square().mean()  # over the whole batch, wherever it lies
        loss = F.cross_entropy(head(features.to(home)), ferry.randint(CLASSES, (BATCH,), device=home))
        gradients = ferry.autograd.grad(loss + balance * penalty, parameters)
        with ferry.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter -= 0.02 / (1 + penalty) * gradient
            balance += 0.1 * (penalty - 1)
    return ferry.cat([tensor.detach().cpu().flatten() for tensor in [*parameters, balance]])


group = comm.Group(sys.argv[1:] or [f"cpu:{i}" for i in range(8)])
home = group.devices()[0]
got, wanted = train(lambda trunk: nn.DataParallel(trunk, group), home), train(lambda trunk: trunk.to(home), home)
print(f"The distance from one device is {(got - wanted).abs().max():g}")
assert (got - wanted).abs().max() < 1e-9
