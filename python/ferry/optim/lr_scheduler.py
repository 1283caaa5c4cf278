"""Learning-rate schedules. With `warmup_steps`, the rate first climbs to the initial one in that many equal steps."""

import weakref
from collections.abc import Callable, Mapping

from .. import _core
from .._core import Tensor
from .optimizer import Optimizer


class LRScheduler:
    """Sets the rate of every group: for step 0 when it is made, and for the next at each `step()`."""

    def __init__(self, optimizer: Optimizer, native: _core.LRScheduler) -> None:
        self.optimizer, self._native = optimizer, native
        self._kept = optimizer._native  # which `native` refers to

    def step(self) -> None:
        self._native.step()

    @property
    def last_epoch(self) -> int:
        return self._native.step_count()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Tensor]:
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        self._native.load_state_dict(state_dict)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(step)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self._factor = lambda step: float(lr_lambda(step))  # the collector would not see a reference from C++
        super().__init__(optimizer, _core.LRScheduler.by_lambda(optimizer._native, weakref.proxy(self._factor)))


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, *, warmup_steps: int = 0) -> None:
        super().__init__(optimizer, _core.LRScheduler.by_steps(optimizer._native, step_size, gamma, warmup_steps))


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the initial rate down to `eta_min` in `T_max` steps. It stays there."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0, *, warmup_steps: int = 0) -> None:
        super().__init__(optimizer, _core.LRScheduler.by_cosine(optimizer._native, T_max, eta_min, warmup_steps))


class LinearLR(LRScheduler):
    """A straight line between two multiples of the initial rate. It stays at the second."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1,
        total_iters: int = 5,
        *,
        warmup_steps: int = 0,
    ) -> None:
        native = _core.LRScheduler.by_line(optimizer._native, start_factor, end_factor, total_iters, warmup_steps)
        super().__init__(optimizer, native)
