"""functrain on the pretend accelerator. Each test is one process, which goes through many cases."""

import copy
import gc
import os
import traceback
from collections import deque
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import functrain as ft
from functrain import functional, policies
from functrain.errors import CheckpointError, ConfigError
from functrain.gpu_check import trials
from functrain.gpu_check.checks import CHECKS
from functrain.gpu_check.jobs import Job
from functrain.serialization import tree
from functrain.tensors.digests import replica_digest
from tests.accelerator import collectives, pretend
from tests.ranks import LOOPBACK, in_process, run_ranks

ALONE, ON_TWO_RANKS = [], []
EACH_STEP, SCORE = ft.every(steps=1), ft.Monitor("y", mode="min")
LOWEST = ft.chain(
    policies.evaluate(EACH_STEP), policies.keep_top_k(SCORE), policies.restore_best(SCORE)
)


def case_of(cases):
    return lambda function: cases.append(function) or function


def failures_of(cases, folder):
    """`cases` has a function of the device and a folder under each name."""
    gc.freeze()  # Going through all of torch's objects would be much of the time.
    device, failures = collectives.install(), []
    for number, (name, case) in enumerate(cases.items()):
        (folder / str(number)).mkdir(exist_ok=True)
        torch.manual_seed(0)
        try:
            case(device, folder / str(number))
        except (Exception, pytest.fail.Exception):
            failures.append(f"{name}\n{traceback.format_exc(-8)}")
    return "\n".join(failures)


def run_gpu_check(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    # Without CUDA the first only repeats others, and the second is among the cases below.
    left_out = ("CUDA graphs with accumulation", "compiled pure step")
    # The job that is killed is forked, to have the accelerator. That must precede all autograd.
    ordered = sorted(CHECKS, key=lambda each: "SIGKILL" not in each.name)
    trials.multiprocessing = SimpleNamespace(get_context=lambda _: get_context("fork"))
    checks = {each.name: each.function for each in ordered if not each.name.startswith(left_out)}
    return failures_of(checks, folder)


def run_cases(cases, folder):
    return failures_of({each.__name__: each for each in cases}, folder)


def test_gpu_check_passes(tmp_path):
    assert not (failures := in_process(run_gpu_check, tmp_path, timeout=600)), failures


def test_the_cases_of_one_process(tmp_path):
    assert not (failures := in_process(run_cases, ALONE, tmp_path, timeout=600)), failures


def test_the_cases_of_two_ranks(tmp_path):
    failures = run_ranks(run_cases, 2, ON_TWO_RANKS, tmp_path, timeout=600)
    assert not any(failures), "\n".join(failures)


def squares(model, batch):
    return model(batch).square().mean()


def train(folder, objects, steps, step, *more, feed=None, **options):
    policy = ft.chain(policies.keep_latest(EACH_STEP), policies.stop_after(steps=steps), *more)
    with ft.Runner(policy, folder, objects=objects, trackers=[], **options) as runner:
        return ft.fit(runner, feed or ft.Feed(list(range(20))), step)


@case_of(ALONE)
def the_accelerator_itself_refuses_a_mix_of_devices_and_reports_waits(device, folder):
    there, here = torch.ones(2, device=device), torch.ones(2)
    for mix in (torch.add, torch.dot, torch.Tensor.add_, lambda *both: torch.cat(both)):
        for pair in ((there, here), (here, there)):
            with pytest.raises(RuntimeError, match="same device"):
                mix(*pair)
    waits = [there[0].item, there.tolist, there.cpu, there.nonzero, lambda: here.to(device)]
    for wait in (*waits, lambda: there[there > 0], lambda: there[torch.tensor([0])]):
        with pytest.raises(RuntimeError, match="waits for the device"), pretend.no_waiting():
            wait()
    with pretend.no_waiting():
        early = (there * torch.tensor(3.0)).to("cpu", non_blocking=True)
    assert early.tolist() == [0, 0]
    torch.accelerator.synchronize()
    assert early.tolist() == [3, 3]


class Keeper:
    """It takes what it is given, as a loader does that was written for `torch.load`."""

    def __init__(self):
        self.value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class WithExtraState(nn.Linear):
    value = None

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, state):
        self.value = state


def things(number, device):
    full = torch.full((2,), float(number), device=device)
    return {
        "plain": full,
        "on the host": full.to("cpu", copy=True),
        "empty": full[:0],
        "nested": [(full + 0,)],
        "queue": deque([full + 0]),
    }


class Stateful:
    """A program with each kind of object that has tensors of its own. They begin without any."""

    def __init__(self, device, spoiled=None):
        self.device, self.spoiled, self.bare = device, spoiled, torch.zeros(2, device=device)
        self.model = WithExtraState(1, 1, device=device)
        self.holders = {"model": self.model, "keeper": Keeper(), "box": ft.Box()}
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.objects = self.holders | {"bare": self.bare, "optimizer": optimizer}

    def step(self, batch):
        for each in self.holders.values():
            each.value = things(batch + 1, self.device)
        self.bare.fill_(batch + 1)
        return {"loss": torch.nan if batch == self.spoiled else 1.0}

    def check(self, number, names=("model", "keeper", "box"), device=None):
        expected = things(number, device or self.device)
        for name in names:
            found = dict(tree.tensors_in(self.holders[name].value))
            for key, tensor in tree.tensors_in(expected):
                assert found[key].device == tensor.device, (name, key)
                assert found[key].tolist() == tensor.tolist(), (name, key)


@case_of(ALONE)
def tensors_come_back_on_their_device_after_a_resume_and_in_a_fork(device, folder):
    first = Stateful(device)
    train(folder / "run", first.objects, 2, first.step, background=True)
    ft.fork(folder / "run", folder / "fork")
    for run in ("run", "fork"):
        second = Stateful(device)
        train(folder / run, second.objects, 2, second.step)
        second.check(2)
        assert second.bare.tolist() == [2, 2]


@case_of(ALONE)
def tensors_come_back_on_their_device_after_a_rollback(device, folder):
    program = Stateful(device, spoiled=3)
    policy = policies.recover(ft.every(steps=2))
    with ft.Runner(policy, folder, objects=program.objects, trackers=[]) as runner:
        runner.start()
        for batch in range(4):
            runner.step(runner.state, program.step(batch))
        program.check(2)


@case_of(ALONE)
def tensors_come_back_on_their_device_after_find_lr(device, folder):
    program = Stateful(device)
    program.step(7)
    ft.find_lr([0, 1, 2], program.step, program.objects, steps=3)
    program.check(8)
    assert program.bare.tolist() == [8, 8]


@case_of(ALONE)
def the_companions_of_the_best_come_back_on_their_device(device, folder):
    program, scores = Stateful(device), iter([2.0, 1.0, 3.0])
    train(folder, program.objects, 3, program.step, LOWEST, evaluate=lambda: {"y": next(scores)})
    program.check(2)
    # An object that is loaded on its own follows the tensors that it has, if it has any.
    for built_on, expected in ((None, device), (device, device), ("cpu", "cpu")):
        other = Stateful(device)
        other.holders["keeper"].value = built_on and things(0, built_on)
        ft.load_weights(folder, other.holders["keeper"], "best", name="keeper")
        other.check(2, ["keeper"], expected)


@case_of(ALONE)
def tensors_follow_a_program_that_has_moved(device, folder):
    def resumed(run, then, now):
        first, second = Stateful(then), Stateful(now)
        train(run, first.objects, 1, first.step)
        second.holders["keeper"].value = {"plain": torch.zeros(2, device=now)}
        train(run, second.objects, 1, second.step)
        return second

    resumed(folder / "down", device, torch.device("cpu")).check(1)
    moved = resumed(folder / "up", torch.device("cpu"), device).holders["keeper"].value
    assert (moved["plain"].device, moved["on the host"].is_cpu) == (device, True)


@case_of(ALONE)
def state_that_is_only_copied_is_not_built_on_the_device_first(device, folder):
    def build():
        model, rule = nn.Linear(2, 2).to(device), functional.adamw()
        step = functional.train_step(model, squares, rule)
        holder = functional.Holder(model, functional.init(model, rule, seed=0), step, lr=0.1)
        return holder.objects | {"bare": torch.zeros(2, device=device)}

    train(folder, build(), 1, lambda _: {})
    objects, given = build(), []
    with pytest.MonkeyPatch.context() as patch:
        made = torch.empty_permuted
        patch.setattr(
            torch, "empty_permuted", lambda *a, **k: given.append(k["device"]) or made(*a, **k)
        )
        train(folder, objects, 1, lambda _: {})
    assert set(given) == {torch.device("cpu")}


@case_of(ALONE)
def an_average_is_evaluated_and_restored_as_the_best(device, folder):
    model = nn.Linear(1, 1, bias=False, device=device)
    average, batches = ft.WeightAverage(model, decay=0.5), [torch.ones(2, 1)]

    def evaluate():
        with average.applied():
            return ft.mean_metrics(model, batches, lambda m, x: {"y": m(x)[:, 0]}, device=device)

    def step(batch):
        model.weight.detach().fill_([4.0, 0.0, 8.0][batch])
        return {}

    more = policies.average_weights(EACH_STEP), LOWEST
    train(folder, {"model": model, "average": average}, 3, step, *more, evaluate=evaluate)
    assert model.weight.item() == 2


class Spread(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(2, 2).to(first), nn.Linear(2, 1).to(second)])
        self.places = first, second

    def forward(self, batch):
        for layer, place in zip(self.layers, self.places, strict=True):
            batch = layer(batch.to(place)).float()
        return batch


def weights_after_steps(places, count_on, kind):
    model = Spread(*places)
    options = {"count": lambda batch: batch.to(count_on).gt(0).sum()}
    batch = ft.MicroBatches([torch.ones(3, 2), torch.arange(4.0).view(2, 2), -torch.ones(1, 2)])
    if kind == "module":
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        step = ft.train_step(model, squares, optimizer, clip_norm=0.1, **options)
        step(batch), step(batch)
        return [each.detach().cpu() for each in model.parameters()]
    rule = functional.chain(
        functional.clip_by_global_norm(0.1), functional.adamw(), functional.ema(0.9)
    )
    rule = functional.skip_nonfinite(rule) if kind == "stacked" else rule
    carry = functional.init(model, rule, seed=0)
    carry = functional.stack([carry, carry]) if kind == "stacked" else carry
    step = functional.train_step(model, squares, rule, stacked=kind == "stacked", **options)
    holder = functional.Holder(model, carry, step, lr=0.1)
    holder.step(batch), holder.step(batch)
    return [each.cpu() for each in holder.carry.params.values()]


@case_of(ALONE)
def a_model_on_two_devices_trains_as_on_one_with_a_count_on_either(device, folder):
    for kind in ("module", "pure", "stacked"):
        expected = weights_after_steps(("cpu", "cpu"), "cpu", kind)
        for places in ((device, "cpu"), ("cpu", device)):
            for count_on in places:
                torch.testing.assert_close(weights_after_steps(places, count_on, kind), expected)


@case_of(ALONE)
def a_model_on_two_devices_autocasts_on_the_accelerator_and_scales_all_gradients(device, folder):
    for places in ((device, "cpu"), ("cpu", device)):
        model, exact, batch, kinds = Spread(*places), Spread("cpu", "cpu"), torch.ones(1, 2), []
        there, here = model.layers if places[0] == device else model.layers[::-1]
        there.register_forward_hook(lambda *call, kinds=kinds: kinds.append(call[2].dtype))

        def small(model, batch):
            return model(batch).mean() / 100

        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        step = ft.train_step(model, small, optimizer, precision="fp16")
        assert step(batch)["skipped"] == 0
        small(exact, batch).backward()
        for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=0.01, atol=0)
        hook = here.bias.register_hook(lambda gradient: gradient * torch.inf)
        assert step(batch)["skipped"] == 1
        assert optimizer.state_dict()["grad_scaler"]["scale"] == 2**15
        hook.remove()

        ft.mean_metrics(model, [batch], lambda m, x: {"y": m(x)[:, 0]}, precision="bf16")
        rule = functional.sgd()
        pure = functional.train_step(model, small, rule, precision="bf16")
        pure(functional.init(model, rule, seed=0), batch, 0.1)
        assert (kinds[:2], set(kinds[2:])) == ([torch.float16] * 2, {torch.bfloat16})


@case_of(ALONE)
def a_traced_pure_step_resumes_exactly_and_does_not_wait(device, folder):
    job = Job(device, pure={"compile": True})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "functrain.functional.compiler.inductor._compile",
            lambda module, *_: torch.no_grad()(module.forward),
        )
        trials.resumes_exactly(job, folder)
        trials.never_waits(job, folder / "waits")


class Encoding(SimpleNamespace):
    """Like a tokenizer's output."""

    def to(self, device, *, non_blocking=False):
        return Encoding(ids=self.ids.to(device, non_blocking=non_blocking))


@case_of(ALONE)
def a_feed_waits_neither_for_data_on_the_device_nor_for_a_batch_that_moves_itself(device, folder):
    rows = ft.Feed(DataLoader(TensorDataset(torch.arange(8).to(device)), 4))
    encodings = ft.Feed([Encoding(ids=torch.ones(1))], device=device)
    with pretend.no_waiting():
        batch, encoding = rows.at(ft.TrainState()), encodings.at(ft.TrainState())
    assert (batch[0].tolist(), encoding.ids.device) == ([0, 1, 2, 3], device)


@case_of(ALONE)
def a_run_resumes_with_the_accelerator_as_the_default_device(device, folder):
    def losses(run, steps):
        torch.manual_seed(0)
        model, seen = nn.Linear(1, 1), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        step = ft.train_step(model, lambda model, batch: squares(model, batch[0]), optimizer)
        feed = ft.Feed(DataLoader(TensorDataset(torch.arange(8.0)[:, None]), 2))
        objects = {"model": model, "optimizer": optimizer}
        train(folder / run, objects, steps, lambda x: seen.append(step(x)) or seen[-1], feed=feed)
        return [each["loss"].item() for each in seen]

    with device:
        assert losses("whole", 3) == losses("cut", 1) + losses("cut", 3)


@case_of(ALONE)
def ignites_companions_come_back_on_their_device(device, folder):
    from ignite import distributed, engine

    from functrain.integrations.ignite import PolicyHandler

    program, scores = Stateful(device), iter([2.0, 1.0, 3.0])

    def iterate(_, batch):
        program.objects["optimizer"].step()
        return program.step(batch)

    trainer = engine.Engine(iterate)
    objects = {name: program.objects[name] for name in ("model", "optimizer", "keeper")}
    policy = ft.chain(LOWEST, policies.stop_after(steps=3))
    options = {"evaluate": lambda: {"y": next(scores)}, "trackers": []}
    PolicyHandler(policy, folder, objects=objects, **options).attach(trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "device", lambda: device)  # It knows no such accelerator.
        trainer.run(list(range(5)))
    program.check(2, ["keeper"])


class Noise(IterableDataset):
    def __init__(self, device):
        self.device = device

    def __iter__(self):
        return (torch.rand(2, device=self.device) for _ in range(9))


@case_of(ALONE)
def a_stream_that_draws_on_the_device_resumes_and_leaves_the_trainings_draws_alone(device, folder):
    def seen_by(run, steps):
        torch.manual_seed(0)
        seen, feed = [], ft.Feed(DataLoader(Noise(device), None))

        def step(batch):
            seen.append((batch.tolist(), torch.rand((), device=device).item()))
            return {}

        train(folder / run, {}, steps, step, feed=feed)
        return seen

    for kind, like_cuda in (("swapped", {pretend.NAME}), ("set", set())):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("functrain.tensors.device_streams.LIKE_CUDA", like_cuda)
            whole = seen_by(f"whole, {kind}", 4)
            assert whole == seen_by(f"cut, {kind}", 2) + seen_by(f"cut, {kind}", 4)
        torch.manual_seed(0)
        assert [own for _, own in whole] == [torch.rand((), device=device).item() for _ in whole]
        assert len({str(batch) for batch, _ in whole}) == 4


@case_of(ALONE)
def find_lr_leaves_a_graph_the_momentum_that_it_may_have_captured(device, folder):
    model, batch = nn.Linear(2, 1, bias=False, device=device), torch.ones(1, 2, device=device)
    optimizer, held = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    step = ft.train_step(model, squares, optimizer)

    def capturing(batch):
        metrics = step(batch)
        held.append(optimizer.state[model.weight]["momentum_buffer"])
        return metrics

    ft.find_lr([batch], capturing, {"model": model, "optimizer": optimizer}, steps=2)
    assert optimizer.state[model.weight]["momentum_buffer"] is held[0]
    assert held[0].tolist() == [[0, 0]]


@case_of(ALONE)
def a_capturable_optimizer_starts_anew_in_place_or_is_refused_with_nothing_loaded(device, folder):
    def built(kind):
        torch.manual_seed(0)
        model = nn.Linear(2, 1, bias=False, device=device)
        optimizer = kind(model.parameters(), 0.1, capturable=True)
        step = ft.train_step(model, squares, optimizer)
        return model, optimizer, lambda _=None: step(torch.ones(1, 2, device=device))

    for name in ("AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop"):
        (model, optimizer, step), (fresh, _, fresh_step) = map(
            built, [getattr(torch.optim, name)] * 2
        )
        ft.find_lr([0], step, {"model": model, "optimizer": optimizer}, steps=2)
        assert optimizer.state[model.weight], name
        step(), fresh_step()
        assert model.weight.tolist() == fresh.weight.tolist(), name

    model, optimizer, step = built(torch.optim.Rprop)
    objects = {"model": model, "optimizer": optimizer}
    with pytest.raises(ConfigError, match="Rprop has capturable=True"):
        ft.find_lr([0], step, objects)
    train(folder, objects, 1, lambda _: {})
    step()
    before = copy.deepcopy(model.weight)
    with pytest.raises(CheckpointError, match="a CUDA graph would go on with the later state"):
        train(folder, objects, 2, step)
    assert model.weight.equal(before) and optimizer.state[model.weight]["step"] == 1


@case_of(ALONE)
def replicas_that_differ_in_any_one_bit_have_different_digests(device, folder):
    for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.int64):
        data = torch.zeros(9000 * dtype.itemsize, dtype=torch.uint8)
        marks = [replica_digest(data.view(dtype).to(device)) for _ in range(2)]
        for place in (0, 4096 * dtype.itemsize, len(data) - 1):
            for bit in (1, 128):
                changed = data.clone()
                changed[place] = bit
                marks.append(replica_digest(changed.to(device).view(dtype)))
        assert (marks[0] == marks[1], len(set(marks))) == (True, 7), dtype
    matrix = torch.arange(6.0, device=device).view(2, 3)
    assert replica_digest(matrix.T) == replica_digest(matrix.T.contiguous())


def without_gloo():
    """As under NCCL alone, so that functrain's own messages need their side groups."""
    return dist.new_group(backend=collectives.BACKEND)


def halves(device):
    """Two batches, whose sizes differ, and their union."""
    whole = torch.arange(10.0, device=device).view(5, 2) / 10
    return (whole[:2], whole[2:])[dist.get_rank()], whole


def after_one_sgd_step(model, batch):
    (gradient,) = torch.autograd.grad(squares(model, batch), [model.weight])
    return (model.weight - 0.1 * gradient).detach().cpu()


@case_of(ON_TWO_RANKS)
def ddp_weighs_batches_does_not_wait_and_resumes_from_a_background_save(device, folder):
    group, (mine, whole) = without_gloo(), halves(device)

    def run(name, steps):
        torch.manual_seed(0)
        model = nn.Linear(2, 1, bias=False).to(device)
        expected = after_one_sgd_step(model, whole)
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
        optimizer, own = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), Keeper()
        step = ft.train_step(wrapped, squares, optimizer, count=lambda x: x[:, 0].isfinite().sum())
        policy = ft.chain(policies.keep_latest(ft.every(steps=5)), policies.stop_after(steps=steps))
        objects = {"model": model, "optimizer": optimizer, "own": own}
        options = {"trackers": [], "group": group, "background": True}
        with ft.Runner(policy, folder / name, objects=objects, **options) as runner:
            state = runner.start()
            while not state.stopped:
                own.value = mine.sum(0) + (own.value if state.step else 0)
                # DDP itself waits in its second step, as it regroups its gradients.
                pretend.queue.may_wait = state.step % 5 not in (2, 3)
                state = runner.step(state, step(mine))
                pretend.queue.may_wait = True
                if state.step == 1:
                    torch.testing.assert_close(model.weight.detach().cpu(), expected)
            runner.finish(state)
        return model.weight.tolist(), own.value.tolist()

    run("cut", 5)
    assert run("cut", 10) == run("whole", 10)


@case_of(ON_TWO_RANKS)
def a_background_save_of_replicas_waits_for_a_thousandth_of_their_bytes(device, folder):
    model = nn.Linear(1024, 1024, bias=False).to(device)
    before = pretend.queue.bytes_waited_for
    train(folder, {"model": model}, 1, lambda _: {}, group=without_gloo(), background=True)
    assert pretend.queue.bytes_waited_for - before < model.weight.nbytes / 1000
    assert sum(each.stat().st_size > 1 << 20 for each in folder.rglob("*.safetensors")) == 1


@case_of(ON_TWO_RANKS)
def a_pure_step_averages_over_a_mesh(device, folder):
    model, (mine, whole) = nn.Linear(2, 1, bias=False).to(device), halves(device)
    rule, mesh = functional.sgd(), DeviceMesh.from_group(without_gloo(), device.type)
    step = functional.train_step(model, squares, rule, count="samples", group=mesh)
    carry, _ = step(functional.init(model, rule, seed=0), mine, 0.1)
    torch.testing.assert_close(carry.params["weight"].cpu(), after_one_sgd_step(model, whole))


@case_of(ON_TWO_RANKS)
def an_offloaded_model_is_evaluated_in_the_precision_that_was_asked_for(device, folder):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model, mesh = nn.Linear(2, 2).to(device), DeviceMesh.from_group(without_gloo(), device.type)
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))

    def bits(model, batch):
        return {"bits": torch.full((len(batch),), 8 * model(batch).itemsize, device=device)}

    batches = [torch.ones(2, 2)] * 2
    assert ft.mean_metrics(model, batches, bits, device=device, precision="bf16") == {"bits": 16}
