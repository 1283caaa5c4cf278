"""Layers without parameters: each is a function, with the arguments that follow its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from .._core import Tensor
from . import functional as F
from .module import Module


class _Function(Module):
    """The function's options are attributes, with its defaults, and a program may change them between calls."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[tuple[str, ...]]  # those that follow the inputs

    def __init__(self, *args: Any, **options: Any) -> None:
        names = self._options
        if len(args) > len(names) or not options.keys() <= set(names):
            raise TypeError(f"{type(self).__name__} takes only these arguments: {', '.join(names)}")
        for name, value in (*zip(names, args, strict=False), *options.items()):
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._options and isinstance(value, Tensor):  # such as a loss's weights, which must move with it
            self._buffers[name] = True
        super().__setattr__(name, value)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        # `inplace` is there to save memory, which a write after the op would not.
        options = {name: getattr(self, name) for name in self._options if name != "inplace"}
        return type(self)._function(*inputs, **named, **options)


def _layer(name: str, function: Callable[..., Any], inputs: int = 1) -> type[_Function]:
    names = function.__code__.co_varnames[inputs : function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    members = {"_function": function, "_options": names, "__module__": __name__, "__doc__": function.__doc__}
    return type(name, (_Function,), members | defaults)


ReLU = _layer("ReLU", F.relu)
ReLU6 = _layer("ReLU6", F.relu6)
LeakyReLU = _layer("LeakyReLU", F.leaky_relu)
GELU = _layer("GELU", F.gelu)
SiLU = _layer("SiLU", F.silu)
Mish = _layer("Mish", F.mish)
ELU = _layer("ELU", F.elu)
CELU = _layer("CELU", F.celu)
SELU = _layer("SELU", F.selu)
GLU = _layer("GLU", F.glu)
Tanh = _layer("Tanh", F.tanh)
Sigmoid = _layer("Sigmoid", F.sigmoid)
LogSigmoid = _layer("LogSigmoid", F.logsigmoid)
Softplus = _layer("Softplus", F.softplus)
Softsign = _layer("Softsign", F.softsign)
Softmax = _layer("Softmax", F.softmax)
Softmin = _layer("Softmin", F.softmin)
LogSoftmax = _layer("LogSoftmax", F.log_softmax)
Hardtanh = _layer("Hardtanh", F.hardtanh)
Hardsigmoid = _layer("Hardsigmoid", F.hardsigmoid)
Hardswish = _layer("Hardswish", F.hardswish)
Hardshrink = _layer("Hardshrink", F.hardshrink)
Softshrink = _layer("Softshrink", F.softshrink)
Tanhshrink = _layer("Tanhshrink", F.tanhshrink)
Threshold = _layer("Threshold", F.threshold)

MaxPool1d = _layer("MaxPool1d", F.max_pool1d)
MaxPool2d = _layer("MaxPool2d", F.max_pool2d)
MaxPool3d = _layer("MaxPool3d", F.max_pool3d)
AvgPool1d = _layer("AvgPool1d", F.avg_pool1d)
AvgPool2d = _layer("AvgPool2d", F.avg_pool2d)
AvgPool3d = _layer("AvgPool3d", F.avg_pool3d)
AdaptiveMaxPool1d = _layer("AdaptiveMaxPool1d", F.adaptive_max_pool1d)
AdaptiveMaxPool2d = _layer("AdaptiveMaxPool2d", F.adaptive_max_pool2d)
AdaptiveMaxPool3d = _layer("AdaptiveMaxPool3d", F.adaptive_max_pool3d)
AdaptiveAvgPool1d = _layer("AdaptiveAvgPool1d", F.adaptive_avg_pool1d)
AdaptiveAvgPool2d = _layer("AdaptiveAvgPool2d", F.adaptive_avg_pool2d)
AdaptiveAvgPool3d = _layer("AdaptiveAvgPool3d", F.adaptive_avg_pool3d)
Upsample = _layer("Upsample", F.interpolate)
PixelShuffle = _layer("PixelShuffle", F.pixel_shuffle)
PixelUnshuffle = _layer("PixelUnshuffle", F.pixel_unshuffle)
Unflatten = _layer("Unflatten", F.unflatten)

MSELoss = _layer("MSELoss", F.mse_loss, inputs=2)
L1Loss = _layer("L1Loss", F.l1_loss, inputs=2)
HuberLoss = _layer("HuberLoss", F.huber_loss, inputs=2)
SmoothL1Loss = _layer("SmoothL1Loss", F.smooth_l1_loss, inputs=2)
KLDivLoss = _layer("KLDivLoss", F.kl_div, inputs=2)
BCELoss = _layer("BCELoss", F.binary_cross_entropy, inputs=2)
BCEWithLogitsLoss = _layer("BCEWithLogitsLoss", F.binary_cross_entropy_with_logits, inputs=2)
NLLLoss = _layer("NLLLoss", F.nll_loss, inputs=2)
CrossEntropyLoss = _layer("CrossEntropyLoss", F.cross_entropy, inputs=2)
CTCLoss = _layer("CTCLoss", F.ctc_loss, inputs=4)
CosineSimilarity = _layer("CosineSimilarity", F.cosine_similarity, inputs=2)


class Identity(Module):
    """Gives its input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Joins a range of dims, by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return F.flatten(input, self.start_dim, self.end_dim)


class ZeroPad2d(Module):
    """Pads the last two dims: all sides alike, or by (left, right, top, bottom)."""

    _mode: ClassVar[str] = "constant"

    def __init__(self, padding: int | Sequence[int]) -> None:
        self.padding = (padding,) * 4 if isinstance(padding, int) else tuple(padding)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)


class ReflectionPad2d(ZeroPad2d):
    """Pads with the mirror image of the border."""

    _mode = "reflect"


class ReplicationPad2d(ZeroPad2d):
    """Pads with copies of the edge."""

    _mode = "replicate"


class Dropout(Module):
    """While training, zeroes each element with probability `p`, and scales the others by 1 / (1 - p)."""

    _function: ClassVar[Callable[..., Tensor]] = F.dropout

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.training)


class Dropout1d(Dropout):
    """Drops whole channels of [batch, channels, length]."""

    _function = F.dropout1d


class Dropout2d(Dropout):
    """Drops whole channels of [batch, channels, height, width]."""

    _function = F.dropout2d


class Dropout3d(Dropout):
    """Drops whole channels of [batch, channels, depth, height, width]."""

    _function = F.dropout3d
