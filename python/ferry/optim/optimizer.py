"""What the optimizers share. Their classes are written from the table."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

from .. import _core
from .._core import Error, Tensor
from .._methods import fill_gradients_with_zeros

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class ParamGroup(MutableMapping[str, Any]):
    """An entry of `param_groups`. Of the optimizer's options, only "lr" can be changed."""

    def __init__(self, native: _core.Optimizer, number: int, entries: dict[str, Any], fixed: set[str]) -> None:
        self._native, self._number, self._entries, self._fixed = native, number, entries, fixed

    def __getitem__(self, key: str) -> Any:
        return self._native.lr(self._number) if key == "lr" else self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._native.set_lr(value, self._number)
        elif key in self._fixed:
            raise Error(f'param_groups: "{key}" cannot be changed; make a new optimizer, and load the state into it')
        else:
            self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        raise Error(f'param_groups: "{key}" cannot be deleted')

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))


class Optimizer:
    """`params` are tensors, or groups of them: dicts of "params" and of an "lr" or a "weight_decay" of their own."""

    def __init__(self, row: Callable[..., _core.Optimizer], params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: `params` is one tensor; pass a list of them")
        listed: list[Any] = list(params)
        first, *others = listed if listed and isinstance(listed[0], Mapping) else [{"params": listed}]
        self.defaults = defaults
        self.param_groups: list[ParamGroup] = []
        entries = self._entries_of(first)
        self._native = row(entries["params"], *(entries[name] for name in defaults))
        self._keep(entries)
        for group in others:
            self.add_param_group(group)

    def _entries_of(self, group: Mapping[str, Any]) -> dict[str, Any]:
        for name in self.defaults.keys() & group.keys() - {"lr", "weight_decay"}:
            if group[name] != self.defaults[name]:
                raise Error(f'{type(self).__name__}: a group has its own "{name}"; give it an optimizer of its own')
        params = group["params"]
        return {**self.defaults, **group, "params": [params] if isinstance(params, Tensor) else list(params)}

    def _keep(self, entries: dict[str, Any]) -> None:
        self.param_groups.append(ParamGroup(self._native, len(self.param_groups), entries, {"params", *self.defaults}))

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        entries = self._entries_of(param_group)
        self._native.add_param_group(entries["params"], entries["lr"], entries["weight_decay"])
        self._keep(entries)

    def step(self) -> None:
        """Updates the parameters that have a gradient."""
        self._native.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Frees the gradients, or else fills them with zeros."""
        if set_to_none:
            self._native.zero_grad()
        else:
            fill_gradients_with_zeros(parameter for group in self.param_groups for parameter in group["params"])

    def state_dict(self) -> dict[str, Tensor]:
        """Flat, with keys such as "state.0.exp_avg", so that `save_safetensors` takes it."""
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        self._native.load_state_dict(state_dict)
