"""Installs the package of a build into a new virtual environment, without the network: install.py CMAKE BUILD FOLDER.

The environment also sees this Python's packages, for pytest and for the libraries that ferry trades tensors with.
"""

import importlib.util
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def main(cmake, build, folder):
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": folder, "base": folder}))
    if all(importlib.util.find_spec(name) for name in ("scikit_build_core", "pip")):
        with tempfile.TemporaryDirectory() as wheels:
            settings = f"--config-settings=cmake.define.FERRY_BUILD={build}"
            pip("wheel", "--no-index", "--no-build-isolation", "--no-deps", settings, "--wheel-dir", wheels, ROOT)
            (wheel,) = Path(wheels).glob("*.whl")
            print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
            assert wheel.stat().st_size < 20e6
            assert ("cp312-abi3" in wheel.name) == (sys.version_info >= (3, 12))
            pip("--python", f"{folder}/bin/python", "install", "--no-index", wheel)
    else:
        print("There is no scikit-build-core to make a wheel with, so CMake installs what would be in it")
        subprocess.run([cmake, "--install", build, "--component", "python", "--prefix", packages], check=True)
    (packages / "outer.pth").write_text("".join(f"{path}\n" for path in site.getsitepackages()))


if __name__ == "__main__":
    main(*sys.argv[1:])
