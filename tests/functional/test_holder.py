import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import functrain as ft
from functrain import functional as fn
from functrain import policies, schedules
from functrain.errors import CheckpointError, ConfigError
from functrain.functional.compiler import inductor
from tests.functional.models import (
    TiedTransformer,
    assert_equal,
    column,
    cross_entropy,
    mean_output,
    mlp,
    problem,
    scalar_model,
    start,
)
from tests.ranks import in_process, run_ranks

RATE = policies.follow_schedule(schedules.linear(start=0.05, end=0.01, steps=12))


def hold(model, loss_fn=cross_entropy, optimizer=None, lr=None, **options):
    step, carry = start(model, loss_fn, optimizer, **options)
    return fn.Holder(model, carry, step, lr=lr)


def fit(holder, folder, *chain, data, accumulate=1, evaluate=None):
    """`data` is a loader, or the batches of one epoch."""
    loader = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=None)
    feed = ft.Feed(loader, seed=0, accumulate=accumulate)
    policy = ft.chain(*chain)
    with ft.Runner(policy, folder, objects=holder.objects, evaluate=evaluate) as runner:
        return ft.fit(runner, feed, holder.step)


def train_until(steps, folder, accumulate=1, **options):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.5))
    data = TensorDataset(torch.randn(40, 6), torch.randint(3, (40,)))
    optimizer = fn.chain(fn.clip_by_global_norm(1.0), fn.adamw(), fn.ema(0.9, start_step=8))
    holder = hold(model, optimizer=optimizer, **options)
    chain = RATE, policies.keep_latest(ft.every(steps=1), n=1), policies.stop_after(steps=steps)
    loader = DataLoader(data, batch_size=4, shuffle=True)
    fit(holder, folder, *chain, data=loader, accumulate=accumulate)
    return holder.carry


def resumed_and_unbroken(folder, options):
    train_until(7, folder / "broken", **options)
    return [train_until(12, folder / name, **options) for name in ("broken", "whole")]


@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"members": 2, "lr": [1.0, 0.5]}])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, options):
    resumed, unbroken = resumed_and_unbroken(tmp_path, options)
    assert_equal(resumed, unbroken)
    assert resumed.key[..., 1].unique().tolist() == [12]


@pytest.mark.long
def test_a_run_on_two_ranks_resumes_exactly(tmp_path):
    first, second = run_ranks(resumed_and_unbroken, 2, tmp_path, {"accumulate": 2})
    assert_equal([*first, *second], [first[1]] * 4)


@pytest.mark.parametrize("name", ["model", "average"])
def test_the_saved_weights_load_strictly_into_the_plain_module(tmp_path, name):
    model, batches = problem("transformer")
    holder = hold(model, optimizer=fn.chain(fn.adamw(), fn.ema(0.5)))
    chain = RATE, policies.keep_latest(ft.every(steps=3), n=1), policies.stop_after(steps=3)
    fit(holder, tmp_path, *chain, data=batches)
    (file,) = tmp_path.glob(f"checkpoints/*/{name}.safetensors")
    plain = TiedTransformer().double()
    plain.load_state_dict(load_file(file), strict=True)
    carry = holder.carry if name == "model" else fn.averaged(holder.carry)
    assert_equal(dict(plain.named_parameters()), carry.params)
    assert plain.head.weight is plain.embed.weight


def test_the_schedule_sets_the_rate_and_members_keep_their_ratio(tmp_path):
    holder = hold(scalar_model(), mean_output, members=2, lr=[0.5, 5.0])
    chain = policies.follow_schedule(lambda step: min(step + 1, 2)), policies.stop_after(steps=2)
    fit(holder, tmp_path, *chain, data=[column(-1)])
    assert holder.carry.params["weight"].flatten().tolist() == [3, 30]
    metrics = {name: value.item() for name, value in holder.step(column(1)).items()}
    assert (metrics["loss"], metrics["loss/0"], metrics["loss/1"]) == (16.5, 3, 30)


def test_without_a_schedule_the_holders_rate_serves_and_with_neither_it_says_so(tmp_path):
    holder, stop = hold(scalar_model(), mean_output, lr=0.5), policies.stop_after(steps=2)
    fit(holder, tmp_path / "a", stop, data=[column(-1)])
    assert holder.module().weight.item() == 1
    with pytest.raises(ConfigError, match="follow_schedule"):
        fit(hold(scalar_model(), mean_output), tmp_path / "b", stop, data=[column(-1)])


def test_restoring_the_best_brings_back_its_weights_and_their_average(tmp_path):
    holder = hold(scalar_model(), mean_output, fn.chain(fn.sgd(), fn.ema(0.5)), lr=1.0)
    distance = ft.Monitor("distance", mode="min")

    def evaluate():
        return ft.mean_metrics(
            holder.module(), [column(1)], lambda model, x: {"distance": (model(x)[:, 0] - 2).abs()}
        )

    chain = [
        policies.evaluate(ft.every(steps=1)),
        policies.keep_top_k(distance, k=1),
        policies.restore_best(distance),
        policies.stop_after(steps=4),
    ]
    fit(holder, tmp_path, *chain, data=[column(-1)], evaluate=evaluate)
    assert holder.carry.params["weight"].item() == 2
    assert fn.averaged(holder.carry).params["weight"].item() == 1.25


def test_a_rollback_undoes_weights_and_momentum_and_skips_the_bad_batch(tmp_path):
    holder = hold(scalar_model(), mean_output, fn.sgd(momentum=0.5), lr=1.0)
    batches = [column(-1), column(-1), column(-9), column(torch.nan), column(-1)]
    chain = policies.recover(ft.every(steps=2)), policies.stop_after(steps=5)
    state = fit(holder, tmp_path, *chain, data=batches)
    assert (state.step, state.stopped.reason) == (5, "finished")
    assert holder.carry.params["weight"].item() == 1 + 1.5 + 1.75


def test_weights_that_a_finite_loss_ruined_are_never_saved(tmp_path):
    holder = hold(scalar_model(), lambda model, x: model(x).sqrt().mean(), lr=1.0)
    chain = policies.stop_on_nonfinite(), policies.keep_latest(ft.every(steps=1), n=5)
    state = fit(holder, tmp_path, *chain, data=[column(1)])
    assert (state.step, state.stopped.reason) == (1, "diverged")
    assert not state.checkpoints


def test_loading_changes_neither_the_old_carry_nor_the_module_and_keeps_no_alias():
    model, batches = problem("convnet")
    optimizer = fn.chain(fn.adamw(), fn.ema(0.5))
    trained, fresh = (hold(model, optimizer=optimizer, lr=0.1) for _ in range(2))
    trained.step(batches[0])
    old = fresh.carry
    before = copy.deepcopy((old, model.state_dict()))
    for name, part in trained.objects.items():
        saved = copy.deepcopy(part.state_dict())
        fresh.objects[name].load_state_dict(saved)
        for tensor in saved.values():
            tensor.zero_()
    assert_equal(fresh.carry, trained.carry)
    assert_equal((old, model.state_dict()), before)


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (scalar_model(), fn.adam(), "lacks state/adam/counts"),
        (nn.Linear(2, 1, bias=False), fn.sgd(), "expected shape"),
    ],
)
def test_resuming_with_another_model_or_optimizer_is_refused(tmp_path, model, optimizer, message):
    chain = RATE, policies.keep_latest(ft.every(steps=1), n=1), policies.stop_after(steps=1)
    fit(hold(scalar_model(), mean_output), tmp_path, *chain, data=[column(1)])
    with pytest.raises(CheckpointError, match=message):
        fit(hold(model, mean_output, optimizer), tmp_path, *chain, data=[column(1)])


def test_a_list_of_rates_must_fit_the_stack():
    with pytest.raises(ConfigError, match="as many members"):
        hold(scalar_model(), lr=[0.1, 0.2])


def test_two_holders_need_names_and_then_both_are_saved(tmp_path):
    def pair(*names):
        model = scalar_model(1.0)
        step, carry = start(model, mean_output, fn.sgd())
        return [fn.Holder(model, carry, step, lr=0.5, name=name) for name in names]

    first, second = pair(None, None)
    with pytest.raises(ConfigError, match="Give each holder a name="):
        first.objects | second.objects
    for steps in (1, 2):
        g, d = pair("g", "d")
        policy = ft.chain(policies.keep_latest(ft.every(steps=1)), policies.stop_after(steps=steps))
        with ft.Runner(policy, tmp_path, objects=g.objects | d.objects, trackers=[]) as runner:
            ft.fit(
                runner, ft.Feed([column(1)]), lambda batch, g=g, d=d: g.step(batch) | d.step(-batch)
            )
    assert [each.module().weight.item() for each in (g, d)] == [0, 2]


def _two_holders():
    model = scalar_model(1.0)
    step, carry = start(model, mean_output, fn.sgd())
    return [fn.Holder(model, carry, step, lr=0.5) for _ in range(2)]


def _train(folder, objects, step):
    policy = ft.chain(policies.keep_latest(ft.every(steps=9)), policies.stop_after(steps=4))
    with ft.Runner(policy, folder, objects=objects, trackers=[]) as runner:
        ft.fit(runner, ft.Feed([column(1)]), step)


@pytest.mark.parametrize("order", [1, -1])
def test_a_holder_that_unpacking_drops_is_refused(tmp_path, order):
    first, second = _two_holders()
    one, other = (first, second)[::order]
    with pytest.raises(ft.errors.ConfigError, match="an unsaved Holder makes updates"):
        _train(tmp_path, {**one.objects, **other.objects}, lambda x: first.step(x) | second.step(x))


@pytest.mark.filterwarnings("error")
def test_holders_of_one_name_may_train_one_after_another_or_with_no_runner(tmp_path):
    first, second = _two_holders()
    _train(tmp_path, first.objects, first.step)
    unsaved = [second, *_two_holders()]
    for holder in unsaved * 2:
        holder.step(column(1))
    assert [each.module().weight.item() for each in (first, *unsaved)] == [-1, 0, 0, 0]


def test_a_holder_whose_schedule_is_dropped_is_refused(tmp_path):
    def train(holder, *chain):
        policy = ft.chain(policies.keep_latest(ft.every(steps=1)), *chain)
        with ft.Runner(policy, tmp_path, objects=holder.objects, trackers=[]) as runner:
            runner.step(runner.start(), holder.step(column(1)))

    first, second = _two_holders()
    train(first, policies.follow_schedule(lambda step: 0.0))
    with pytest.raises(ft.errors.ProgramChanged, match="schedule   is dropped"):
        train(second)


def test_hyper_for_a_step_that_cannot_take_it_is_refused():
    model = scalar_model(1.0)
    step, carry = start(model, mean_output, fn.sgd())
    with pytest.raises(ConfigError, match="hyper=None"):
        fn.Holder(
            model, carry, lambda carry, batch, lr: step(carry, batch, lr), hyper={"radius": 1}
        )


def test_a_model_with_dropout_that_is_all_in_eval_mode_is_refused_unless_that_is_meant(tmp_path):
    def train(model, **options):
        holder, policy = hold(model, mean_output, lr=0.1), policies.stop_after(steps=1)
        with ft.Runner(policy, tmp_path, objects=holder.objects, fresh=True, **options) as runner:
            return ft.fit(runner, ft.Feed([torch.ones(2, 6)]), holder.step).step

    with pytest.raises(ConfigError, match="'model' has dropout or BatchNorm, and trains in eval"):
        train(mlp(nn.Dropout()).eval())
    assert train(mlp(nn.Dropout()).eval(), accept=["eval_mode"]) == 1
    assert train(mlp(nn.Dropout())) == train(mlp().eval()) == 1


def test_a_holder_leaves_out_an_aux_and_a_run_goes_on_past_a_skipped_update(tmp_path):
    def loss_fn(model, x):
        return model(x).mean(), {"outputs": fn.Aux(model(x))}

    holder = hold(scalar_model(), loss_fn, fn.skip_nonfinite(fn.sgd()), lr=1.0)
    chain = policies.stop_on_nonfinite(), policies.stop_after(steps=3)
    state = fit(holder, tmp_path, *chain, data=[column(1), column(torch.nan), column(2)])
    assert (state.stopped.reason, holder.module().weight.item()) == ("finished", -3)
    assert list(holder.step(column(1))) == ["loss", "skipped", "param_norm"]


def _until(steps):
    return policies.keep_latest(ft.every(steps=1), n=1), policies.stop_after(steps=steps)


def test_a_resumed_holder_still_shares_its_frozen_weights_with_the_model(tmp_path):
    for steps in (1, 2):
        model, batches = problem()
        model[0].requires_grad_(False)
        holder = hold(model, optimizer=fn.chain(fn.adamw(), fn.ema(0.5)), lr=0.1)
        fit(holder, tmp_path, *_until(steps), data=batches)
    assert holder.carry.params["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert list(holder.carry.opt_state["ema"]["average"]) == ["2.weight", "2.bias"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_average_of_a_weight_that_was_frozen_on_the_way_resumes_exactly(tmp_path, dtype):
    optimizer = fn.chain(fn.sgd(), fn.ema(0.9))

    def train(name, steps, is_new):
        model, batches = problem()
        batches = [(x.to(dtype), y) for x, y in batches]
        holder = hold(model.to(dtype), optimizer=optimizer, lr=0.1)
        if is_new:
            holder.step(batches[0])
        model[0].requires_grad_(False)
        holder.carry = fn.reinit(model, optimizer, holder.carry)
        fit(holder, tmp_path / name, *_until(steps), data=batches)
        return holder.carry

    train("broken", 2, is_new=True)
    resumed, unbroken = train("broken", 4, is_new=False), train("whole", 4, is_new=True)
    assert_equal(resumed, unbroken)
    assert "0.weight" in resumed.opt_state["ema"]["average"]


def train_on_lengths(folder, steps):
    """Each graph adds a number of its own, as real ones may round in ways of their own."""

    def marked(module, inputs, options):
        size = inputs[-2].shape[0]
        mark = 1e-3 * size if isinstance(size, int) else 1e-6 * size.node.hint
        return lambda *tensors: [
            each + mark if each.is_floating_point() else each for each in module(*tensors)
        ]

    with mock.patch.object(inductor, "_compile", marked), torch.no_grad():
        holder = hold(scalar_model(), mean_output, lr=0.5, compile=True)
        batches = [column(*[1] * rows) for rows in (2, 3, 4, 5, 2, 6)]
        fit(holder, folder, *_until(steps), data=batches)
    return holder.carry


@pytest.mark.parametrize("stop", [1, 3])
def test_after_a_resume_each_shape_gets_the_graph_that_it_would_have_had(tmp_path, stop):
    train_on_lengths(tmp_path / "broken", stop)
    assert_equal(*(train_on_lengths(tmp_path / name, 6) for name in ("broken", "whole")))


def train_on_ranks(folder, steps):
    inductor._compile = lambda module, *_: module.forward
    holder = hold(scalar_model(), mean_output, lr=0.5, compile=True)
    batches = [column(*[1] * rows) for rows in range(2, 14)]
    return fit(holder, folder, *_until(steps), data=batches).step


@pytest.mark.long
def test_ranks_that_saw_other_shapes_resume_on_another_number_of_ranks(tmp_path):
    assert run_ranks(train_on_ranks, 2, tmp_path, 2) == [2, 2]
    assert in_process(train_on_ranks, tmp_path, 3) == 3


def train_with_moments(folder, steps, is_apart):
    group = torch.distributed.new_subgroups(1)[0] if is_apart else None
    holder = hold(scalar_model(), mean_output, fn.adam(), lr=0.5, group=group)
    return fit(holder, folder, *_until(steps), data=[column(each) for each in range(12)]).step


@pytest.mark.long
def test_ranks_with_moments_of_their_own_are_refused_on_another_number_of_ranks(tmp_path):
    assert run_ranks(train_with_moments, 2, tmp_path, 2, True) == [2, 2]
    with pytest.raises(ConfigError, match=r"objects.optimizer +differed between 2 ranks"):
        train_with_moments(tmp_path, 3, False)
