"""Files that the reference libraries wrote must come back from ferry, in files that they read, with the same bits."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy
import torch
from records import Record, Recorder
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SHAPES = [(), (0,), (2, 0, 3), (5,), (2, 3, 4)]
TORCH_DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
TORCH_DTYPES += ["int8", "int16", "uint16", "uint32", "float8_e4m3fn", "float8_e5m2"]
NUMPY_DTYPES = ["b1", "u1", "u2", "u4", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]

# Dtypes that ferry lacks, and what its error must call them.
FOREIGN_TORCH = {"uint64": "U64", "float8_e8m0fnu": "F8_E8M0"}
FOREIGN_NUMPY = {">u8": "uint64", "c8": "complex64", "U3": "U3", "M8[s]": "M8[s]", "O": "Python objects"}
FOREIGN_NUMPY["f4,i4"] = "structured"


def write_given(folder: Path) -> dict[str, str]:
    """Returns the words that the error must have, for each file that ferry should refuse."""
    random = np.random.default_rng(0)
    forms = itertools.product(NUMPY_DTYPES, SHAPES, "<>", "CF", (1, 2, 3))
    arrays = {}
    for code, shape, byte_order, order, version in forms:
        array = np.array(random.integers(-99, 99, shape) % 5 * 7.3, order=order).astype(byte_order + code, order=order)
        with (folder / f"{array.dtype.str} {shape} {order} {version}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
        arrays[f"naïve/{array.dtype.str} {shape} {order}"] = array
    np.savez(folder / "stored.npz", np.arange(3), **arrays)
    np.savez_compressed(folder / "deflated.npz", zeros=np.zeros(1 << 20, "u1"), **arrays)
    np.savez(folder / "empty.npz")
    with mock.patch("zipfile.ZIP64_LIMIT", 0):  # the records that an archive of more than 4 GB has
        np.savez_compressed(folder / "zip64.npz", **arrays)
    with (folder / "two arrays.npy").open("wb") as file:
        np.save(file, np.array([np.nan, -0.0, np.inf, 5e-324]))
        np.save(file, np.ones(2))

    tensors = {
        f'"naïve" {dtype}\n{shape}': torch.tensor(random.uniform(0, 99, shape)).to(getattr(torch, dtype))
        for dtype, shape in itertools.product(TORCH_DTYPES, SHAPES)
    }
    save_file(tensors, folder / "all.safetensors", {"format": "pt", "ключ": '{"a": 1}'})
    save_file(tensors, folder / "no metadata.safetensors")
    save_file({}, folder / "empty.safetensors")

    refused = {}
    for dtype, words in FOREIGN_TORCH.items():
        refused[name := f"foreign {len(refused)}.safetensors"] = words
        save_file({"x": torch.zeros(2, dtype=getattr(torch, dtype))}, folder / name)
    for dtype, words in FOREIGN_NUMPY.items():
        refused[name := f"foreign {len(refused)}.npy"] = words
        np.save(folder / name, np.zeros(2, dtype))
    refused["objects.npz"] = "Python objects"
    np.savez(folder / "objects.npz", x=np.zeros(2), y=np.zeros(2, "O"))
    return refused


def bits(array: np.ndarray) -> tuple[object, ...]:
    array = array.astype(array.dtype.newbyteorder("="))
    return array.dtype, array.shape, array.tobytes()


def contents(path: Path) -> tuple[object, ...]:
    """What a file holds, in a form that compares bit for bit."""
    if path.suffix == ".npy":
        return bits(np.load(path))
    if path.suffix == ".npz":  # ferry hands an archive back as safetensors
        arrays = np.load(path) if path.parent.name == "given" else safetensors.numpy.load_file(path)
        return tuple((name, bits(arrays[name])) for name in sorted(arrays))
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path).items()
    return metadata, {name: (x.dtype, x.shape, x.flatten().view(torch.uint8).tolist()) for name, x in tensors}


def record(recorder: Recorder) -> Iterator[Record]:
    for name in ("given", "returned"):
        (recorder.folder / name).mkdir()
    refused = write_given(recorder.folder / "given")
    for found in recorder.run("files"):
        name = found.notes["name"]
        found.notes["folder"] = str(recorder.folder)
        if name in refused:
            found.notes |= {"wanted": refused[name], "refusal": found.notes.pop("error", "")}
        yield found


def check(record: Record) -> Iterator[str]:
    notes = record.notes
    folder, name = Path(notes["folder"]), notes["name"]
    if "refusal" in notes:
        if notes["wanted"] not in notes["refusal"]:
            yield f"the error should say {notes['wanted']!r} and is {notes['refusal']!r}"
    elif contents(folder / "returned" / name) != contents(folder / "given" / name):
        yield "it came back changed"
