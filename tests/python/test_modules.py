"""Modules, optimizers, loaders and checkpoints. test_pytorch.py has their values."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import ferry
from ferry import comm, data, nn, optim


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.register_buffer("scale", ferry.ones(()))
        self.register_buffer("cache", ferry.zeros(()), persistent=False)
        self.plain = ferry.zeros(())

    def forward(self, ids):
        return self.head(self.body(self.table(ids))) * self.scale + self.cache


def test_members_keep_their_identity_through_moves():
    net = Net()
    weight = net.head.weight
    assert next(net.parameters()) is weight and len(list(net.parameters())) == 4
    assert {"table.weight", "head.weight", "scale", "body.0.running_mean"} < net.state_dict().keys()
    assert not {"cache", "plain"} & net.state_dict().keys()
    net.to("cpu:1", ferry.float64)
    for member in (weight, net.cache, net.body[0].running_var, net(ferry.arange(3, device="cpu:1"))):
        assert (member.device, member.dtype) == (ferry.device("cpu:1"), ferry.float64)
    assert net.plain.dtype == ferry.float32 and "(0): BatchNorm1d(weight=[4], bias=[4])" in repr(net)


def test_a_part_may_refer_to_the_module_that_holds_it():
    class Part(nn.Linear):
        def train(self, mode=True):
            return super().train(mode)

    whole, applied = nn.Sequential(Part(1, 1), nn.ReLU()), []
    whole[0].owner, whole[0].itself = whole, whole[0]
    assert list(whole.state_dict()) == ["0.weight", "0.bias"] and len(list(whole.modules())) == 3
    assert whole.eval().double().apply(applied.append) is whole and applied == [*whole, whole]
    assert not whole[0].training and whole[0].weight.dtype == ferry.float64 and "(owner): ..." in repr(whole)
    twin = copy.deepcopy(whole)
    assert twin.get_submodule("0.owner") is twin
    assert list(nn.DataParallel(twin, comm.Group(["cpu:0"])).state_dict()) == ["0.weight", "0.bias"]


def test_a_load_that_does_not_fit_changes_nothing():
    net, state = Net(), Net().state_dict()
    before = comm.fingerprint(net.state_dict())
    state["extra"] = state.pop("scale")
    with pytest.raises(ferry.Error, match="(?s)scale.*extra"):
        net.load_state_dict(state)
    assert comm.fingerprint(net.state_dict()) == before
    assert net.load_state_dict(state, strict=False) == (["scale"], ["extra"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_its_own_tensors_and_the_same_ties(duplicate):
    net, ids = Net().double(), ferry.arange(5)
    net(ids)
    net.body[0].bias.requires_grad = False
    twin = duplicate(net.eval())
    wanted = net(ids)
    for tensor in net.state_dict().values():
        tensor.zero_()
    assert twin(ids).equal(wanted) and twin.head.weight is twin.table.weight and not twin.body[0].bias.requires_grad
    twin.train()(ids)
    assert (twin.body[0].num_batches_tracked.item(), net.training) == (2, False)


class Counting(optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(count=self.state[parameter].get("count", 0) + 1, last=parameter.detach())


def test_an_optimizer_of_ones_own_is_part_of_a_checkpoint(tmp_path):
    weight = nn.Parameter(ferry.ones(2))
    first, second = Counting([weight], {"lr": 0.5}), Counting([weight], {"lr": 0.1})
    first.step()
    ferry.save_checkpoint(tmp_path / "run", {"optimizer": first})
    ferry.load_checkpoint(tmp_path / "run", {"optimizer": second})
    state = second.state[weight]
    assert (second.param_groups[0]["lr"], state["count"], state["last"].tolist()) == (0.5, 1, [1, 1])
    with pytest.raises(ferry.Error, match="state.1.last"):
        second.load_state_dict({"state.1.last": weight})


def test_what_would_go_unseen_is_refused():
    attention = nn.MultiheadAttention(4, 2)
    with pytest.raises(ferry.Error, match="`weight` cannot be replaced"):
        attention.out_proj.weight = nn.Parameter(ferry.ones(4, 4))
    with pytest.raises(ferry.Error, match="momentum"):
        optim.SGD([{"params": attention.parameters(), "momentum": 0.5}])
    with pytest.raises(ferry.Error, match="eps"):
        optim.Adam(attention.parameters()).param_groups[0]["eps"] = 1
    with pytest.raises(TypeError, match="negative_slope"):
        nn.LeakyReLU(slope=1)
    with pytest.raises(ferry.Error, match="must then give a whole size"):
        nn.Upsample(scale_factor=(1.5, 2))(ferry.ones(1, 1, 3, 3))
    net = Net()
    with pytest.raises(TypeError, match="`bias` is a parameter"):
        net.head.bias = net.head.bias * 2
    with pytest.raises(TypeError):
        net._modules["head"] = nn.Identity()
    with pytest.raises(ferry.Error, match="cannot skip the step of Counting"):
        ferry.GradScaler().step(Counting(net.parameters(), {}))


@pytest.mark.parametrize(
    ("layer", "option", "value"),
    [
        (lambda: nn.BatchNorm2d(2), "track_running_stats", False),
        (lambda: nn.LSTM(2, 2, 2), "dropout", 0.5),
        (lambda: nn.MultiheadAttention(4, 2), "batch_first", True),
    ],
)
def test_an_option_that_the_library_has_fixed_cannot_change(layer, option, value):
    module = copy.deepcopy(layer())
    setattr(module, option, getattr(module, option))
    with pytest.raises(ferry.Error, match=f"`{option}` cannot change; make a layer with {option}={value}"):
        setattr(module, option, value)


def test_an_optimizer_has_all_the_options_of_its_row():
    weight = nn.Parameter(ferry.zeros(4, 4))
    muon = optim.Muon([weight], lr=1, ns_coefficients=(2, 0, 0), ns_steps=1, adjust_lr_fn="original", bf16_state=True)
    weight.grad = ferry.eye(4)
    muon.step()
    assert ferry.allclose(weight, -ferry.eye(4), atol=0.02)
    assert muon.state_dict()["state.0.momentum_buffer"].dtype == ferry.bfloat16


def test_forward_hooks():
    layer = nn.Identity()
    before = layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_hook(lambda module, args, output: output * 10)
    assert layer(1) == 20
    before.remove()
    assert layer(1) == 10


def test_a_deferred_model_has_the_values_of_a_plain_one():
    wanted = comm.fingerprint(Net().state_dict())
    ferry.manual_seed(0)
    live = ferry.memory_stats("cpu").live_bytes
    net = nn.deferred(Net)
    assert ferry.memory_stats("cpu").live_bytes <= live
    nn.fully_shard(net, comm.Group(["cpu:0", "cpu:1"]))
    assert comm.fingerprint(net.state_dict()) == wanted
    assert comm.placement_of(net.table.weight) == comm.Placement.split(0)


class Squares:
    def __len__(self):
        return 7

    def __getitem__(self, i):
        if i == 3:
            raise data.BadSample("three is damaged")
        return {"x": np.full(2, i, np.float32), "y": i * i}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loader_batches_pythons_samples(num_workers, device):
    loader = data.DataLoader(Squares(), 4, num_workers=num_workers, skip_bad_samples=True, device=device)
    batches = list(loader)
    assert [batch["y"].tolist() for batch in batches] == [[0, 1, 4], [16, 25, 36]]
    assert (batches[0]["x"].shape, batches[0]["x"].device) == ((3, 2), ferry.device(device))
    assert (len(loader), loader.epoch, loader.skipped()) == (2, 1, ["three is damaged"])
    with pytest.raises(data.BadSample, match="three"):
        list(data.DataLoader(Squares(), 4, num_workers=num_workers))


def test_a_loop_that_is_left_does_not_shorten_the_next():
    loader = data.DataLoader(range(3))
    assert [next(iter(loader)).item() for _ in range(2)] == [0, 0]
    saved = loader.state_dict()
    assert [int(batch) for batch in loader] == [0, 1, 2]
    next(iter(loader))
    loader.load_state_dict(saved)
    assert [int(batch) for batch in loader] == [1, 2]


def test_shuffles_and_splits_follow_the_seed():
    def order(seed):
        ferry.manual_seed(seed)
        return next(iter(data.DataLoader(range(20), 20, shuffle=True))).tolist()

    assert order(1) == order(1) != order(2)
    parts = data.random_split(range(11), [0.5, 0.25, 0.25], ferry.Generator().manual_seed(1))
    assert [len(part) for part in parts] == [6, 3, 2] and sorted(i for part in parts for i in part) == list(range(11))
    with pytest.raises(ferry.Error, match="add up to 11"):
        data.random_split(range(11), [5, 5])


def test_a_loader_takes_streams_and_collate_functions():
    class Words(data.IterableDataset):
        def __iter__(self):
            return iter(["a", "bb", "ccc"])

    loader = data.DataLoader(Words(), 2, num_workers=1, collate_fn=lambda words: ferry.tensor([len(w) for w in words]))
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in list(loader)] == [[1, 2], [3]]
    with pytest.raises(ZeroDivisionError):
        list(data.DataLoader([1], num_workers=1, collate_fn=lambda samples: 1 / 0))


def test_a_loader_matches_fields_by_their_keys():
    (batch,) = data.DataLoader([{"x": 1, "y": 10}, {"y": 20, "x": 2}], 2)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([1, 2], [10, 20])
    with pytest.raises(ferry.Error, match="the fields are"):
        list(data.DataLoader("ab", num_workers=2, collate_fn=lambda keys: {keys[0]: 1}))
    with pytest.raises(TypeError, match="collate_fn"):
        list(data.DataLoader([(1, "a path")]))


def test_gradients_can_be_zeroed_and_kept():
    layer = nn.Linear(1, 1)
    for owner in (layer, optim.SGD(layer.parameters())):
        layer.bias.sum().backward()
        owner.zero_grad(set_to_none=False)
        assert layer.bias.grad.tolist() == [0] and layer.weight.grad is None


class Average:
    def __init__(self):
        self.value = ferry.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"].clone()


@pytest.mark.parametrize("sharded", [False, True])
def test_a_run_goes_on_from_its_checkpoint_with_the_same_bits(tmp_path, sharded):
    def begin():
        net = Net()
        optimizer = optim.AdamW(net.parameters(), 0.1)
        loader = data.DataLoader(data.TensorDataset(ferry.arange(20) % 5), 4, shuffle=True)
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        parts = {"net": net, "optimizer": optimizer, "loader": loader, "schedule": schedule}
        return {**parts, "scaler": ferry.GradScaler(), "average": Average(), "step": 0}

    def train(run, batches):
        for (ids,) in itertools.islice(batches, 2):
            run["optimizer"].zero_grad()
            loss = nn.functional.cross_entropy(run["net"](ids), ids)
            run["scaler"].scale(loss).backward()
            run["scaler"].step(run["optimizer"])
            run["scaler"].update()
            run["schedule"].step()
            run["average"].value += loss.detach()
            run["step"] += 1
        return comm.fingerprint(run["net"].state_dict()), run["average"].value.item(), run["step"]

    run, path = begin(), tmp_path / "run"
    batches = iter(run["loader"])
    train(run, batches)
    if sharded:
        ferry.start_checkpoint(path, run, sharded=True, metadata={"note": "two"}).wait()
    else:
        ferry.save_checkpoint(path, run, metadata={"note": "two"})
    wanted = train(run, batches)
    resumed = ferry.load_checkpoint(path, {**begin(), "loader": run["loader"]})
    assert train(resumed, resumed["loader"]) == wanted
    assert ferry.load_checkpoint_metadata(path)["note"] == "two"


@pytest.mark.parametrize("place", ["cpu", comm.Group(["cpu:0", "cpu:1"])], ids=["plain", "group"])
def test_weights_can_be_swapped_out_and_back_through_data(place):
    layer = nn.Linear(1, 1).to(place)
    read, kept, value = ferry.compile(lambda: layer.bias + 0), layer.bias.data, layer.bias.item()
    assert read().item() == value
    layer.bias.sum().backward()
    layer.bias.data = ferry.full_like(kept, 5)
    assert (read().item(), kept.item(), layer.bias.grad.item()) == (5, value, 1)
    layer.bias.data = kept
    optim.SGD(layer.parameters(), lr=1).step()
    assert read().item() == pytest.approx(value - 1)

    @ferry.compile
    def assign(anew):
        layer.bias.data = layer.bias * 2 if anew else layer.bias.data.zero_()

    assign(False)
    assert layer.bias.item() == 0
    with pytest.raises(ferry.Error, match="data.copy_"):
        assign(True)
    with pytest.raises(ferry.Error, match="a view"):
        layer.weight[0].data = kept
