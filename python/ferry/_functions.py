"""The ops whose call forms in PyTorch are not those of their rows in the table. Each hides its row's function."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

from . import _core
from ._arguments import DeviceLike, ValuesAndIndices
from ._core import Tensor
from ._table import functions as table

__all__ = [
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "allclose", "amax", "amin", "arange", "clip",
    "concat", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "einsum",
    "equal", "eye", "full", "interpolate", "is_tensor", "max", "max_pool1d", "max_pool2d", "max_pool3d", "median",
    "meshgrid", "min", "mm", "nonzero", "norm", "numel", "pad", "randint", "scatter", "split", "std", "tensordot",
    "unique", "unique_consecutive", "var", "where",
]  # fmt: skip

Dims: TypeAlias = int | Sequence[int] | None

amax = table.max
amin = table.min
clip = table.clamp
concat = table.cat
mm = table.matmul


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def numel(input: Tensor) -> int:
    return input.numel()


# ---- Making tensors


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: _core.dtype | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """From `start`, or from 0 if only one bound is given, up to but without `end`."""
    start, end = (0, start) if end is None else (start, end)
    return table.arange(start, end, step, dtype, device, requires_grad)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """The identity matrix, with `m` columns if given. The options are those of `zeros`."""
    return table.eye(n, columns=m, **options)


def full(
    size: Sequence[int], fill_value: Tensor | float, *, dtype: _core.dtype | None = None, **options: Any
) -> Tensor:
    """Unless told, an integer gives int64 and a bool gives bool. The options are those of `zeros`."""
    if dtype is None and isinstance(fill_value, int):
        dtype = _core.dtype.bool if isinstance(fill_value, bool) else _core.dtype.int64
    return table.full(size, fill_value, dtype, **options)


def randint(low: int = 0, high: Any = None, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`, without `high` itself. The options are those of `zeros`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    return table.randint(low, high, size, **options)


# ---- Reductions


@overload
def max(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def max(input: Tensor, *, axis: int, keepdims: bool = False) -> ValuesAndIndices: ...
def max(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    axis: int | None = None,
    keepdims: bool = False,
) -> Any:
    """The largest element, the larger of two tensors' elements, or the largest along a dim with their indices."""
    return _extreme(table.max, table.maximum, table.argmax, input, dim if axis is None else axis, keepdim or keepdims)


@overload
def min(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def min(input: Tensor, *, axis: int, keepdims: bool = False) -> ValuesAndIndices: ...
def min(
    input: Tensor,
    dim: Tensor | int | None = None,
    keepdim: bool = False,
    *,
    axis: int | None = None,
    keepdims: bool = False,
) -> Any:
    """The smallest element, the smaller of two tensors' elements, or the smallest along a dim with their indices."""
    return _extreme(table.min, table.minimum, table.argmin, input, dim if axis is None else axis, keepdim or keepdims)


def _extreme(of_all: Any, of_two: Any, place: Any, input: Tensor, dim: Tensor | int | None, keepdim: bool) -> Any:
    if dim is None:
        return of_all(input)
    if isinstance(dim, Tensor):
        return of_two(input, dim)
    indices = place(input, dim, True)
    both = table.gather(input, dim, indices), indices  # so that the gradient goes to that element alone
    return ValuesAndIndices(*(each if keepdim else table.squeeze(each, dim) for each in both))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle elements. Along a dim it comes with its index."""
    found = table.median(input, dim, keepdim)
    return found[0] if dim is None else ValuesAndIndices(*found)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **numpys: Any,
) -> Tensor:
    """The sum of squared deviations, divided by their number less `correction`."""
    return table.var(input, dim, int(unbiased) if correction is None else correction, keepdim, **numpys)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **numpys: Any,
) -> Tensor:
    """The square root of `var`."""
    return table.stddev(input, dim, int(unbiased) if correction is None else correction, keepdim, **numpys)


def norm(
    input: Tensor, p: float | Literal["fro"] | None = 2, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor:
    """The `p`-norm of the elements along `dim`, or of all. Its gradient at zero is zero."""
    return table.norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, **options)


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether |input - other| <= atol + rtol |other| everywhere. It waits for the device."""
    return bool(table.allclose(input, other, rtol, atol, equal_nan).item())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and values. It waits for the device."""
    return input.shape == other.shape and bool(table.all(table.eq(input, other)).item())


# ---- Searching


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The places of the elements that are not zero, as rows or as a tensor for each dim."""
    places = table.nonzero(input)
    return table.unbind(places, 1) if as_tuple else places


def where(condition: Tensor, input: Tensor | float | None = None, other: Tensor | float | None = None) -> Any:
    """`input` where the condition holds, and `other` elsewhere. Without the two, the places where it holds."""
    if input is None or other is None:
        if input is not other:
            raise TypeError("where: give both `input` and `other`, or neither")
        return nonzero(condition, as_tuple=True)
    return table.where(condition, input, other)


def unique(input: Tensor, *args: Any, **options: Any) -> Any:
    """The distinct values in order, and with `return_inverse` or `return_counts` a tuple that has those too."""
    found = table.unique(input, *args, **options)
    return found[0] if len(found) == 1 else found


def unique_consecutive(input: Tensor, *args: Any, **options: Any) -> Any:
    """As `unique`, for runs of equal values."""
    found = table.unique_consecutive(input, *args, **options)
    return found[0] if len(found) == 1 else found


# ---- Rearranging, and products


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of one size, or of the given sizes."""
    if isinstance(split_size_or_sections, Sequence):
        return table.split_with_sizes(tensor, split_size_or_sections, dim)
    return table.split(tensor, split_size_or_sections, dim)


def pad(input: Tensor, pad: Sequence[int], mode: Any = "constant", value: float | None = None) -> Tensor:
    """`pad` holds (before, after) pairs, the last dim's first. The other modes are reflect, replicate and circular."""
    return table.pad(input, pad, 0 if value is None else value, mode)


def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: float | None = None, reduce: Any = None
) -> Tensor:
    """A copy in which `src`, or the number `value`, stands at `index` along `dim`. `reduce` may be add or multiply."""
    return table.scatter(input, dim, index, src if value is None else value, reduce)


def _listed(tensors: tuple[Any, ...]) -> Any:
    return tensors[0] if len(tensors) == 1 else tensors


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: Any = "ij") -> tuple[Tensor, ...]:
    """A grid of coordinates for each 1-d tensor."""
    return table.meshgrid(_listed(tensors), indexing)


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums of products, in Einstein's notation."""
    return table.einsum(equation, _listed(operands))


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Contracts the last `dims` dims of `a` with the first of `b`, or two lists of dims with each other."""
    return table.tensordot(a, b, dims) if isinstance(dims, int) else table.tensordot(a, b, 0, *dims)


# ---- Layers


def _convolution(row: Any) -> Any:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
    ) -> Tensor:
        """The weight is [out, in / groups, ...]. `padding` may be "same" or "valid"."""
        widths, by_name = (0, padding) if isinstance(padding, str) else (padding, None)
        mode = "constant" if padding_mode == "zeros" else padding_mode
        return row(input, weight, bias, stride, widths, dilation, groups, by_name, mode)

    return convolve


def _transposed_convolution(row: Any) -> Any:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
    ) -> Tensor:
        """The weight is [in, out / groups, ...]."""
        return row(input, weight, bias, stride, padding, output_padding, dilation, groups)

    return convolve


def _max_pool(row: Any, row_with_indices: Any) -> Any:
    def pool(
        input: Tensor,
        kernel_size: int | Sequence[int],
        stride: Dims = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest element of each window, and its index if that is asked for."""
        return (row_with_indices if return_indices else row)(input, kernel_size, stride, padding, dilation, ceil_mode)

    return pool


def _adaptive_max_pool(row: Any, row_with_indices: Any) -> Any:
    def pool(input: Tensor, output_size: int | Sequence[int], return_indices: bool = False) -> Any:
        """The largest element of each of `output_size` windows, and its index if that is asked for."""
        return (row_with_indices if return_indices else row)(input, output_size)

    return pool


conv1d, conv2d, conv3d = _convolution(table.conv1d), _convolution(table.conv2d), _convolution(table.conv3d)
conv_transpose1d = _transposed_convolution(table.conv_transpose1d)
conv_transpose2d = _transposed_convolution(table.conv_transpose2d)
conv_transpose3d = _transposed_convolution(table.conv_transpose3d)
max_pool1d = _max_pool(table.max_pool1d, table.max_pool1d_with_indices)
max_pool2d = _max_pool(table.max_pool2d, table.max_pool2d_with_indices)
max_pool3d = _max_pool(table.max_pool3d, table.max_pool3d_with_indices)
adaptive_max_pool1d = _adaptive_max_pool(table.adaptive_max_pool1d, table.adaptive_max_pool1d_with_indices)
adaptive_max_pool2d = _adaptive_max_pool(table.adaptive_max_pool2d, table.adaptive_max_pool2d_with_indices)
adaptive_max_pool3d = _adaptive_max_pool(table.adaptive_max_pool3d, table.adaptive_max_pool3d_with_indices)


def interpolate(
    input: Tensor,
    size: Dims = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the 1 to 3 dims after the channels, to `size` or by `scale_factor`."""
    if isinstance(scale_factor, Sequence):
        if len(set(scale_factor)) == 1:
            scale_factor = scale_factor[0]
        else:  # the row takes one factor, but those that give whole sizes sample the same points as the sizes do
            sizes = [length * factor for length, factor in zip(input.shape[2:], scale_factor, strict=False)]
            if size is not None or len(scale_factor) != input.ndim - 2 or any(each % 1 for each in sizes):
                raise _core.Error(
                    f"interpolate: the scale factors {scale_factor} differ, and must then give a whole size for each "
                    f"spatial dim of {list(input.shape)}; give `size` alone instead"
                )
            size, scale_factor, recompute_scale_factor = [int(each) for each in sizes], None, None
    return table.interpolate(
        input, size, scale_factor, mode, bool(align_corners), bool(recompute_scale_factor), antialias
    )
