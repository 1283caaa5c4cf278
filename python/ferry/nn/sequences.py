"""Recurrent layers and attention."""

from typing import Any, ClassVar

from .. import _core
from .._core import Tensor
from .native import NativeLayer

__all__ = ["GRU", "LSTM", "MultiheadAttention"]


class _Recurrent(NativeLayer):
    _kind: ClassVar[Any]
    _fixed = "input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        **placing: Any,
    ) -> None:
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        self._attach(self._make())
        self.to(**placing)

    def _make(self) -> Any:
        return self._kind(*(getattr(self, name) for name in self._fixed))

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the weights where they lie."""


class LSTM(_Recurrent):
    """In place of a packed sequence it takes `lengths`, beyond which a sample's steps are padding."""

    _kind = _core.LSTM

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        return self._native.forward(input, *(hx or (None, None)), lengths)


class GRU(_Recurrent):
    """In place of a packed sequence it takes `lengths`, beyond which a sample's steps are padding."""

    _kind = _core.GRU

    def forward(self, input: Tensor, hx: Tensor | None = None, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._native.forward(input, hx, lengths)


class MultiheadAttention(NativeLayer):
    """It gives `(output, None)`, since the attention weights are never stored. `num_kv_heads` groups the heads."""

    _fixed = "embed_dim", "num_heads", "dropout", "kdim", "vdim", "batch_first", "num_kv_heads"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        num_kv_heads: int | None = None,
        **placing: Any,
    ) -> None:
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        self.num_kv_heads, self._has_bias = num_kv_heads, bias
        self._attach(self._make())
        self.to(**placing)

    def _make(self) -> _core.Module:
        options = self.dropout, self._has_bias, self.kdim, self.vdim, self.batch_first, self.num_kv_heads
        return _core.MultiheadAttention(self.embed_dim, self.num_heads, *options)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        if need_weights:
            raise _core.Error("MultiheadAttention: the weights are never stored; compute them with matmul and softmax")
        return self._native.forward(query, key, value, key_padding_mask, attn_mask, is_causal), None
