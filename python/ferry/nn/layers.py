"""Layers that are one op and its parameters. The library's constructors check the sizes, and draw the values."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from .. import _core
from .._arguments import DeviceLike
from .._core import Tensor
from . import functional as F
from .module import Module, deferred
from .parameter import Parameter

__all__ = [
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Embedding",
    "EmbeddingBag", "Linear", "PReLU",
]  # fmt: skip

Size: TypeAlias = int | Sequence[int]


class Weighted(Module):
    """A layer with a weight, and perhaps a bias. Either can be replaced, as to tie it to another."""

    weight: Tensor
    bias: Tensor

    def _take(self, native: _core.Module, device: DeviceLike | None = None, dtype: _core.dtype | None = None) -> None:
        vars(self).update({"weight": None, "bias": None, **native.members(Parameter)})
        self.to(device, dtype)


class Linear(Weighted):
    """input @ weight.T + bias"""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, **placing: Any) -> None:
        self.in_features, self.out_features = in_features, out_features
        self._take(_core.linear(in_features, out_features, bias), **placing)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Embedding(Weighted):
    """The rows of a table that ids name. They start standard normal, and the padding row at zero."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2,
        scale_grad_by_freq: bool = False,
        **placing: Any,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self._take(_core.embedding(num_embeddings, embedding_dim, padding_idx), **placing)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """One whose table is the memory of `embeddings`."""
        rows, width = embeddings.shape
        self = deferred(lambda: cls(rows, width, **options))
        self.weight = Parameter(embeddings, requires_grad=not freeze)
        return self

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)


class EmbeddingBag(Weighted):
    """Reduces the embeddings of each bag of ids. The options are those of `functional.embedding_bag`."""

    def __init__(self, num_embeddings: int, embedding_dim: int, **options: Any) -> None:
        self.num_embeddings, self.embedding_dim, self.options = num_embeddings, embedding_dim, options
        self._take(_core.embedding(num_embeddings, embedding_dim, options.get("padding_idx")))

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return F.embedding_bag(input, self.weight, offsets, per_sample_weights, **self.options)


class PReLU(Weighted):
    """A leaky ReLU that learns its slope, for all channels or for each."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, **placing: Any) -> None:
        self._take(_core.prelu(num_parameters, init), **placing)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class _Convolution(Weighted):
    _dims: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]

    def _for_each_dim(self, size: Size) -> tuple[int, ...]:
        return tuple(size) if isinstance(size, Sequence) else (size,) * self._dims

    def _take_filters(
        self,
        transposed: bool,
        channels: tuple[int, int],
        kernel_size: Size,
        groups: int,
        bias: bool,
        placing: dict[str, Any],
    ) -> None:
        self.in_channels, self.out_channels = channels
        self.kernel_size = self._for_each_dim(kernel_size)
        self.groups = groups
        if len(self.kernel_size) != self._dims:
            raise _core.Error(f"{type(self).__name__}: kernel_size is {kernel_size}; give 1 or {self._dims} numbers")
        self._take(_core.convolution(transposed, *channels, self.kernel_size, groups, bias), **placing)


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        **placing: Any,
    ) -> None:
        self.stride, self.dilation = self._for_each_dim(stride), self._for_each_dim(dilation)
        self.padding = padding if isinstance(padding, str) else self._for_each_dim(padding)
        self.padding_mode = padding_mode
        self._take_filters(False, (in_channels, out_channels), kernel_size, groups, bias, placing)

    def forward(self, input: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return type(self)._function(input, self.weight, self.bias, *options)


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        **placing: Any,
    ) -> None:
        sizes = stride, padding, output_padding, dilation
        self.stride, self.padding, self.output_padding, self.dilation = map(self._for_each_dim, sizes)
        self._take_filters(True, (in_channels, out_channels), kernel_size, groups, bias, placing)

    def forward(self, input: Tensor) -> Tensor:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return type(self)._function(input, self.weight, self.bias, *options)


class Conv1d(_Conv):
    """For [batch, channels, length]."""

    _dims, _function = 1, F.conv1d


class Conv2d(_Conv):
    """For [batch, channels, height, width]. Channels-last is the fast layout."""

    _dims, _function = 2, F.conv2d


class Conv3d(_Conv):
    """For [batch, channels, depth, height, width]."""

    _dims, _function = 3, F.conv3d


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`."""

    _dims, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`."""

    _dims, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`."""

    _dims, _function = 3, F.conv_transpose3d
