"""The commands that pip puts on the path. Each starts its program where that finds the vendors' wheels too."""

import os
import sys
from pathlib import Path


def _run(name: str) -> None:
    package = Path(__file__).parent
    program = package / "bin" / name
    if not program.exists():
        sys.exit(f"{name} was left out of this build of ferry; install CLI11 (libcli11-dev), and build it again")
    wheels = [*package.parent.glob("nvidia/*/lib"), *package.parent.glob("scipy_openblas32/lib")]
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, wheels)])
    os.execve(program, [name, *sys.argv[1:]], {**os.environ, "LD_LIBRARY_PATH": ":".join(folders)})


def info() -> None:
    _run("ferry-info")


def generate() -> None:
    _run("ferry-generate")


def finetune() -> None:
    _run("ferry-finetune")
