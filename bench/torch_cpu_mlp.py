#!/usr/bin/env python3
"""PyTorch's time for the mlp step on the CPU, to set beside `steps --benchmark_filter=mlp/cpu` on the same cores."""

import os
import statistics
import time

import torch
from torch import nn


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    x, y = torch.randn(128, 784), torch.randint(10, (128,))

    def mean_seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        return (time.perf_counter() - start) / steps

    mean_seconds(5)
    median = statistics.median(mean_seconds(100) for _ in range(7))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads: mlp step {median * 1e6:.0f} us")


if __name__ == "__main__":
    main()
