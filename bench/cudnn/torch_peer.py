#!/usr/bin/env python3
"""The cases of main.cpp in PyTorch, with cudnn.benchmark on. Prints each one's median in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

Layer = tuple[int, int, int, int, int, int, int]  # in, out, side, kernel, stride, padding, count
Step = Callable[[], object]


def resnet50() -> list[Layer]:
    layers = [(3, 64, 224, 7, 2, 3, 1)]
    channels, side = 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        stride = 1 if width == 64 else 2
        after = side // stride
        layers += [
            (channels, width, side, 1, 1, 0, 1),
            (width, width, side, 3, stride, 1, 1),
            (channels, 4 * width, side, 1, stride, 0, 1),
            (width, 4 * width, after, 1, 1, 0, blocks),
            (4 * width, width, after, 1, 1, 0, blocks - 1),
            (width, width, after, 3, 1, 1, blocks - 1),
        ]
        channels, side = 4 * width, after
    return layers


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def convolution(batch: int, layer: Layer) -> list[Step]:
    channels, out, side, kernel, stride, padding, count = layer
    x, w = (
        values.to(memory_format=torch.channels_last).requires_grad_()
        for values in (random(batch, channels, side, side), random(out, channels, kernel, kernel))
    )
    g = torch.randn_like(F.conv2d(x, w, None, stride, padding))
    return [lambda: torch.autograd.grad(F.conv2d(x, w, None, stride, padding), (x, w), g)] * count


def convolutions(batch: int, layers: list[Layer]) -> list[Step]:
    return [step for layer in layers for step in convolution(batch, layer)]


def gpt2_attention() -> list[Step]:
    packed, g = random(16, 1024, 3 * 768).requires_grad_(), random(16, 1024, 768)

    def step() -> object:
        q, k, v = (part.view(16, 1024, 12, 64).transpose(1, 2) for part in packed.chunk(3, 2))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(out.transpose(1, 2).flatten(2), packed, g)

    return [step]


def report(name: str, calls: int, steps: list[Step]) -> None:
    times = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for step in steps * calls:
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    print(name, round(statistics.median(times[1:])), "us", flush=True)


def main() -> None:
    torch.backends.cudnn.benchmark = True
    dcgan = [(3, 64, 64, 4, 2, 1, 2), (64, 128, 32, 4, 2, 1, 2), (128, 256, 16, 4, 2, 1, 2), (256, 512, 8, 4, 2, 1, 2)]
    report("tiny", 100, convolutions(1, [(8, 8, 8, 3, 1, 1, 1)]))
    report("dcgan", 20, convolutions(128, [*dcgan, (512, 1, 4, 4, 1, 0, 1)]))
    report("resnet50", 4, convolutions(128, resnet50()))
    report("gpt2_attention", 20, gpt2_attention())


if __name__ == "__main__":
    main()
