"""Replays a recorded call of an op or a layer in PyTorch, forward and backward."""

import string
from collections.abc import Iterator
from typing import Any

import differences
import torch
from records import Record

# As a share of 1 + |value|, the same as in the op table's own checks.
TOLERANCES = {"f64": 1e-11, "f32": 2e-5, "i32": 2e-5}


def evaluate(expression: str, **names: object) -> Any:
    """The expressions are written in the C++ sources of these tests."""
    return eval(expression, {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **names})


def flatten(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else [x for part in result for x in flatten(part)]


def replay(record: Record, widen: bool) -> dict[str, torch.Tensor]:
    """PyTorch's results, under the keys that the record has for ferry's. `widen` computes floats in f64."""
    inputs = [(x.double() if widen and x.is_floating_point() else x).clone() for x in record.sequence("input")]
    names = dict(zip(string.ascii_lowercase, inputs, strict=False))
    leaves = {f"gradient/{i}": inputs[int(i)].requires_grad_() for i in record.group("gradient")}
    layer = torch.nn.Module()
    if "layer" in record.notes:
        layer = names["layer"] = evaluate(record.notes["layer"]).to(torch.float64 if widen else torch.float32)
        layer.train(record.notes["case"] != "evaluation").load_state_dict(record.group("before"))
        leaves |= {f"parameter gradient/{key}": x for key, x in layer.named_parameters()}

    outputs = flatten(evaluate(record.notes["call"], **names))
    results = {f"output/{i}": y.detach() for i, y in enumerate(outputs)}
    upstream = record.sequence("upstream")
    recorded = [(y, g.to(y.dtype)) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad]
    if recorded:
        torch.autograd.backward(*zip(*recorded, strict=True))
    results |= {key: torch.zeros_like(x) if x.grad is None else x.grad for key, x in leaves.items()}
    return results | {f"after/{key}": x for key, x in layer.state_dict().items()}


def mismatch(got: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> Iterator[str]:
    if got.shape != wanted.shape:
        yield f"has shape {list(got.shape)}, and {list(wanted.shape)} in PyTorch"
        return
    got, wanted = got.double().flatten(), wanted.double().flatten()
    wrong = torch.isclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True).logical_not().nonzero()[:, 0]
    if len(wrong) > 0:
        shown = "; ".join(f"[{i}] is {got[i]:.12g}, not {wanted[i]:.12g}" for i in wrong[:4].tolist())
        yield f"differs in {len(wrong)} of {len(got)} elements: {shown}"


def check_call(record: Record) -> Iterator[str]:
    # The values are judged against f64, which leaves the whole tolerance to ferry. Dtypes need a run in the same one.
    wanted = replay(record, widen=True)
    typed = wanted if record.notes["dtype"] == "f64" else replay(record, widen=False)
    results = {key for key in record.tensors if not key.startswith(("input/", "upstream/", "before/"))}
    if results != wanted.keys():
        yield f"only one side has {sorted(results ^ wanted.keys())}"
        return
    for key, expected in wanted.items():
        got = record.tensors[key]
        if got.dtype != typed[key].dtype:
            yield f"{key} is {got.dtype}, and {typed[key].dtype} in PyTorch"
        for problem in mismatch(got, differences.apply(record, key, expected), TOLERANCES[record.notes["dtype"]]):
            yield f"{key} {problem}"
