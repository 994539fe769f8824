"""What is owed to accelerators, as far as a stand-in on the CPU can show it."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import functrain as ft
from functrain import policies
from functrain.errors import ConfigError
from functrain.serialization import buffers
from functrain.serialization.devices import Devices, describe_device
from functrain.serialization.snapshot import Snapshot
from functrain.tensors import device_streams, devices, rng
from functrain.tensors.optimizer_loading import load_exactly
from tests.toy import Toy


class Gpus:
    """Like `torch.cuda`, it begins on first use. Each stream is one number."""

    def __init__(self, monkeypatch, streams, used=(), current=0):
        self.streams, self.used, self.begun = list(streams), used, bool(used)
        self.is_available, self.is_initialized = lambda: True, lambda: self.begun
        self.device_count, self.current_device = lambda: len(streams), lambda: current
        self.memory_reserved = lambda index: index in self.used
        monkeypatch.setattr(device_streams, "_backend", lambda: self)

    def get_rng_state(self, index):
        self.begun = True
        return torch.tensor([self.streams[index]], dtype=torch.uint8)

    def set_rng_state(self, state, index):
        assert self.begun, "a seed that was put off would overwrite this"
        self.streams[index] = state.item()


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ({"used": [0, 2]}, {}, [1, 2, 3]),
        ({"used": [0, 2]}, {"used": [0]}, [1, 2, 3]),
        ({"used": [1]}, {"used": [2]}, [1, 3, 2]),
        ({"used": [2], "current": 2}, {"current": 1}, [1, 3, 2]),
        ({"used": [2], "current": 2}, {"streams": [0]}, [3]),
    ],
)
def test_each_gpus_stream_resumes_though_unused_or_renumbered(
    tmp_path, monkeypatch, then, now, expected
):
    Gpus(monkeypatch, [1, 2, 3], **then)
    Toy(tmp_path, policies.keep_latest(ft.every(steps=1))).run(1)
    gpus = Gpus(monkeypatch, **{"streams": [0, 0, 0]} | now)
    Toy(tmp_path).run(0)
    assert gpus.streams == expected


def test_an_older_checkpoints_streams_go_to_the_devices_in_use(monkeypatch):
    streams = rng.capture() | {"devices": list(torch.tensor([[7], [8]]).byte())}
    gpus = Gpus(monkeypatch, [0, 0, 0], used=[2])
    rng.restore(streams)
    assert gpus.streams == [7, 0, 8]


def test_a_shield_starts_no_gpu_and_covers_one_that_its_block_is_first_to_use(monkeypatch):
    gpus = Gpus(monkeypatch, [1, 2])
    with rng.shielded():
        assert not gpus.begun
    gpus = Gpus(monkeypatch, [1, 2], used=[0])
    with rng.shielded():
        gpus.used, gpus.streams = [1], [9, 9]
    assert gpus.streams == [1, 2]


def test_streams_resume_under_an_allocator_that_keeps_no_statistics(monkeypatch):
    def as_rmm_does(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    Gpus(monkeypatch, [1, 2, 3], used=[2], current=2).memory_reserved = as_rmm_does
    streams = rng.capture()
    gpus = Gpus(monkeypatch, [0, 0, 0], used=[1], current=1)
    gpus.memory_reserved = as_rmm_does
    rng.restore(streams)
    assert gpus.streams == [1, 3, 2]


@pytest.mark.parametrize(
    ("then", "weights_then", "weights_now", "live", "expected"),
    [
        ("cuda:0", "cuda:0", "cuda:3", None, "cuda:3"),
        ("cuda:1", "cuda:0", "cuda:2", None, "cuda:3"),
        ("cuda:0", "cuda:1", "cuda:1", None, "cuda:0"),
        ("cuda:1", "cuda:0", "cuda:3", None, "cuda:3"),
        ("cuda:1", "cuda:0", "cuda:0", "cuda:2", "cuda:2"),
        ("cuda:0", "cuda:0", "cuda:0", "cpu", "cuda:0"),
        ("cuda:0", "cuda:0", "xpu:0", "meta", "xpu:0"),
        ("cpu", "cuda:0", "cuda:0", "cuda:0", "cpu"),
    ],
)
def test_a_tensor_keeps_its_place_beside_the_weights_on_four_gpus(
    then, weights_then, weights_now, live, expected
):
    described = describe_device(torch.device(then), torch.device(weights_then))
    found = Devices(torch.device(weights_now), 4).for_tensor(described, live and torch.device(live))
    assert found == torch.device(expected)


@pytest.mark.parametrize(("kind", "pins"), [("cuda", True), ("xpu", True), ("mps", False)])
def test_memory_is_pinned_for_any_accelerator_but_mps(monkeypatch, kind, pins):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *_: "pinned")
    feed = ft.Feed(torch.utils.data.DataLoader(range(2), 2, pin_memory=True))
    assert isinstance(feed.at(ft.TrainState()), str) == pins
    assert not devices.can_pin_for(torch.device("cpu"))


def test_pinned_blocks_are_powers_of_two_that_waste_little_and_are_reused(monkeypatch):
    sizes, waits = [], []

    def pinned_bytes(size):
        sizes.append(size)
        return torch.empty(size, dtype=torch.uint8)

    monkeypatch.setattr(buffers, "_pinned_bytes", pinned_bytes)
    monkeypatch.setattr(buffers, "can_pin_for", lambda device: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    # Each of these is just over a power of two, so a block for each would double the memory.
    tensors = {str(index): torch.randn(129, 128).T for index in range(40)}
    tensors |= {"flag": torch.tensor(True), "half": torch.ones(3).half(), "none": torch.ones(0)}
    kept, counts = buffers.Buffers(), []
    for names in (tensors, ["half", "7"], tensors):
        given = {name: tensors[name] for name in names}
        torch.testing.assert_close(kept.copy(Snapshot({}, None, {"f": given})).files["f"], given)
        counts.append(len(sizes))
    assert {size.bit_count() for size in sizes} == {1}
    assert sum(sizes) < 1.1 * sum(each.nbytes for each in tensors.values())
    assert (len(set(counts)), len(waits)) == (1, 3)


def test_a_rollback_leaves_a_captured_step_the_tensors_that_it_holds(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    held = SimpleNamespace(lr=torch.tensor(0.5), betas=(torch.tensor(0.5), torch.tensor(0.5)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=held.lr, betas=held.betas)
    (group,), objects = optimizer.param_groups, {"model": model, "optimizer": optimizer}
    held.betas = group["betas"]
    step = ft.train_step(model, lambda model, x: model(x).sum(), optimizer)
    policy = policies.recover(ft.every(steps=2))
    with ft.Runner(policy, tmp_path, objects=objects, trackers=[]) as runner:
        state = runner.step(runner.start(), step(torch.ones(1)))
        held.state = dict(optimizer.state[model.weight])
        state = runner.step(state, step(torch.ones(1)))
        state = runner.step(state, step(torch.ones(1)))
        held.betas[0].fill_(0.25)
        runner.step(state, step(torch.full((1,), torch.nan)))
    (group,) = optimizer.param_groups
    ours = [group["lr"], *group["betas"], *optimizer.state[model.weight].values()]
    assert list(map(id, ours)) == list(map(id, [held.lr, *held.betas, *held.state.values()]))
    assert (held.state["step"], held.state["exp_avg"], held.betas[0]) == (2, 0.75, 0.25)


def test_loading_from_before_the_first_step_clears_captured_state_in_place_or_refuses():
    def loaded(kind):
        weight = nn.Parameter(torch.ones(1))
        optimizer, weight.grad = kind([weight]), torch.ones(1)
        fresh = copy.deepcopy(optimizer.state_dict())
        optimizer.step()
        held, optimizer.param_groups[0]["capturable"] = dict(optimizer.state[weight]), True
        load_exactly(optimizer, fresh)
        return [(each is held[key], each) for key, each in optimizer.state[weight].items()]

    assert loaded(torch.optim.AdamW) == [(True, 0)] * 3
    assert loaded(torch.optim.NAdam) == [(True, 0), (True, 1), (True, 0), (True, 0)]
    with pytest.raises(ConfigError, match="ASGD has capturable=True"):
        loaded(torch.optim.ASGD)


def test_a_fused_optimizers_moments_take_the_strides_that_their_parameter_has_now(tmp_path):
    def strides(layout, steps):
        model = nn.Conv2d(2, 2, 2, bias=False).to(memory_format=layout)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        step = ft.train_step(model, lambda model, x: model(x).sum(), optimizer)
        policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=steps))
        objects = {"model": model, "optimizer": optimizer}
        with ft.Runner(policy, tmp_path, objects=objects, trackers=[]) as runner:
            ft.fit(runner, ft.Feed([torch.ones(1, 2, 2, 2)] * 3), step)
        return optimizer.state[model.weight]["exp_avg"].stride()

    assert strides(torch.contiguous_format, 1) == (8, 4, 2, 1)
    assert strides(torch.channels_last, 2) == (8, 1, 4, 2)
    assert strides(torch.contiguous_format, 3) == (8, 4, 2, 1)
