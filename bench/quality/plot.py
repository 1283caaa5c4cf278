"""Draws the held-out losses that the quality program prints: quality TEXT | python3 plot.py > precision.svg"""

import math
import sys
from collections import defaultdict

WIDTH, HEIGHT = 600, 260

# Each is thinner than the last, so that curves which coincide all show.
STROKES = {"bf16": ("#e69f00", 4.0), "fp8": ("#56b4e9", 2.2), "bf16-state": ("#000", 0.8)}

Curve = list[tuple[int, float]]


def plot(curves: dict[str, Curve]) -> str:
    steps, losses = zip(*(point for curve in curves.values() for point in curve), strict=True)
    low, high = math.floor(5 * min(losses)) / 5, math.ceil(5 * max(losses)) / 5

    def y(loss: float) -> float:
        return round(float(HEIGHT * (high - loss) / (high - low)), 1)

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-50 -45 670 335" font-family="sans-serif" font-size="12">',
        '<rect x="-50" y="-45" width="670" height="335" fill="#fff"/>',
        '<text y="-20" font-size="15">Held-out loss, in nats a byte</text>',
        f'<text x="{WIDTH}" y="{HEIGHT + 18}" text-anchor="end">step {max(steps)}</text>',
    ]
    for level in (low + fifths / 5 for fifths in range(round(5 * (high - low)) + 1)):
        parts.append(f'<path d="M0 {y(level)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="-8" y="{y(level) + 4:g}" text-anchor="end">{level:.1f}</text>')
    for row, (name, curve) in enumerate(curves.items()):
        colour, width = STROKES[name]
        stroke = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        points = " ".join(f"{WIDTH * step / max(steps):g},{y(loss)}" for step, loss in curve)
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts.append(f'<path d="M{WIDTH - 160} {14 + 18 * row}h20" {stroke}/>')
        parts.append(f'<text x="{WIDTH - 132}" y="{18 + 18 * row}">{name}: {curve[-1][1]:.4f}</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    found: dict[str, Curve] = defaultdict(list)
    for run, done, held_out in (line.split() for line in sys.stdin if not line.startswith("#")):
        found[run].append((int(done), float(held_out)))
    print(plot(found))
