"""Tensors from Python's values, and to and from other libraries by DLPack."""

from typing import Any

from . import _core
from ._arguments import DeviceLike
from ._core import Tensor
from ._table import functions as table

__all__ = ["as_tensor", "from_dlpack", "from_numpy", "tensor"]

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types
_DEFAULT_STREAM = 1  # its name for CUDA's legacy default stream


def from_dlpack(array: Any) -> Tensor:
    """The memory of an array of NumPy, PyTorch, JAX or any other producer of DLPack, without a copy.

    On a GPU, ferry's work on it waits for the producer's current stream, and the host does not wait.
    """
    if not hasattr(array, "__dlpack__"):
        return _core.from_capsule(array)
    stream = {"stream": _DEFAULT_STREAM} if array.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED) else {}
    try:
        capsule = array.__dlpack__(**stream, max_version=(1, 0))
    except TypeError:  # the producer is from before version 1
        capsule = array.__dlpack__(**stream)
    return _core.from_capsule(capsule)


from_numpy = from_dlpack


def to_dlpack(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """DLPack's protocol. What `stream` is given from now on waits for ferry's work on the tensor."""
    if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
        if tuple(dl_device) != (1, 0) or copy is False:
            raise BufferError(f"the tensor is on {self.device}; move it with .to to the device that is asked for")
        self = table.to(self, "cpu")
    elif copy:
        self = table.clone(self)
    return _core.to_capsule(self, max(stream or 0, 0), max_version is not None and max_version[0] >= 1)


def as_tensor(data: Any, dtype: _core.dtype | None = None, device: DeviceLike | None = None) -> Tensor:
    """As `tensor`, but it shares the memory of a tensor or an array where it can."""
    if not isinstance(data, Tensor):
        if hasattr(data, "__array_interface__"):
            import numpy

            array = numpy.asarray(data)
            data = from_dlpack(array if array.flags.c_contiguous else array.copy())  # its strides may be negative
        elif hasattr(data, "__dlpack__"):
            data = from_dlpack(data)
        else:
            return _core.from_values(data, dtype, device)
    return table.to(data, device, dtype)


def tensor(
    data: Any, dtype: _core.dtype | None = None, device: DeviceLike | None = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor from a number, from nested lists, or from an array. Python's floats give float32."""
    made = as_tensor(data, dtype, device)
    if not isinstance(data, (int, float, list, tuple)):
        made = table.clone(table.detach(made))
    return table.requires_grad_(made, requires_grad)
