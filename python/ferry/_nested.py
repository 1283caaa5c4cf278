"""Finds the tensors in tuples, lists, dicts and dataclasses, since the library takes plain lists of them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ._core import Tensor

_HOLE = object()


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """With their keys. None for a leaf."""
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        return [(name, getattr(value, name)) for name in value.__dataclass_fields__]
    return None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    found = children(value)
    if found is None:
        return function(value)
    if isinstance(value, (tuple, list)):
        entries = [map_leaves(function, entry) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    made = copy.copy(value)
    put: Any = type(made).__setitem__ if isinstance(value, dict) else object.__setattr__  # a dataclass may be frozen
    for key, entry in found:
        put(made, key, map_leaves(function, entry))
    return made


def leaves_by_path(value: Any, path: str = "") -> dict[str, Any]:
    """In the order of `map_leaves`, under paths such as "[0]['mask']"."""
    found = children(value)
    if found is None:
        return {path: value}
    return {inner: leaf for key, child in found for inner, leaf in leaves_by_path(child, f"{path}[{key!r}]").items()}


def take_apart(value: Any) -> tuple[list[Tensor], Any]:
    """Its tensors, and its form: the value with a hole for each."""
    tensors = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        tensors.append(leaf)
        return _HOLE

    form = map_leaves(take, value)
    return tensors, form


def refill(form: Any, tensors: Iterable[Tensor]) -> Any:
    """A form, or a value, with other tensors in it."""
    rest = iter(tensors)
    return map_leaves(lambda leaf: next(rest) if leaf is _HOLE or isinstance(leaf, Tensor) else leaf, form)


class Flattened:
    """A call of `function` as a function from tensors to tensors. It keeps none of them, so a tape may keep it."""

    def __init__(self, function: Callable[..., Any], form_of_arguments: Any) -> None:
        self._function, self._arguments = function, form_of_arguments

    def __call__(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        args, kwargs = refill(self._arguments, tensors)
        results, self._result = take_apart(self._function(*args, **kwargs))
        return results

    def result(self, tensors: Iterable[Tensor]) -> Any:
        """These tensors in the form of what the function returned."""
        return refill(self._result, tensors)


def flatten_call(
    function: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any] | None = None
) -> tuple[Flattened, list[Tensor]]:
    tensors, form = take_apart((tuple(args), kwargs or {}))
    return Flattened(function, form), tensors
