"""Draws the runs that same_bits prints: same_bits | python3 plot.py > same-bits.svg"""

import sys
from dataclasses import dataclass

WIDTH, HEIGHT = 400, 200

# Each is thinner than the last, so that curves which coincide all show.
STROKES = {1: ("#e69f00", 4.0), 3: ("#56b4e9", 2.2), 8: ("#000", 0.7)}


@dataclass
class Run:
    logical_ranks: int
    devices: int
    kind: str
    losses: list[float]
    fingerprint: str


def parse(line: str) -> Run:
    logical_ranks, devices, kind, *losses, fingerprint = line.split()
    return Run(int(logical_ranks), int(devices), kind, [float(loss) for loss in losses], fingerprint)


def draw_panel(runs: list[Run], low: float, high: float) -> list[str]:
    steps = len(runs[0].losses)

    def y(loss: float) -> int:
        return round(HEIGHT * (high - loss) / (high - low))

    title = f"{runs[0].logical_ranks} logical ranks" if runs[0].logical_ranks else "One rank a device"
    parts = [f'<text y="-12" font-weight="bold" font-size="14">{title}</text>']
    for level in (low, (low + high) / 2, high):
        parts.append(f'<path d="M0 {y(level)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="-8" y="{y(level) + 4}" text-anchor="end">{level:.2f}</text>')
    parts.append(f'<text x="{WIDTH}" y="{HEIGHT + 16}" text-anchor="end">step {steps}</text>')
    for row, run in enumerate(runs):
        colour, width = STROKES[run.devices]
        stroke = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        points = " ".join(f"{WIDTH * (step + 1) / steps:g},{y(loss)}" for step, loss in enumerate(run.losses))
        line = HEIGHT + 24 + 16 * row
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts.append(f'<path d="M0 {line - 4}h20" {stroke}/>')
        parts.append(f'<text x="28" y="{line}">{run.devices} {run.kind}{"s" if run.devices > 1 else ""}</text>')
        parts.append(f'<text x="130" y="{line}" font-family="monospace">{run.fingerprint}</text>')
    return parts


def plot(runs: list[Run]) -> str:
    losses = [loss for run in runs for loss in run.losses]
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 950 335" font-family="sans-serif" font-size="12">',
        '<rect width="950" height="335" fill="#fff"/>',
        '<text x="55" y="24" font-size="15">The loss of a GAN\'s generator, and the fingerprint of its weights</text>',
    ]
    for index, logical_ranks in enumerate(sorted({run.logical_ranks for run in runs})):
        panel = [run for run in runs if run.logical_ranks == logical_ranks]
        parts.append(f'<g transform="translate({55 + 470 * index} 65)">')
        parts += [*draw_panel(panel, min(losses), max(losses)), "</g>"]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(plot([parse(line) for line in sys.stdin]))
