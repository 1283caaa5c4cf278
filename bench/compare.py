"""Runs ferry's compiled steps and PyTorch's on one GPU, from the same weights and data, and prints the table.

Each run is a process of its own with empty caches. Run it with a Python that has PyTorch and safetensors.
"""

import argparse
import importlib.util
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

# PyTorch's quickest modes on an H100. Autotuning the large models takes minutes, and gains gpt2 about 1%.
BEST_MODES = {
    "toy": "autotune-graph",
    "mlp": "compile-graph",
    "lstm": "graph",
    "dcgan": "compile-graph",
    "resnet50": "compile-graph",
    "gpt2": "compile-graph",
    "llama": "compile-graph",
}

# How far the losses may be apart, as a share of the first. f32 differs in the order of its sums; bf16 in each rounding.
TOLERANCES = {"toy": 1e-4, "mlp": 1e-3}
BF16_TOLERANCE = 3e-2

# Training amplifies roundings. So PyTorch is run again with the batch shuffled, and ferry may be as far from its curves
# as they are from one another. That is capped, or one run that diverges would excuse anything.
RERUNS = 4
MOST_NOISE = 0.1


def gap_between(a: list[float], b: list[float]) -> float:
    return max(abs(x - y) for x, y in zip(a, b, strict=True)) / b[0]


@dataclass
class Run:
    us: float
    warm_up_s: float
    peak_gib: float
    losses: list[float]
    reruns: list[list[float]] = field(default_factory=list)
    peer: str = ""

    def curves(self) -> list[list[float]]:
        return [self.losses, *self.reruns]

    def gap_to(self, other: "Run") -> float:
        return statistics.median(gap_between(self.losses, curve) for curve in other.curves())

    def noise(self) -> float:
        return max(itertools.starmap(gap_between, itertools.combinations(self.curves(), 2)))

    def agrees_with(self, other: "Run", tolerance: float) -> bool:
        finite = all(math.isfinite(loss) for curve in self.curves() + other.curves() for loss in curve)
        return finite and self.gap_to(other) <= max(tolerance, min(other.noise(), MOST_NOISE))


def run_cold(command: list[str]) -> Run:
    environment = dict(os.environ)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")
    if wheel and wheel.submodule_search_locations:  # both sides then load the same cuDNN
        folders = [f"{wheel.submodule_search_locations[0]}/lib", environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    with tempfile.TemporaryDirectory() as caches:
        for name in ("FERRY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            environment[name] = f"{caches}/{name}"
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"compare: {' '.join(command)} failed")
    return Run(**json.loads(re.sub(r"-?\b(nan|inf)\b", "NaN", done.stdout.splitlines()[-1])))


def run_both(measure: Path, workload: str, modes: list[str], steps: int) -> tuple[Run, dict[str, Run]]:
    peer = [sys.executable, str(Path(__file__).with_name("torch_workloads.py")), "--reruns", str(RERUNS), workload]
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as start:
        ours = run_cold([str(measure), workload, "--steps", str(steps), "--save-start", start.name])
        return ours, {mode: run_cold([*peer, mode, "--steps", str(steps), "--start", start.name]) for mode in modes}


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD[:MODE,...]", help=", ".join(BEST_MODES))
    parser.add_argument("--measure", type=Path, required=True, help="ferry's program, which bench/compare builds")
    parser.add_argument("--steps", type=int, default=20, help="steps whose losses must agree")
    parser.add_argument("--json", type=Path, help="write a line for each workload to this file")
    parser.add_argument("--losses", type=Path, help="write every run's losses to this file")
    arguments = parser.parse_args()
    chosen = [entry.partition(":")[::2] for entry in arguments.workloads or BEST_MODES]
    for name, _ in chosen:
        if name not in BEST_MODES:
            parser.error(f"there is no workload {name}; choose from {', '.join(BEST_MODES)}")

    lines, curves, status, peer = [], {}, 0, ""
    print(
        "workload    ferry us    torch us  speed-up  mode             peak GiB     warm-up s  loss gap     noise",
        flush=True,
    )
    for name, modes in chosen:
        ours, theirs = run_both(
            arguments.measure.resolve(), name, (modes or BEST_MODES[name]).split(","), arguments.steps
        )
        mode, best = min(theirs.items(), key=lambda entry: entry[1].us)
        agrees = ours.agrees_with(best, TOLERANCES.get(name, BF16_TOLERANCE))
        status, peer = status or int(not agrees), best.peer
        print(
            f"{name:9}{ours.us:11.1f} {best.us:11.1f} {best.us / ours.us:8.2f}x  {mode:14}"
            f"{ours.peak_gib:6.2f}{best.peak_gib:6.2f} {ours.warm_up_s:6.1f}{best.warm_up_s:6.1f}"
            f"{ours.gap_to(best):10.1e}{best.noise():10.1e}{'' if agrees else '  THE LOSSES DISAGREE'}",
            flush=True,
        )
        figures = {
            f"{side}_{figure}": getattr(run, figure)
            for figure in ("us", "peak_gib", "warm_up_s")
            for side, run in (("ferry", ours), ("torch", best))
        }
        lines.append(json.dumps({"workload": name, "torch_mode": mode} | figures) + "\n")
        curves[name] = {side: run.curves() for side, run in ({"ferry": ours} | theirs).items()}
        if arguments.json:
            arguments.json.write_text("".join(lines))
        if arguments.losses:
            arguments.losses.write_text(json.dumps(curves) + "\n")
    print(f"Pairs are ferry's and then PyTorch's. {peer}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
