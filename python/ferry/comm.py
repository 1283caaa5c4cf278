"""Groups of ranks, sharded tensors, and collectives, which are differentiable to any order.

Every process of a group makes the same calls in the same order. A list holds a tensor for each rank that this process
owns. A process that gets no result gets a token: a zero to call `backward` on, or to add to its loss.
"""

from collections.abc import Sequence
from typing import Any

from . import _core
from ._core import Group as Group
from ._core import Mesh as Mesh
from ._core import Placement as Placement
from ._core import Tensor
from ._core import distribute as distribute
from ._core import fingerprint as fingerprint
from ._core import from_local as from_local
from ._core import group_of as group_of
from ._core import placement_of as placement_of
from ._core import placements_of as placements_of
from ._core import set_agreement_interval as set_agreement_interval
from ._core import set_timeout as set_timeout
from ._core import timeout as timeout
from ._table import comm as table
from ._table.comm import *

OneDevice = _core.device | str


def world(devices: Sequence[OneDevice] = (), *, logical_ranks: int = 0, round_terms: bool = False) -> Group:
    """All processes of the `mpirun` or `srun` job, each of which must call this. Run alone, it is this process only.

    Unless `devices` are given, each process has the GPU of its place on the machine, or else the CPU.
    """
    return _core.world(None, devices, logical_ranks, round_terms)


def from_mpi(
    communicator: Any, devices: Sequence[OneDevice] = (), *, logical_ranks: int = 0, round_terms: bool = False
) -> Group:
    """As `world`, for a communicator of mpi4py. ferry talks on a duplicate of it, and leaves finalizing to mpi4py."""
    return _core.world(communicator.py2f(), devices, logical_ranks, round_terms)


def broadcast(input: Tensor, to: Group | Sequence[OneDevice], root: int = 0) -> list[Tensor]:
    """A copy on each rank of a group, or on each device of a list. Its backward is `reduce_add`."""
    if isinstance(to, Group):
        return table.broadcast(input, to, root)
    return _core.broadcast_to_devices(input, [_core.device(each) for each in to])


def scatter(input: Tensor, to: Group | Sequence[OneDevice], dim: int = 0, root: int = 0) -> list[Tensor]:
    """A piece along `dim` for each rank or device. The first pieces take the remainder."""
    if isinstance(to, Group):
        return table.scatter(input, to, dim, root)
    return _core.scatter_to_devices(input, [_core.device(each) for each in to], dim)


def gather(pieces: Sequence[Tensor], to: Group | OneDevice, dim: int = 0, root: int = 0) -> Tensor:
    """The pieces joined along `dim`, on a group's `root` or on a device."""
    if isinstance(to, Group):
        return table.gather(pieces, to, dim, root)
    return _core.gather_on_device(pieces, _core.device(to), dim)


def reduce_add(parts: Sequence[Tensor], to: Group | OneDevice, root: int = 0) -> Tensor:
    """The sum of the parts, on a group's `root` or on a device."""
    if isinstance(to, Group):
        return table.reduce_add(parts, to, root)
    return _core.reduce_add_on_device(parts, _core.device(to))
