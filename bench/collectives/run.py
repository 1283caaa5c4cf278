#!/usr/bin/env python3
"""Builds and runs the benchmark of collectives, prints its table and draws its plot.

It uses the machine's GPUs if there are several, eight virtual ones if there is one, and CPU devices if there is none.
"""

import argparse
import html
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COLOURS = {2: "#0072b2", 4: "#d55e00", 8: "#009e73"}


@dataclass
class Result:
    panel: str  # the collective, and whether backward is included
    devices: int
    size: int
    collective_us: float
    loop_us: float
    temporary_bytes: int
    bus_bandwidth: float | None
    setting: str

    @property
    def speedup(self) -> float:
        return self.loop_us / self.collective_us


def build() -> Path:
    folder = ROOT / "build"
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "--log-level=WARNING"], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count()), "-t", "bench_collectives"], check=True)
    return folder / "bench/bin/collectives"


def count_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(visible.split(","))
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout if shutil.which("nvidia-smi") else b""
    return sum(line.startswith(b"GPU") for line in listed.splitlines())


def arguments_of(name: str) -> dict[str, int]:
    return {key: int(value) for key, _, value in (part.partition(":") for part in name.split("/")) if value}


def measure(program: Path, largest: int) -> list[Result]:
    environment = ({"FERRY_VIRTUAL_GPUS": "8"} if count_gpus() == 1 else {}) | dict(os.environ)

    def run(*flags: str) -> str:
        done = subprocess.run([program, *flags], env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode != 0:
            sys.exit(f"{done.stdout}\n{program} failed")
        return done.stdout

    sizes = {arguments_of(name)["bytes"] for name in run("--benchmark_list_tests").split()}
    wanted = "|".join(f"bytes:{size}/" for size in sizes if size <= max(largest, min(sizes)))
    results = []
    for case in json.loads(run(f"--benchmark_filter={wanted}", "--benchmark_format=json"))["benchmarks"]:
        collective, direction = case["name"].split("/")[:2]
        arguments = arguments_of(case["name"])
        results.append(
            Result(
                f"{collective}, {'forward' if direction == 'forward' else 'with backward'}",
                arguments["devices"],
                arguments["bytes"],
                case["collective_us"],
                case["loop_us"],
                int(case["temporary_bytes"]),
                case.get("bus_GB/s"),
                case["label"],
            )
        )
    return results


def spelled(size: int) -> str:
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:g} {['B', 'KB', 'MB', 'GB'][power]}"


def panels(results: list[Result]) -> dict[str, list[Result]]:
    return {result.panel: [other for other in results if other.panel == result.panel] for result in results}


def table(results: list[Result]) -> str:
    lines = sorted({result.setting for result in results})
    lines.append("Both ways gave the same values and gradients. Each cell: loop / collective in us = speed-up.")
    for name, panel in panels(results).items():
        counts = sorted({result.devices for result in panel})
        most = spelled(max(result.temporary_bytes for result in panel))
        lines += ["", f"{name} (temporary memory: {most})" if name.endswith("forward") else name]
        rows = [["", *(f"{count} devices" for count in counts)]]
        for size in sorted({result.size for result in panel}):
            rows.append([spelled(size)])
            for result in sorted((each for each in panel if each.size == size), key=lambda each: each.devices):
                bus = "" if result.bus_bandwidth is None else f", bus {result.bus_bandwidth:.1f} GB/s"
                rows[-1].append(f"{result.loop_us:.1f} / {result.collective_us:.1f} = {result.speedup:.2f}x{bus}")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["   ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join(lines)


def draw_panel(name: str, panel: list[Result], low: int, high: int) -> list[str]:
    """Speed-up from 2**low to 2**high against size, both on logarithmic axes."""
    width, height = 290, 170
    sizes = sorted({result.size for result in panel})

    def x(size: int) -> float:
        return round(width * math.log2(size / sizes[0]) / max(math.log2(sizes[-1] / sizes[0]), 1), 1)

    def y(speedup: float) -> float:
        return round(height * (high - math.log2(speedup)) / (high - low), 1)

    parts = [f'<text y="-12" font-weight="bold" font-size="13">{name}</text>']
    for level in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M0 {y(level)}h{width}" stroke="{"#000" if level == 1 else "#ddd"}"/>')
        parts.append(f'<text x="-8" y="{y(level) + 4}" text-anchor="end">{level:g}x</text>')
    for size in sizes[::2]:
        parts.append(f'<text x="{x(size)}" y="{height + 18}" text-anchor="middle">{spelled(size)}</text>')
    for count, colour in COLOURS.items():
        points = " ".join(f"{x(result.size)},{y(result.speedup)}" for result in panel if result.devices == count)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    return parts


def plot(results: list[Result]) -> str:
    powers = [math.log2(result.speedup) for result in results]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    legend = " ".join(f'<tspan fill="{colour}">{count} devices</tspan>' for count, colour in COLOURS.items())
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1120 550" font-family="sans-serif" font-size="11">',
        '<rect width="1120" height="550" fill="#fff"/>',
        f'<text x="60" y="24" font-size="15">Speed-up over a loop of .to: {legend}</text>',
        f'<text x="60" y="44">{html.escape(results[-1].setting)}</text>',
    ]
    for index, (name, panel) in enumerate(panels(results).items()):
        parts.append(f'<g transform="translate({60 + 365 * (index // 2)} {90 + 245 * (index % 2)})">')
        parts += [*draw_panel(name, panel, low, high), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the built benchmark; by default it is built in build/")
    parser.add_argument("--plot", type=Path, default=ROOT / "build/collectives.svg", help="the SVG file to write")
    parser.add_argument("--largest", type=int, default=256 << 20, help="the largest tensor, in bytes")
    options = parser.parse_args()
    results = measure(options.program.resolve() if options.program else build(), options.largest)
    print(table(results))
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    options.plot.write_text(plot(results))
    print(f"\nThe plot is in {options.plot}")


if __name__ == "__main__":
    main()
