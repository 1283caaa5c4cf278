"""Normalisation layers. On a group, batch norm sees the whole batch."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .. import _core
from .._core import Tensor
from . import functional as F
from .layers import Size, Weighted
from .native import NativeLayer

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d",
    "LayerNorm", "RMSNorm",
]  # fmt: skip


def _as_shape(size: Size) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size,)


class LayerNorm(Weighted):
    """Normalises over the last dims, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        **placing: Any,
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self._take(_core.layer_norm(self.normalized_shape, elementwise_affine, bias), **placing)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Weighted):
    """Divides by the root mean square over the last dims."""

    def __init__(
        self, normalized_shape: Size, eps: float | None = None, elementwise_affine: bool = True, **placing: Any
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self._take(_core.rms_norm(self.normalized_shape, elementwise_affine), **placing)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Weighted):
    """Normalises each run of channels in each sample."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, **placing: Any
    ) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._take(_core.group_norm(num_groups, num_channels, affine), **placing)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _RunningNorm(NativeLayer):
    _kind: ClassVar[Any]
    _dims: ClassVar[int]
    _by_default: ClassVar[bool]  # for `affine` and `track_running_stats`
    _fixed = "num_features", "affine", "track_running_stats"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool | None = None,
        track_running_stats: bool | None = None,
        device: Any = None,
        dtype: _core.dtype | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine = self._by_default if affine is None else affine
        self.track_running_stats = self._by_default if track_running_stats is None else track_running_stats
        vars(self).update(dict.fromkeys(["weight", "bias", "running_mean", "running_var"]))
        self._attach(self._make())
        self.to(device, dtype)

    def _make(self) -> Any:
        options = self.eps, self.momentum, self.affine, self.track_running_stats
        return self._kind.make(self._dims, self.num_features, *options)

    def forward(self, input: Tensor) -> Tensor:
        self._native.set(self.eps, self.momentum)  # programs change the two after the constructor
        return self._native.forward(input)


class BatchNorm1d(_RunningNorm):
    """Normalises each channel of [batch, channels] or [batch, channels, length]."""

    _kind, _dims, _by_default = _core.BatchNorm, 1, True


class BatchNorm2d(_RunningNorm):
    """Normalises each channel of [batch, channels, height, width]."""

    _kind, _dims, _by_default = _core.BatchNorm, 2, True


class BatchNorm3d(_RunningNorm):
    """Normalises each channel of [batch, channels, depth, height, width]."""

    _kind, _dims, _by_default = _core.BatchNorm, 3, True


class InstanceNorm1d(_RunningNorm):
    """Normalises each channel of each sample of [batch, channels, length]."""

    _kind, _dims, _by_default = _core.InstanceNorm, 1, False


class InstanceNorm2d(_RunningNorm):
    """Normalises each channel of each sample of [batch, channels, height, width]."""

    _kind, _dims, _by_default = _core.InstanceNorm, 2, False


class InstanceNorm3d(_RunningNorm):
    """Normalises each channel of each sample of [batch, channels, depth, height, width]."""

    _kind, _dims, _by_default = _core.InstanceNorm, 3, False
