# mypy: disable-error-code="misc, override"
"""The methods of `Tensor` that need no C++. Type checkers see this class as its base."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

from . import _core, _functions, _interop, _shorthands
from ._arguments import DeviceLike, written_back
from ._core import Tensor
from ._table import functions as table
from ._table import init
from ._table.methods import TableMethods


def conversions(
    targets: Sequence[Any], device: DeviceLike | None, dtype: _core.dtype | None
) -> tuple[DeviceLike | None, _core.dtype | None]:
    """The arguments of `to`: a device, a dtype, both, or a tensor that has both."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, _core.dtype):
            dtype = target
        elif target is not None:
            device = target
    return device, dtype


def gpu_named(device: DeviceLike | int | None) -> DeviceLike:
    """The argument of `cuda`."""
    return f"cuda:{device or 0}" if device is None or isinstance(device, int) else device


def fill_gradients_with_zeros(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            table.copy_(parameter.grad, 0)


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def write(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return written_back(op.__name__, op, self, *args, **kwargs)

    write.__doc__ = f"Writes the result of `{op.__name__}` into this tensor."
    return write


def _made_like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def new(self: Tensor, *args: Any, **options: Any) -> Tensor:
        return make(*args, **{"dtype": self.dtype, "device": self.device, **options})

    new.__doc__ = f"`ferry.{make.__name__}`, with this tensor's dtype and device unless told."
    return new


def _cast(dtype: _core.dtype) -> Callable[[Tensor], Tensor]:
    return lambda self: table.to(self, None, dtype)


def _restore(kind: type[Tensor], memory: bytes, dtype: _core.dtype, shape: Any, device: str, trains: bool) -> Tensor:
    return table.requires_grad_(kind(table.to(_core.from_bytes(memory, dtype, shape), device)), trains)


class _Protocols:
    __array_priority__ = 1000  # so that NumPy's scalars leave their operators to ours
    __dlpack__ = _interop.to_dlpack

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        if self.requires_grad and _core.is_grad_enabled():  # or `x + array` would silently drop the history
            raise TypeError("NumPy would lose this tensor's gradient; detach() it, or make the array a tensor")
        return numpy.array(self.numpy(), dtype=dtype, copy=copy)

    def __bool__(self: Tensor) -> bool:
        return bool(self.item())

    def __int__(self: Tensor) -> int:
        return int(self.item())

    def __float__(self: Tensor) -> float:
        return float(self.item())

    def __index__(self: Tensor) -> int:
        if self.dtype.is_floating_point or self.numel() != 1:
            raise TypeError("only an integer tensor of one element can be an index")
        return int(self.item())

    def __format__(self: Tensor, spec: str) -> str:
        return format(self.item() if self.ndim == 0 else repr(self), spec)

    def __len__(self: Tensor) -> int:
        if self.ndim == 0:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (table.select(self, 0, i) for i in range(len(self)))

    def __contains__(self: Tensor, value: Tensor | float) -> bool:
        return bool(table.any(table.eq(self, value)))

    def __pos__(self: Tensor) -> Tensor:
        return self

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        return table.requires_grad_(type(self)(table.clone(table.detach(self))), self.requires_grad)

    def __reduce__(self: Tensor) -> tuple[Any, ...]:
        device = "cpu" if self.device.is_group else str(self.device)
        return _restore, (type(self), self._bytes(), self.dtype, self.shape, device, self.requires_grad)

    __iand__, __ior__ = _in_place(table.bitwise_and), _in_place(table.bitwise_or)
    __ixor__, __ipow__ = _in_place(table.bitwise_xor), _in_place(table.pow)
    __ilshift__, __irshift__ = _in_place(table.bitwise_left_shift), _in_place(table.bitwise_right_shift)
    __ifloordiv__, __imod__ = _in_place(table.floor_divide), _in_place(table.remainder)


class _Casts:
    bool, char, byte = _cast(_core.dtype.bool), _cast(_core.dtype.int8), _cast(_core.dtype.uint8)
    short, int, long = _cast(_core.dtype.int16), _cast(_core.dtype.int32), _cast(_core.dtype.int64)
    half, bfloat16 = _cast(_core.dtype.float16), _cast(_core.dtype.bfloat16)
    float, double = _cast(_core.dtype.float32), _cast(_core.dtype.float64)


class TensorMethods(_Protocols, _Casts, TableMethods):
    # ---- Properties

    @overload
    def size(self: Tensor) -> tuple[int, ...]: ...
    @overload
    def size(self: Tensor, dim: int) -> int: ...
    def size(self: Tensor, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self: Tensor, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def element_size(self: Tensor) -> int:
        return self.dtype.itemsize

    def nelement(self: Tensor) -> int:
        return self.numel()

    def ndimension(self: Tensor) -> int:
        return self.ndim

    is_floating_point = _shorthands.is_floating_point

    @property
    def is_cuda(self: Tensor) -> bool:
        return self.device.type == "cuda"

    @property
    def data(self: Tensor) -> Tensor:
        """The same memory, without the history. Assigning to it gives the tensor other memory."""
        return table.detach(self)

    @data.setter
    def data(self: Tensor, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise _core.Error(
                "data: the new values have another shape, dtype or device; use Module.to, or a new tensor"
            )
        self._take_memory(values)

    # ---- Conversions

    def to(
        self: Tensor,
        *targets: DeviceLike | _core.dtype | Tensor | None,
        device: DeviceLike | None = None,
        dtype: _core.dtype | None = None,
        memory_format: Any = None,
        non_blocking: bool = False,
        copy: bool = False,
    ) -> Tensor:
        """On a device or a group, in a dtype, or as another tensor is. Gradients flow back through it."""
        result = table.to(self, *conversions(targets, device, dtype))
        if memory_format is not None:
            result = table.contiguous(result, memory_format)
        return table.clone(result) if copy and result is self else result

    def cpu(self: Tensor) -> Tensor:
        return table.to(self, "cpu")

    def cuda(self: Tensor, device: DeviceLike | int | None = None, non_blocking: bool = False) -> Tensor:
        return table.to(self, gpu_named(device))

    def pin_memory(self: Tensor) -> Tensor:
        """This tensor: uploads go through pinned memory of ferry's own."""
        return self

    def type(self: Tensor, dtype: _core.dtype) -> Tensor:
        return table.to(self, None, dtype)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return table.to(self, other.device, other.dtype)

    def numpy(self: Tensor) -> Any:
        """The memory of a tensor on the CPU, as NumPy's array."""
        import numpy

        if self.is_cuda or self.device.is_group:
            raise TypeError(f"numpy: the tensor is on {self.device}; call .cpu() first")
        return numpy.from_dlpack(self)

    # ---- Views

    def view(self: Tensor, *numbers: int | Sequence[int], size: Sequence[int] | None = None) -> Tensor:
        """The same memory in another shape. It refuses where `reshape` would copy, so a write is never lost."""
        result = table.reshape(self, *numbers, shape=size)
        if not result._shares_memory(self):
            raise _core.Error(
                f"view: no strides give the shape {list(result.shape)} to a tensor of shape {list(self.shape)} and "
                f"strides {list(self._strides)}; use reshape, which copies"
            )
        return result

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        return table.reshape(self, other.shape)

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        return table.expand(self, other.shape)

    t, swapaxes, broadcast_to = _shorthands.t, table.transpose, table.expand

    @property
    def T(self: Tensor) -> Tensor:
        return self.t()

    @property
    def mT(self: Tensor) -> Tensor:
        return table.transpose(self, -2, -1)

    # ---- Ops with call forms of their own

    max, min, median, var, std = _functions.max, _functions.min, _functions.median, _functions.var, _functions.std
    amax, amin, clip, mm, mv = table.max, table.min, table.clamp, table.matmul, table.matmul
    norm, scatter = _functions.norm, _functions.scatter
    allclose, equal, nonzero, split = _functions.allclose, _functions.equal, _functions.nonzero, _functions.split
    unique, unique_consecutive = _functions.unique, _functions.unique_consecutive
    new_empty, new_zeros, new_ones = _made_like(table.empty), _made_like(table.zeros), _made_like(table.ones)
    new_full, new_tensor = _made_like(_functions.full), _made_like(_interop.tensor)

    def where(self: Tensor, condition: Tensor, other: Tensor | float) -> Tensor:
        return table.where(condition, self, other)

    def clamp_min(self: Tensor, min: Tensor | float) -> Tensor:
        return table.clamp(self, min)

    def clamp_max(self: Tensor, max: Tensor | float) -> Tensor:
        return table.clamp(self, None, max)

    # ---- Writes in place

    def add_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
        return table.add_(self, other if alpha == 1 else other * alpha)

    def sub_(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
        return table.sub_(self, other if alpha == 1 else other * alpha)

    def div_(self: Tensor, other: Tensor | float, *, rounding_mode: Any = None) -> Tensor:
        if rounding_mode is None:
            return table.div_(self, other)
        return written_back("div", table.div, self, other, rounding_mode)

    def zero_(self: Tensor) -> Tensor:
        return table.copy_(self, 0)

    def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
        table.copy_(table.diagonal(self), fill_value)
        return self

    def bernoulli_(self: Tensor, p: Tensor | float = 0.5) -> Tensor:
        probabilities = table.expand(p, self.shape) if isinstance(p, Tensor) else table.full_like(self.float(), p)
        return table.copy_(self, table.bernoulli(probabilities))

    fill_, normal_, uniform_ = table.copy_, init.normal_, init.uniform_
    abs_, neg_, sqrt_, exp_ = (_in_place(op) for op in (table.abs, table.neg, table.sqrt, table.exp))
    log_, pow_, relu_, tanh_ = (_in_place(op) for op in (table.log, table.pow, table.relu, table.tanh))
    clamp_, lerp_, sigmoid_ = (_in_place(op) for op in (table.clamp, table.lerp, table.sigmoid))
    addcmul_, addcdiv_, masked_fill_ = (_in_place(op) for op in (table.addcmul, table.addcdiv, table.masked_fill))
    scatter_, scatter_add_, index_add_ = (_in_place(op) for op in (scatter, table.scatter_add, table.index_add))
    round_, floor_, ceil_, sign_ = (_in_place(op) for op in (table.round, table.floor, table.ceil, table.sign))
    square_, rsqrt_, reciprocal_ = (_in_place(op) for op in (table.square, table.rsqrt, table.reciprocal))
    tril_, triu_, index_fill_ = (_in_place(op) for op in (table.tril, table.triu, table.index_fill))
    clamp_min_, clamp_max_, nan_to_num_ = (_in_place(op) for op in (clamp_min, clamp_max, table.nan_to_num))
    sin_, cos_, log1p_, erfinv_ = (_in_place(op) for op in (table.sin, table.cos, table.log1p, table.erfinv))
    addmm_, baddbmm_, cumsum_ = (_in_place(op) for op in (table.addmm, table.baddbmm, table.cumsum))
    masked_scatter_, scatter_reduce_ = _in_place(table.masked_scatter), _in_place(table.scatter_reduce)
    clip_ = clamp_


def give_to(tensor_class: type) -> None:
    """An extension's class cannot derive from a Python class, so it takes these over one by one."""
    for source in reversed(TensorMethods.__mro__[:-1]):
        for name, member in vars(source).items():
            if callable(member) or isinstance(member, property) or name == "__array_priority__":
                setattr(tensor_class, name, member)
