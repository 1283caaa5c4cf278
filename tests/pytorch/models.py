"""Checks that the example models' losses follow PyTorch's for 20 steps from the same weights and batches."""

from collections.abc import Iterator

import torch
from records import Record
from torch_models import MODELS

# As a share of the first loss, against PyTorch in f64. Rounding errors grow as training goes on.
TOLERANCES = {"f64": 1e-9, "f32": 1e-3, "bf16": 3e-2}


def check(record: Record) -> Iterator[str]:
    model = MODELS[record.notes["name"]]().double()
    model.load_state_dict(record.group("weights"))
    optimizer: torch.optim.Optimizer
    if list(model.buffers()):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    losses = []
    for batch in zip(*record.sequence("batches"), strict=True):
        optimizer.zero_grad()
        losses.append(model(*(x.double() if x.is_floating_point() else x for x in batch)))
        losses[-1].backward()
        optimizer.step()

    wanted, got = torch.stack(losses).detach(), torch.stack(record.sequence("losses")).double()
    gap = float((got - wanted).abs().max() / wanted[0])
    print(f"{record}: the loss goes from {got[0]:.4f} to {got[-1]:.4f}, within {gap:.1e} of PyTorch's")
    if not gap <= TOLERANCES[record.notes["dtype"]]:
        yield f"the losses are {got.tolist()}, and {wanted.tolist()} in PyTorch"
