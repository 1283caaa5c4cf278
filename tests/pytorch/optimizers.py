"""Replays recorded gradients through PyTorch's optimizers, clipping and schedules."""

from collections.abc import Iterator

import torch
from records import Record
from replay import TOLERANCES, evaluate, mismatch

NAMES = vars(torch.optim) | vars(torch.optim.lr_scheduler)


def check(record: Record) -> Iterator[str]:
    notes = record.notes
    parameters = [x.double().clone().requires_grad_() for x in record.sequence("start")]
    optimizer = evaluate(notes["optimizer"], **NAMES, p=parameters)
    schedule = evaluate(notes["schedule"] or "None", **NAMES, o=optimizer)
    for step in range(int(notes["steps"])):
        optimizer.zero_grad()
        for index, gradient in record.group(f"gradient {step}").items():
            parameters[int(index)].grad = gradient.double().clone()
        evaluate(notes["clip"] or "None", p=parameters)
        optimizer.step()
        if schedule:
            schedule.step()
        problems = [
            f"after step {step}, parameter {index} {problem}"
            for index, (got, wanted) in enumerate(zip(record.sequence(f"step {step}"), parameters, strict=True))
            for problem in mismatch(got, wanted.detach(), TOLERANCES[notes["dtype"]])
        ]
        if problems:
            yield from problems
            return
