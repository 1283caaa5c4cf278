"""What the functions of the table take and give."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ._core import Group, Mesh, Tensor, device, dtype

DeviceLike: TypeAlias = device | str | Group | Mesh
Path: TypeAlias = str | os.PathLike[str]


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def code_of(given: dtype | None) -> int | None:
    """The C API's number for a dtype."""
    if given is None:
        return None
    if not isinstance(given, dtype):
        raise TypeError(f"the dtype is {given!r}; use one of ferry's, such as ferry.float32")
    return int(given.value)


def sizes_of(numbers: tuple[Any, ...], by_name: Sequence[int] | None) -> Any:
    """From `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if by_name is None:
        return numbers[0] if len(numbers) == 1 else numbers
    if numbers:
        raise TypeError("the sizes are given both by position and by name")
    return by_name
