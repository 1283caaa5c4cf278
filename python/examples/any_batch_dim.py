"""Model code that knows nothing of devices, on four of them: a translator with two encoders, whose batch is dim 1 and
whose state is made in forward.

python any_batch_dim.py [DEVICE...]
"""

import sys

import ferry
from ferry import comm, nn, optim
from ferry.nn import functional as F

SYMBOLS, WIDTH, BATCH = 9, 6, 5


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(SYMBOLS, WIDTH)
        self.encoders = nn.ModuleList(nn.LSTM(WIDTH, WIDTH) for _ in range(2))
        self.decoder, self.head = nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, SYMBOLS)

    def forward(self, sources, previous):
        summary = ferry.zeros(1, previous.size(1), WIDTH, dtype=ferry.float64, device=previous.device)
        for encoder, source in zip(self.encoders, sources, strict=True):
            _, (state, _) = encoder(self.table(source))
            summary = summary + state
        blank = ferry.zeros(summary.shape, dtype=ferry.float64)  # on the CPU, and it still finds its way
        return self.head(self.decoder(self.table(previous), (summary, blank))[0])


def train(wrap):
    ferry.manual_seed(0)
    model = wrap(Translator().double())
    sgd = optim.SGD(model.parameters(), lr=0.5)
    for _ in range(5):
        *sources, target = (ferry.randint(SYMBOLS, (steps, BATCH)) for steps in (3, 7, 4))
        sgd.zero_grad()
        F.cross_entropy(model(sources, target[:-1]).flatten(0, 1), target[1:].flatten()).backward()
        sgd.step()
    return ferry.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


group = comm.Group(sys.argv[1:] or [f"cpu:{i}" for i in range(4)])
distance = (train(lambda model: nn.DataParallel(model, group, dim=1)) - train(lambda model: model)).abs().max()
print(f"The distance from one device is {distance:g}")
assert distance < 1e-9
