"""Modules whose forward is the library's, and reads the library's own handles of their tensors."""

from collections.abc import Callable
from typing import Any, ClassVar

from .. import _core
from .module import Module, RemovableHook
from .parameter import Parameter


class _Borrowed(Module):
    """Shows members of a C++ module. They can be written and moved, but a replacement would go unseen."""

    _borrowed: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._borrowed and value is not vars(self)[name]:
            raise _core.Error(f"{type(self).__name__}: `{name}` cannot be replaced; write it with copy_ under no_grad")
        super().__setattr__(name, value)

    def _show(self, path: list[str], tensor: _core.Tensor) -> None:
        name, *rest = path
        if rest:
            vars(self).setdefault(name, Part())._show(rest, tensor)
        else:
            vars(self)[name] = tensor
            if not isinstance(tensor, Parameter):
                self._buffers[name] = True
        self._borrowed |= {name}


class Part(_Borrowed):
    """A level in the names of a C++ module's tensors. It cannot be called alone."""

    def __getitem__(self, index: int) -> Module:
        numbered = sorted(self._modules.items(), key=lambda entry: int(entry[0]))
        return numbered[index][1]

    def register_forward_hook(self, hook: Callable[..., Any]) -> RemovableHook:
        """It only warns, since programs hook all of `modules()`."""
        import warnings

        warnings.warn("this hook will never run: the library runs the whole module, and calls no part", stacklevel=2)
        return RemovableHook({}, hook)

    register_forward_pre_hook = register_forward_hook


class Native(_Borrowed):
    def _attach(self, native: _core.Module) -> None:
        for name in self._borrowed:
            del vars(self)[name]
        self._native, self._borrowed = native, frozenset()
        for name, tensor in native.members(Parameter).items():
            self._show(name.split("."), tensor)
        self.train(native.training)


class NativeLayer(Native):
    """One that is made again from its arguments when it is copied."""

    _fixed: ClassVar[tuple[str, ...]]  # the arguments that the library reads only when it makes the layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed and vars(self).get(name, value) != value:
            raise _core.Error(
                f"{type(self).__name__}: `{name}` cannot change; make a layer with {name}={value!r}, "
                "and load this one's state dict into it"
            )
        super().__setattr__(name, value)

    def _make(self) -> _core.Module:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        copied = dict(self._tensors(parameters=True, buffers=True))
        values, generator = self.state_dict(), _core.get_rng_state()
        self._attach(self._make())
        _core.set_rng_state(generator)
        self.train(state["_native"])
        self.to(next((tensor for tensor in copied.values() if tensor.is_floating_point()), None))
        self.load_state_dict(values)
        for name, parameter in self.named_parameters():
            parameter.requires_grad = copied[name].requires_grad
