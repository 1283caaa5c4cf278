"""Transforms of functions. They compose with each other, and with backward, `compile`, autocast and sharding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from . import _core, _nested

__all__ = ["jvp", "vmap"]

R = TypeVar("R")
MappedDims: TypeAlias = int | None | Sequence[int | None]


def jvp(func: Callable[..., R], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[R, R]:
    """Forward-mode differentiation: `func(*primals)`, and the product of its Jacobian with `tangents`."""
    flat, tensors = _nested.flatten_call(func, primals)
    values, derivatives = _core.jvp(flat, tensors, _nested.take_apart(tangents)[0])
    return flat.result(values), flat.result(derivatives)


def vmap(
    func: Callable[..., R],
    in_dims: MappedDims = 0,
    out_dims: MappedDims = 0,
    randomness: Literal["error", "same", "different"] = "error",
) -> Callable[..., R]:
    """Maps `func` over a dim of its arguments and stacks the results, with each op run once for the whole batch."""
    dims = [dims if isinstance(dims, Sequence) else [dims] for dims in (in_dims, out_dims)]

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> R:
        flat, _ = _nested.flatten_call(functools.partial(func, **kwargs), args)
        tensors = [_nested.take_apart(argument)[0] for argument in args]
        return flat.result(_core.vmap(flat, tensors, dims[0], dims[1], _core.VmapRandomness[randomness]))

    return mapped
