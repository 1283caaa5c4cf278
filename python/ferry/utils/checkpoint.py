"""Activation checkpointing: less memory for a second forward."""

from collections.abc import Callable
from typing import Any, TypeVar

from .. import _core, _nested

R = TypeVar("R")


def checkpoint(function: Callable[..., R], *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> R:
    """Gives `function(*args, **kwargs)`, but frees the activations inside it, and runs it again for backward.

    The gradients are those of a plain call, so `use_reentrant` changes nothing.
    """
    flat, tensors = _nested.flatten_call(function, args, kwargs)
    return flat.result(_core.recompute(flat, tensors))
