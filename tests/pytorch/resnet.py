"""Compares the logits of the published ResNets with those of timm, which must also load what ferry saves."""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from records import SKIPPED, Recorder  # first: it skips the test if there is no PyTorch

# isort: split
import torch
from safetensors.torch import load_file

TOLERANCE = 1e-3
NAMES = ("resnet18.a1_in1k", "resnet50.a1_in1k")


def reference_logits(name: str, weights: Path, images: torch.Tensor) -> torch.Tensor:
    import timm

    model = timm.create_model(name).eval()
    model.load_state_dict(load_file(weights))
    with torch.no_grad():
        return model(images)


def compare(name: str, published: Path, recorder: Recorder) -> bool:
    (recorder.folder / "published").symlink_to(published.absolute())
    [record] = recorder.run("a published resnet")
    if "error" in record.notes:
        print(f"{name}: {record.notes['error']}")
        return False
    images, logits = record.sequence("call")
    wanted, resaved = (reference_logits(name, path, images) for path in (published, recorder.folder / "saved"))
    gap = float((logits - wanted).abs().max())
    print(f"{name}: logits {list(logits.shape)} differ by at most {gap:.2g}")
    return logits.shape == wanted.shape and gap <= TOLERANCE and torch.equal(resaved, wanted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the path of ferry_tests")
    parser.add_argument("models", type=Path, help=f"a folder that holds {' and '.join(NAMES)}")
    parser.add_argument("--device", default="cpu", help="where ferry runs, such as cpu or cuda:0")
    options = parser.parse_args()
    files = {name: options.models / name / "model.safetensors" for name in NAMES}
    if not all(path.exists() for path in files.values()) or not importlib.util.find_spec("timm"):
        print(f"skipped: it needs timm, and its {' and '.join(NAMES)} in {options.models}")
        return SKIPPED

    passed = True
    for name, path in files.items():
        with tempfile.TemporaryDirectory() as folder:
            passed &= compare(name, path, Recorder(options.program, options.device, Path(folder)))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
