"""Ways to start a parameter. Each writes in place, unseen by the tape, and returns its tensor."""

from typing import Any

from .._core import Error, Tensor
from .._table import init as table
from .._table.init import *


def zeros_(tensor: Tensor) -> Tensor:
    return table.constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return table.constant_(tensor, 1)


def _kaiming_options(a: float, mode: str, nonlinearity: str) -> tuple[float, Any]:
    slopes = {"leaky_relu": a, "relu": 0, "linear": 1}
    if nonlinearity not in slopes:
        raise Error(f'kaiming: the nonlinearity is "{nonlinearity}"; use one of {", ".join(slopes)}')
    return slopes[nonlinearity], mode.removeprefix("fan_")


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Keeps the variance of the activations, or with "fan_out" that of their gradients."""
    return table.kaiming_uniform_(tensor, *_kaiming_options(a, mode, nonlinearity))


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """As `kaiming_uniform_`, from a normal distribution."""
    return table.kaiming_normal_(tensor, *_kaiming_options(a, mode, nonlinearity))
