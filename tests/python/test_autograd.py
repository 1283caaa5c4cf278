"""Modes, hooks, custom functions, checks and transforms."""

import threading

import pytest

import ferry
from ferry import nn
from ferry.autograd import Function, GradcheckError, grad, gradcheck, gradgradcheck
from ferry.utils.checkpoint import checkpoint


def leaf(*shape, device="cpu"):
    return ferry.randn(shape, dtype=ferry.float64, device=device, requires_grad=True)


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, scale, x, weight):
        y = (scale * x).exp() * weight
        ctx.save_for_backward(y, weight)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, gradient):
        y, weight = ctx.saved_tensors
        return None, gradient * y * ctx.scale, gradient * y / weight if ctx.needs_input_grad[2] else None


class WrongSquare(Function):
    @staticmethod
    def forward(x):
        return x * x, x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0]


def test_a_function_has_derivatives_of_any_order(device):
    assert gradgradcheck(ScaledExp.apply, (0.5, leaf(3, device=device), leaf(3, device=device)))


def test_gradcheck_finds_a_wrong_backward():
    assert [output.requires_grad for output in WrongSquare.apply(leaf(2))] == [True, False]
    with pytest.raises(GradcheckError, match="input 0"):
        gradcheck(WrongSquare.apply, leaf(2))
    assert not gradcheck(WrongSquare.apply, leaf(2), raise_exception=False)


def test_a_backward_that_returns_too_little_is_refused():
    class Forgetful(ScaledExp):
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(ferry.Error, match="Forgetful: .* 3 arguments"):
        Forgetful.apply(1, leaf(), leaf()).backward()


def test_what_a_function_saves_is_checked():
    class Saves(Function):
        forward = staticmethod(lambda ctx, x, others: ctx.save_for_backward(*others) or x * others[0])
        backward = staticmethod(lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None))

    with pytest.raises(TypeError, match="only tensors"):
        Saves.apply(leaf(), [0])
    factor = ferry.ones(())
    y = Saves.apply(leaf(), [factor])
    factor *= 5
    with pytest.raises(ferry.Error, match="Saves: .* written"):
        y.backward()


def test_hooks_see_and_replace_gradients():
    x, seen = leaf(2), []
    doubling = x.register_hook(lambda gradient: 2 * gradient)
    x.register_hook(seen.append)
    x.sum().backward()
    doubling.remove()
    x.sum().backward()
    assert ([gradient.tolist() for gradient in seen], x.grad.tolist()) == ([[2, 2], [1, 1]], [3, 3])
    x.grad = None
    assert x.grad is None and (x * 2).grad is None


def test_an_exception_crosses_the_library_as_it_is():
    x = leaf(2)
    hook = x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()
    hook.remove()
    assert grad(x.sum(), x)[0].tolist() == [1, 1] and ferry.is_grad_enabled()


def test_modes_nest_and_belong_to_a_thread():
    quiet, elsewhere = ferry.no_grad(), []
    with quiet, quiet:
        thread = threading.Thread(target=lambda: elsewhere.append(ferry.is_grad_enabled()))
        thread.start()
        thread.join()
        assert not (leaf() * 2).requires_grad and ferry.enable_grad()(ferry.is_grad_enabled)()
    with ferry.set_grad_enabled(False):
        assert not ferry.is_grad_enabled()
    assert elsewhere == [True] and ferry.is_grad_enabled()
    with ferry.detect_anomaly(), pytest.raises(ferry.Error, match="NaN"):
        ferry.tensor(-1.0).sqrt()


def test_a_decorated_generator_has_the_mode_only_while_it_runs():
    @ferry.no_grad()
    def modes():
        for _ in range(2):
            yield ferry.is_grad_enabled()

    assert [(inside, ferry.is_grad_enabled()) for inside in modes()] == [(False, True)] * 2


def test_autocast(device):
    layer, x = nn.Linear(8, 8, device=device), ferry.ones(2, 8, device=device)
    with ferry.autocast(device, dtype=ferry.bfloat16):
        y = layer(x)
        with ferry.autocast(device, enabled=False):
            assert layer(x).dtype == ferry.float32
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype, ferry.autocast_dtype()) == (ferry.bfloat16, ferry.float32, None)


def test_fp8_and_tf32():
    x = ferry.tensor([0.3, 100]).to(ferry.float8_e4m3fn)
    assert (x.tolist(), x.element_size(), str(ferry.float8_e5m2)) == ([0.3125, 96], 1, "ferry.float8_e5m2")
    with ferry.allow_tf32():
        assert ferry.is_tf32_allowed()
    assert not ferry.is_tf32_allowed()
    with pytest.raises(ferry.Error, match="fp8|FP8"), ferry.autocast(ferry.float16, fp8=True):
        pass


def test_a_write_in_place_keeps_the_gradient_right():
    assert gradcheck(lambda x: (x * 1).pow_(2).sigmoid_(), leaf(3))


def test_transforms_take_nested_arguments():
    x, runs = leaf(3, 2), []

    def f(batch, power=2):
        runs.append(1)
        return {"y": (batch["x"].sin() ** power).sum()}

    (wanted,) = grad(f({"x": x})["y"], x)
    assert ferry.allclose(ferry.vmap(f)({"x": x}, power=1)["y"], x.sin().sum(1))
    assert ferry.allclose(ferry.jvp(f, [{"x": x}], [{"x": ferry.ones_like(x)}])[1]["y"], wanted.sum())
    runs.clear()
    assert ferry.allclose(grad(checkpoint(f, {"x": x}, power=2)["y"], x)[0], wanted) and len(runs) == 2


def test_vmap_gives_each_samples_gradients():
    weight, xs = leaf(2), ferry.randn(3, 2, dtype=ferry.float64)
    (each,) = ferry.func.vmap(lambda x: grad(weight @ x, weight))(xs)
    assert each.equal(xs)
