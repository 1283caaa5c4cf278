"""Runs this folder's tests of one kind of device: run.py cpu|cuda [PYTEST_ARGUMENT...]."""

import importlib.util
import os
import sys
from pathlib import Path

import ferry

SKIPPED = 77

on_gpu = sys.argv[1] == "cuda"
if on_gpu and not ferry.cuda.is_available() or not all(map(importlib.util.find_spec, ["pytest", "numpy"])):
    print("skipped: it needs pytest and NumPy, and for cuda a GPU")
    sys.exit(SKIPPED)

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # those of other packages
import pytest  # noqa: E402

chosen = ["-m", "gpu" if on_gpu else "not gpu"]
sys.exit(pytest.main([str(Path(__file__).parent), *chosen, "-q", "-rsfE", "-p", "no:cacheprovider", *sys.argv[2:]]))
