"""Gradients: of several outputs, of the user's own functions, and their check."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _core, _nested
from ._core import Error, Tensor, tape_to_dot, tape_to_text
from ._scopes import detect_anomaly
from ._table.functions import backward, grad

__all__ = [
    "Context", "Function", "GradcheckError", "backward", "detect_anomaly", "grad", "gradcheck", "gradgradcheck",
    "tape_to_dot", "tape_to_text",
]  # fmt: skip


class Context:
    """What a `Function` passes from its forward to its backward. It takes any other attribute too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        if not all(isinstance(each, Tensor | None) for each in tensors):
            raise TypeError("save_for_backward: it takes only tensors and None; set the rest as attributes")
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant = outputs


class _Call:
    """One call of a `Function`. The tape keeps it, so it must not keep the outputs, which keep the tape."""

    def __init__(self, function: type["Function"], args: Sequence[Any]) -> None:
        self.function = function
        self.places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        self.context = Context(tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args))

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        function, context, args = self.function, self.context, list(self.others)
        for place, tensor in zip(self.places, inputs, strict=True):
            args[place] = tensor
        if function.setup_context is Function.setup_context:
            result = function.forward(context, *args)
        else:
            result = function.forward(*args)
            function.setup_context(context, tuple(args), result)
        self.gives_tuple = isinstance(result, tuple)
        outputs = list(result) if self.gives_tuple else [result]
        if not all(isinstance(output, Tensor) for output in outputs):
            raise TypeError(f"{function.__name__}: its forward must return a tensor, or a tuple of tensors")

        # The tape saves the inputs and the outputs, and gives them back with their history. So note only their places.
        on_tape = {id(tensor): i for i, tensor in reversed(list(enumerate([*inputs, *outputs])))}
        self.saved = [on_tape.get(id(tensor), tensor) for tensor in context.saved_tensors]
        self.versions = [(each, each._version) for each in self.saved if isinstance(each, Tensor)]
        self.constant = [any(output is marked for marked in context._constant) for output in outputs]
        context.saved_tensors = context._constant = ()
        return outputs

    def backward(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]
    ) -> list[Tensor]:
        if any(tensor._version != version for tensor, version in self.versions):
            raise Error(f"{self.function.__name__}: a saved tensor has been written since; save a clone()")
        on_tape = [*inputs, *outputs]
        self.context.saved_tensors = tuple(on_tape[each] if isinstance(each, int) else each for each in self.saved)
        try:
            result = self.function.backward(self.context, *grad_outputs)
        finally:
            self.context.saved_tensors = ()
        gradients = result if isinstance(result, tuple) else (result,)
        if len(gradients) < len(self.others) or not all(isinstance(each, Tensor | None) for each in gradients):
            raise Error(
                f"{self.function.__name__}: its backward must return a tensor or None for each of the "
                f"{len(self.others)} arguments of its forward"
            )
        return [gradients[place] for place in self.places]


class Function:
    """A function with a derivative of your own. Define static `forward` and `backward`, and call `apply`.

    A backward that is written with ordinary ops can be differentiated again.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """If a subclass defines it, `forward` takes no context."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        call = _Call(cls, args)
        outputs = _core.apply_function(cls.__name__, call.forward, call.backward, [args[i] for i in call.places])
        outputs = [each.detach() if constant else each for each, constant in zip(outputs, call.constant, strict=True)]
        return tuple(outputs) if call.gives_tuple else outputs[0]


class GradcheckError(Error):
    """A derivative on which the tape and a finite difference disagree."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    order: int = 1,
    group: _core.Group | None = None,
) -> bool:
    """Compares the derivatives of `func(*inputs)` with central differences, on any devices. Inputs must be float64.

    With a `group`, each of its processes calls this with inputs of its own.
    """
    flat, tensors = _nested.flatten_call(func, [inputs] if isinstance(inputs, Tensor) else inputs)
    problem = _core.gradcheck(flat, tensors, group, order, eps, atol, rtol)
    if problem is not None and raise_exception:
        raise GradcheckError(problem)
    return problem is None


def gradgradcheck(func: Callable[..., Any], inputs: Tensor | Sequence[Any], **options: Any) -> bool:
    """As `gradcheck`, for the gradients' own gradients too."""
    return gradcheck(func, inputs, order=2, **options)
