"""The same source runs on ferry and on PyTorch, in one process, and gives the same values."""

import numpy as np
import pytest

import ferry

# `t` is the engine, `F` its functional, `x` is [3, 4] and `image` is [2, 2, 6, 6].
EXPRESSIONS = """
t.zeros(2, 3) + t.ones((2, 3)) + t.full((2, 3), fill_value=2.0) + t.zeros(size=(3,))
t.arange(5), t.arange(1, 2, 0.25), t.linspace(0, 1, steps=3), t.eye(2, 3), t.randint(1, (2,)), t.randint(4, 5, (2,))
x.view(-1, 2), x.reshape((4, 3)), x.permute(1, 0), x.T, x.mT, x.repeat(2, 1), x[:1].expand(2, -1), x.flip(0)
x.max(), x.max(1), x.min(0, keepdim=True).indices, t.max(x, -x), x.amax((0, 1)), x.argmax(dim=1)
x.std(), x.var(1, False), x.var(dim=0, correction=2, keepdim=True), x.median(), x.median(1).values, x.norm()
x.sort(descending=True), x.topk(2).indices, x.cumsum(1), x.softmax(-1), x.sum(1, dtype=t.float64)
x.split(3, 1), x.split([1, 2]), x.chunk(2, 1), t.cat([x, x], dim=1), t.stack((x, x)), x.unbind()
t.where(x > 0, x, 0.0), x.where(x > 0, -x), t.where(x > 0), (x > 0).nonzero(), x.masked_fill(x > 0, float("-inf"))
x.round().unique(), x.round().unique(return_counts=True), t.meshgrid(x[0], x[1], indexing="xy")
t.einsum("ij,kj->ik", x, x), t.tensordot(x, x, ([1], [1])), x.mm(x.t()), x.clamp(min=0), x.clamp_max(0)
x.long(), x.double(), x.to(t.int32), x.new_zeros(2), x.int().new_tensor([1.5]), x.clone().addcmul_(x, x, value=2)
t.div(x, 0.3, rounding_mode="floor"), t.add(x, x, alpha=3), x.clone().scatter_(1, x.argsort(), x)
F.pad(x, (1, 2), "reflect"), F.pad(x, (1, 0), value=2.0), F.interpolate(image, scale_factor=(2, 2), mode="bicubic")
F.conv2d(image, image[:, :, :3, :3], padding="same"), F.conv_transpose2d(image, image[:, :1, :2, :2], None, 2, 0, 1, 2)
F.max_pool2d(image, 2, return_indices=True), F.layer_norm(x, normalized_shape=(4,)), F.gelu(x, approximate="tanh")
F.scaled_dot_product_attention(image, image, image, attn_mask=image > -1), F.one_hot(x.argmax(1), 4)
F.cross_entropy(input=x, target=x.argmin(1), label_smoothing=0.1, reduction="none")
t.Tensor([1, 2]), t.Tensor(2, 3).zero_(), t.Tensor(), t.LongTensor(2).zero_(), t.full((2,), 1), t.full((), True)
x.sum(axis=1), x.mean(1, keepdims=True), x.max(axis=0), x.std(axis=1), t.var_mean(x, 1), x.norm(p="fro") * t.pi
t.hstack([x, x]), t.hstack([x[0], x.sum()]), t.vstack([x[0], x]), t.concatenate([x, x], axis=1), t.t(x), x.mv(x[0])
x.swapaxes(0, 1), x[0].broadcast_to((2, 4)), t.logspace(0, 1, 3), x.view(t.tensor(2), -1), x.reshape(shape=(4, 3))
t.linalg.norm(x), t.linalg.norm(x, 1, dim=1), t.linalg.vector_norm(x, t.inf), x.scatter(1, x.argsort(), value=1)
x.clone().round_().clamp_min_(0).fill_diagonal_(5).triu_(), (y := x.clone(), F.leaky_relu(y, 0.2, True))
[t.tensor(getattr(t.finfo(d), n), dtype=t.double) for d in (t.half, t.double) for n in ("eps", "min", "tiny")]
[t.tensor([t.finfo(d).max, t.finfo(d).eps]) for d in (t.float, t.bfloat16, t.float8_e4m3fn, t.float8_e5m2)]
[t.tensor([t.iinfo(d).min, t.iinfo(d).max]) for d in (t.uint8, t.long)], t.tensor(nn.init.calculate_gain("leaky_relu"))
nn.ZeroPad2d((1, 0, 2, 0))(image), nn.ReplicationPad2d(1)(image), nn.utils.rnn.pad_sequence([x, x[:1]], False, -1)
F.adaptive_max_pool2d(image, 2, return_indices=True), F.adaptive_max_pool1d(x, 2), nn.AdaptiveMaxPool2d(4, True)(image)
x.clone().masked_scatter_(x > 0, -x), x.clone().scatter_reduce_(1, x.argsort(), x, "amax"), x.clone().cumsum_(1)
x.clone().addmm_(x, t.eye(4), alpha=2), x.clone().sin_().erfinv_().cos_().log1p_(), x.clone().div_(2)
F.interpolate(image, scale_factor=(1, 2)), F.interpolate(image, scale_factor=[1.5, 0.5], mode="bilinear")
x.clone().div_(0.3, rounding_mode="trunc"), t.arange(5).div_(2, rounding_mode="floor")
t.tensor([(c := nn.Conv2d(1, 1, 3, 2)).stride, c.padding, c.dilation, nn.ConvTranspose2d(1, 1, 3, 2, 1, 1).padding])
""".strip().splitlines()

# A layer, and what it is called with.
LAYERS = """
Linear(4, 2, bias=False); x
Embedding(4, 3, padding_idx=1); x.argsort()
EmbeddingBag(4, 3, mode="sum"); x.argsort()
Conv1d(3, 2, 2, 2); x
Conv2d(2, 4, (3, 1), padding=1, groups=2, padding_mode="circular"); image
Conv3d(1, 2, 2); image[None, :1]
ConvTranspose2d(2, 2, 3, 2, 1, 1, 2, True, 2); image
BatchNorm1d(4, momentum=None); x
BatchNorm2d(2); image
InstanceNorm2d(2, affine=True, track_running_stats=True); image
LayerNorm(4, bias=False); x
RMSNorm((6, 6)); image
GroupNorm(1, 2); image
PReLU(2); image
LSTM(6, 3, 2, batch_first=True, bidirectional=True); image[0]
GRU(4, 3); x, x[:1, :3]
MultiheadAttention(6, 2); image[0], image[1], image[1], None, False
Sequential(nn.Flatten(), nn.Linear(72, 4), nn.ReLU(True), nn.Unflatten(1, (2, 2)), nn.Softmax(dim=1)); image
Sequential(nn.MaxPool2d(2, 1), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.LeakyReLU(0.3, inplace=True)); image
CrossEntropyLoss(weight=x[0].abs(), reduction="sum"); x, x.argmin(1)
""".strip().splitlines()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def names_for(engine):
    random = np.random.default_rng(0)
    x, image = (engine.tensor(random.normal(size=shape).astype(np.float32)) for shape in [(3, 4), (2, 2, 6, 6)])
    return {"t": engine, "nn": engine.nn, "F": engine.nn.functional, "x": x, "image": image}


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, (tuple, list)):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif theirs is None:
        assert ours is None
    else:
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_call_forms(torch, source):
    assert_same(eval(source, names_for(ferry)), eval(source, names_for(torch)))


@pytest.mark.parametrize("source", LAYERS)
def test_layers(torch, source):
    layer, arguments = source.split("; ")
    ours, theirs = (eval(f"nn.{layer}, ({arguments},)", names_for(engine)) for engine in (ferry, torch))
    ours[0].load_state_dict({name: ferry.from_dlpack(value) for name, value in theirs[0].state_dict().items()})
    for training in (True, False):
        assert_same(*(module.train(training)(*inputs) for module, inputs in (ours, theirs)))
    assert_same(ours[0].state_dict(), theirs[0].state_dict())
    assert list(dict(ours[0].named_parameters())) == list(dict(theirs[0].named_parameters()))


@pytest.mark.parametrize(
    ("layer", "option", "value", "arguments"),
    [
        ("CrossEntropyLoss()", "reduction", "'none'", "x, x.argmin(1)"),
        ("CrossEntropyLoss()", "weight", "x[0].abs()", "x, x.argmin(1)"),
        ("LeakyReLU()", "negative_slope", "0.5", "x,"),
        ("Upsample(scale_factor=2)", "mode", "'bilinear'", "image,"),
        ("MaxPool2d(2)", "ceil_mode", "True", "image[..., 1:],"),
    ],
)
def test_an_option_that_was_left_out_can_be_read_and_set(torch, layer, option, value, arguments):
    def run(engine):
        module, new, inputs = eval(f"nn.{layer}, {value}, ({arguments})", names_for(engine))
        default = getattr(module, option)
        setattr(module, option, new)
        return default, (module(*inputs), module.state_dict())

    ours, theirs = run(ferry), run(torch)
    assert ours[0] == theirs[0]
    assert_same(ours[1], theirs[1])


@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [
        ("SGD(groups, 0.1, momentum=0.9, weight_decay=0.1)", "StepLR(optimizer, 2, 0.5)"),
        ("Adam(groups, betas=(0.5, 0.9))", "CosineAnnealingLR(optimizer, T_max=5)"),
        ("AdamW(groups, lr=0.1)", "LambdaLR(optimizer, lambda step: 0.7**step)"),
        ("RMSprop(groups)", "LinearLR(optimizer)"),
    ],
)
def test_training(torch, optimizer, schedule):
    def train(engine):
        x = names_for(engine)["x"]
        a, b = engine.nn.Parameter(x.clone()), engine.nn.Parameter(x[0].clone())
        groups = [{"params": [a], "weight_decay": 0.3}, {"params": b, "lr": 0.05}]
        made = eval(optimizer, {**vars(engine.optim), "groups": groups})
        rates = eval(schedule, {**vars(engine.optim.lr_scheduler), "optimizer": made})
        for _ in range(4):
            made.zero_grad()
            (a @ b).square().sum().backward()
            engine.nn.utils.clip_grad_norm_((a, b), 5)
            made.step()
            rates.step()
        return a, b, engine.tensor([group["lr"] for group in made.param_groups])

    assert_same(train(ferry), train(torch))
