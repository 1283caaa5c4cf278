"""Checks that every layer has a row, and that its initial values are drawn as PyTorch draws them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from records import Record, Recorder
from replay import check_call, evaluate


def declared_layers() -> set[str]:
    """The public classes that have the name of one of PyTorch's layers."""
    headers = (Path(__file__).parents[2] / "nn/include/ferry").glob("*.h")
    text = "".join(path.read_text("utf-8") for path in headers)
    return set(re.findall(r"^(?:struct|class|using) (\w+) [:=]", text, re.M)) & set(torch.nn.modules.__all__)


def record(recorder: Recorder) -> Iterator[Record]:
    lacking = declared_layers()
    for found in recorder.run("layers"):
        lacking -= set(re.findall(r"nn\.(\w+)", found.notes["layer"]))
        yield found
    for name in sorted(lacking):
        yield Record({"name": name, "error": "it has no row in record_layers.cpp"}, {})


def distribution_mismatch(got: torch.Tensor, wanted: torch.Tensor) -> Iterator[str]:
    """Both are many draws of one tensor, stacked. Equal distributions fail these tests less than once in a million."""
    fixed = (wanted == wanted[0]).all(0)
    if not torch.equal((got == got[0]).all(0), fixed) or not torch.equal(got[0][fixed], wanted[0][fixed]):
        yield "has other constant elements"
    if fixed.all():
        return
    got, wanted = (x[:, ~fixed].flatten().sort().values for x in (got, wanted))
    count = len(got)
    # The Kolmogorov-Smirnov distance: the largest gap between the two cumulative distributions.
    distance = (torch.searchsorted(wanted, got) - torch.arange(count)).abs().max() / count
    # That is blind to a small change of scale, which the ends of a uniform distribution show well.
    is_uniform = wanted.abs().max() < 2 * wanted.std()
    ends_differ = (got[[0, -1]] / wanted[[0, -1]] - 1).abs().max() > 30 / count
    if distance > 2.8 * math.sqrt(2 / count) or (is_uniform and ends_differ):
        ours, theirs = (f"[{x[0]:.4g}, {x[-1]:.4g}] with deviation {x.std():.4g}" for x in (got, wanted))
        yield f"is drawn from {ours}, and in PyTorch from {theirs}"


def check_initial(record: Record) -> Iterator[str]:
    torch.manual_seed(0)
    got = record.group("initial")
    states = [evaluate(record.notes["layer"]).state_dict() for _ in range(int(record.notes["draws"]))]
    if got.keys() != states[0].keys():
        yield f"only one side has the keys {sorted(got.keys() ^ states[0].keys())}"
        return
    for key, draws in got.items():
        wanted = torch.stack([state[key] for state in states])
        if (draws.dtype, draws.shape) != (wanted.dtype, wanted.shape):
            yield f"{key} is {draws.dtype} {draws.shape[1:]}, and {wanted.dtype} {wanted.shape[1:]} in PyTorch"
        else:
            yield from (f"{key} {problem}" for problem in distribution_mismatch(draws, wanted))


def check(record: Record) -> Iterator[str]:
    return check_initial(record) if record.notes["case"] == "initial" else check_call(record)
